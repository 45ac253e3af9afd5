// What the fields of a PlanBuffer mean, for everything that reads one.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "aliquot/allocator/plan/planner.h"
#include "aliquot/allocator/status.h"

namespace aliquot::internal {

// Sizes, offsets and alignments stay below this, so that a sum of four cannot overflow.
inline constexpr int64_t kMaxPlanBytes = int64_t{1} << 61;

// Whether the fields of one buffer make sense.
absl::Status CheckBuffer(const PlanBuffer& buffer);
absl::Status CheckBuffers(const std::vector<PlanBuffer>& buffers);

// `buffer "id"`, or `buffer 3`.
std::string BufferName(const std::vector<PlanBuffer>& buffers, size_t index);

// An error for well-formed buffers whose offsets break a rule.
template <typename... Pieces>
absl::Status Violation(const Pieces&... pieces) {
  return absl::FailedPreconditionError(Text(pieces...));
}

// Calls `visit(lower, upper, begin, end)` for each time in which the buffer takes some bytes.
template <typename Visit>
void ForEachUse(const PlanBuffer& buffer, Visit visit) {
  const auto use = [&](int64_t lower, int64_t upper, int64_t begin, int64_t end) {
    if (lower < upper && begin < end) visit(lower, upper, begin, end);
  };
  int64_t time = buffer.lower;
  for (const PlanGap& gap : buffer.gaps) {
    use(time, gap.lower, 0, buffer.size);
    use(gap.lower, gap.upper, gap.begin, gap.end);
    time = gap.upper;
  }
  use(time, buffer.upper, 0, buffer.size);
}

}  // namespace aliquot::internal
