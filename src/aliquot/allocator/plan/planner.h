// Gives each buffer an offset, so that buffers that are live together never share a byte.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/statusor.h>

namespace aliquot {

// A range of bytes that is live during [lower, upper).
struct PlanBuffer {
  int64_t lower = 0;
  int64_t upper = 0;
  int64_t size = 0;
  int64_t alignment = 1;  // Of its offset.
  // Buffers with the same group, if not negative, keep the distances between their `group_offset`s.
  // They may overlap one another, as a view overlaps its source; shared bytes count once.
  int64_t group = -1;
  int64_t group_offset = 0;
};

struct PlanOptions {
  // Work to spend on improving the greedy plan. Equal budgets give equal plans.
  int64_t work_budget = 0;
};

struct Plan {
  std::vector<int64_t> offsets;  // One for each buffer.
  int64_t height = 0;
  int64_t lower_bound = 0;
};

// Fails on a negative size, a reversed lifetime or an overflow. Safe to call from many threads.
absl::StatusOr<Plan> PlanArena(const std::vector<PlanBuffer>& buffers,
                               const PlanOptions& options = {});

}  // namespace aliquot
