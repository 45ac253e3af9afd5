#include "allocator/plan/buffers.h"

namespace aliquot::internal {
namespace {

absl::Status CheckBytes(const char* field, int64_t value) {
  if (value < 0) return Invalid("the ", field, " ", value, " is negative");
  if (value >= kMaxPlanBytes) {
    return Invalid("the ", field, " ", value, " overflows the limit of 2^61 bytes");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckBuffer(const PlanBuffer& buffer) {
  if (buffer.lower > buffer.upper) {
    return Invalid("the lifetime [", buffer.lower, ", ", buffer.upper, ") is reversed");
  }
  if (buffer.alignment == 0) return Invalid("the alignment is 0; use 1 for none");
  ALIQUOT_RETURN_IF_ERROR(CheckBytes("size", buffer.size));
  ALIQUOT_RETURN_IF_ERROR(CheckBytes("alignment", buffer.alignment));
  ALIQUOT_RETURN_IF_ERROR(CheckBytes("group offset", buffer.group_offset));
  ALIQUOT_RETURN_IF_ERROR(CheckBytes("offset", buffer.pinned_offset.value_or(0)));
  int64_t time = buffer.lower;
  for (const PlanGap& gap : buffer.gaps) {
    const auto bad_gap = [&](const char* cause) {
      return Invalid("the gap [", gap.lower, ", ", gap.upper, ") ", cause);
    };
    if (gap.lower > gap.upper) return bad_gap("is reversed");
    if (gap.lower < buffer.lower || gap.upper > buffer.upper) return bad_gap("leaves the lifetime");
    if (gap.lower < time) return bad_gap("starts before the previous gap ends");
    if (gap.begin < 0 || gap.begin > gap.end || gap.end > buffer.size) {
      return bad_gap("keeps bytes that are not a range within the buffer");
    }
    time = gap.upper;
  }
  return absl::OkStatus();
}

absl::Status CheckBuffers(const std::vector<PlanBuffer>& buffers) {
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (const absl::Status status = CheckBuffer(buffers[i]); !status.ok()) {
      return Annotate(status, BufferName(buffers, i));
    }
  }
  return absl::OkStatus();
}

std::string BufferName(const std::vector<PlanBuffer>& buffers, size_t index) {
  const std::string& id = buffers[index].id;
  return id.empty() ? Text("buffer ", index) : Text("buffer \"", id, "\"");
}

}  // namespace aliquot::internal
