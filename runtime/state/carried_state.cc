#include "runtime/state/carried_state.h"

#include <functional>

#include "runtime/execute/step.h"

namespace aliquot::internal {

absl::StatusOr<const Past*> CarriedState::PastOf(const KernelContext& kernel, int64_t part,
                                                 const Tensor& stand_in) {
  const CarriedState* const state = Step::ContextOf(kernel).state;
  const bool has_part = state != nullptr && part >= 0 && part < std::ssize(state->pasts_);
  const Past* const past = has_part ? state->pasts_[part] : nullptr;
  if (past == nullptr || past->dtype() != stand_in.dtype() ||
      !std::ranges::equal(past->shape(), std::span(stand_in.shape()).subspan(1))) {
    return Invalid("it reads a past that the step does not have");
  }
  return past;
}

void CarriedState::BeforeWriting(const KernelContext& kernel, std::byte* data, size_t bytes) {
  CarriedState* const log = Step::ContextOf(kernel).state;
  const auto holds_data = [&](const Tensor& tensor) {
    return std::less_equal<>()(tensor.raw(), data) &&
           std::less<>()(data, tensor.raw() + tensor.bytes());
  };
  if (log == nullptr || std::ranges::none_of(log->watched_, holds_data)) return;
  log->writes_.emplace_back();  // Empty until the bytes are saved, which may throw.
  log->old_bytes_.insert(log->old_bytes_.end(), data, data + bytes);
  log->writes_.back() = {data, bytes};
}

void CarriedState::RollBack() {
  for (; !writes_.empty(); writes_.pop_back()) {
    const size_t rest = old_bytes_.size() - writes_.back().size();
    std::ranges::copy(std::span(old_bytes_).subspan(rest), writes_.back().begin());
    old_bytes_.resize(rest);
  }
}

}  // namespace aliquot::internal
