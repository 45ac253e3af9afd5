#include <algorithm>
#include <stdexcept>

#include "runtime/execute/step.h"

namespace aliquot {
namespace {

using internal::Instruction;
using internal::Refusal;
using internal::Result;

// The step catches this, and gives it as the node's error.
[[noreturn, gnu::cold]] void ThrowUnstated(int output) {
  throw std::out_of_range(Text("the kernel asks for output ", output, ", which was not stated"));
}

const Result& ResultAt(const Instruction& instruction, int output) {
  if (static_cast<size_t>(output) >= instruction.outputs.size() ||
      !instruction.outputs[output].type) {
    ThrowUnstated(output);
  }
  return instruction.outputs[output];
}

}  // namespace

int KernelContext::num_inputs() const { return static_cast<int>(instruction_.inputs.size()); }

int KernelContext::threads() const { return step_.options_.threads; }

const Tensor& KernelContext::input(int index) const {
  if (static_cast<size_t>(index) < instruction_.inputs.size()) [[likely]] {
    return step_.Read(instruction_.inputs[index]);
  }
  static const auto* const kLeftOut = new Tensor;
  return *kLeftOut;
}

Tensor& KernelContext::output(int index) { return step_.Made(ResultAt(instruction_, index)); }

std::span<std::byte> KernelContext::scratch() {
  return {step_.scratch_.raw(), instruction_.scratch_bytes};
}

absl::StatusOr<Tensor*> KernelContext::AllocateOutput(int output) {
  const Result& result = ResultAt(instruction_, output);
  Tensor& slot = step_.Made(result);
  if (!slot) {
    ALIQUOT_ASSIGN_OR_RETURN(slot, step_.Allocate(result));
  }
  return &slot;
}

Reason KernelContext::ForwardInputToOutput(int input, int output) {
  const Result& result = ResultAt(instruction_, output);
  if (step_.Made(result)) return Reason::kPlacedElsewhere;
  if (input >= 0 && input == result.forward_from) return step_.Forward(instruction_, result, input);
  const auto refusal = std::ranges::find(result.refusals, input, &Refusal::input);
  const Reason reason = refusal != result.refusals.end() ? refusal->reason : Reason::kNotDeclared;
  if (step_.events_ != nullptr) {
    const internal::Operand* source = this->input(input) ? &instruction_.inputs[input] : nullptr;
    step_.RecordSharing(EventKind::kForwardRefused, result, source, reason);
  }
  return reason;
}

absl::StatusOr<Tensor*> KernelContext::ForwardInputOrAllocateOutput(int output) {
  const Result& result = ResultAt(instruction_, output);
  Tensor& slot = step_.Made(result);
  if (slot) return &slot;
  if (step_.events_ != nullptr) {
    for (const auto& [input, reason] : result.refusals) {
      if (input == result.forward_from) break;
      step_.RecordSharing(EventKind::kForwardRefused, result, &instruction_.inputs[input], reason);
    }
  }
  if (result.forward_from < 0 ||
      step_.Forward(instruction_, result, result.forward_from) != Reason::kNone) {
    ALIQUOT_ASSIGN_OR_RETURN(slot, step_.Allocate(result));
  }
  return &slot;
}

absl::Status KernelContext::ShrinkOutput(int output, Shape shape) {
  const Result& result = ResultAt(instruction_, output);
  if (!result.bounded) return absl::InternalError(Text("output ", output, " is not bounded"));
  Tensor& slot = step_.Made(result);
  ALIQUOT_ASSIGN_OR_RETURN(slot, slot.View(0, std::move(shape)));
  return absl::OkStatus();
}

void KernelContext::RecordCopy(size_t bytes, Reason reason) {
  step_.stats_.copied_bytes += bytes;
  if (step_.events_ == nullptr || bytes == 0) return;
  const internal::Operand* source = input(0) ? instruction_.inputs.data() : nullptr;
  step_.RecordSharing(EventKind::kCopy, instruction_.outputs[0], source, reason, bytes);
}

}  // namespace aliquot
