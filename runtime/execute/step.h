// One run of a program: its instructions in order, and the count of each tensor's pending reads.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/threads.h"
#include "runtime/execute/step_memory.h"
#include "runtime/weights/weight_window.h"

namespace aliquot::internal {

// Used by one thread, for one call.
class Step {
 public:
  using Resources = StepResources;

  // `feeds` has a tensor for each input that the program reads. Fails if one has another type than
  // was planned for.
  static absl::StatusOr<StepResult> Run(const Program& program, const Context& context,
                                        std::span<const Tensor* const> feeds, const RunOptions& run,
                                        Resources resources);

  static const Context& ContextOf(const KernelContext& kernel) { return kernel.step_.context_; }
  // For a body that is planned while its node runs, with its outputs.
  static Room RoomFor(const KernelContext& kernel);
  // For a kernel with OpDef::parted_inputs. Null if there is no window.
  static WeightWindow* WindowOf(const KernelContext& kernel) {
    return kernel.step_.context_.window;
  }

  // Runs `body` within a kernel, and counts what it does towards that kernel's step. Its arena is
  // the start of the kernel's scratch if `in_scratch`, and from the heap otherwise.
  static absl::StatusOr<std::vector<Tensor>> RunNested(KernelContext& context, const Program& body,
                                                       std::span<const Tensor* const> feeds,
                                                       std::vector<Tensor> buffers,
                                                       bool in_scratch);

  // For such a kernel: a tensor from the heap, which counts towards its step and its limit.
  static absl::StatusOr<Tensor> AllocateUnplanned(KernelContext& context, DType dtype,
                                                  const Shape& shape);
  // The part of its scratch from byte `offset` on, as a tensor that must not outlive the call.
  static Tensor ScratchTensor(KernelContext& context, size_t offset, const TensorType& type);

  // The outputs of a node whose inputs are all constant.
  static absl::StatusOr<std::vector<Tensor>> Evaluate(const Graph& graph, const Node& node,
                                                      Context context);

 private:
  friend class aliquot::KernelContext;

  // A value has one handle however many nodes read it, so its reads are counted here.
  struct Slot {
    Tensor tensor;
    int pending_reads = 0;
  };

  Step(const Graph& graph, const Program& program, const Context& context, const RunOptions& run,
       Resources resources, std::shared_ptr<StepUsage> usage);

  const Tensor& Read(const Operand& operand) const {
    return operand.constant != nullptr ? *operand.constant : slots_[operand.slot].tensor;
  }
  Tensor& Made(const Result& result) { return slots_[result.slot].tensor; }

  absl::Status Feed(std::span<const Tensor* const> feeds);
  absl::Status RunInstructions();
  void Retire(const Instruction& instruction);
  void FetchWeights(const Instruction& instruction) const;
  absl::Status Execute(const Instruction& instruction);
  absl::Status ExecuteDeferred(const Instruction& instruction);
  void ChooseDeferredSharing(Instruction& instruction, std::span<const TensorType> types) const;
  absl::StatusOr<Tensor> Allocate(const Result& result);
  absl::Status MakeView(const Instruction& instruction, const Result& result);
  absl::Status MakeJoin(const Instruction& instruction, const Result& result);
  Reason WhyNotOverwrite(const Operand& source, const Result& result) const;
  Reason Forward(const Instruction& instruction, const Result& result, int input);
  void CountCopy(const Instruction& instruction, const Operand& from, const Result& to,
                 size_t bytes, Reason reason);
  void RecordSharing(EventKind kind, const Result& result, const Operand* source,
                     Reason reason = Reason::kNone, std::optional<size_t> bytes = {});
  std::string DescribeLive(size_t bytes, ValueId value) const;

  const Graph& graph_;
  const Program& program_;  // Empty while a constant is folded.
  const Context& context_;
  const ModelOptions& options_;
  // In this order, so that tensors go before their memory, and that before the last event.
  const std::shared_ptr<StepUsage> usage_;  // Null while a constant is folded.
  const std::unique_ptr<StepEvents> events_;
  StepMemory memory_;
  std::vector<Slot> slots_;
  Tensor scratch_;
  const Instruction* current_ = nullptr;
  size_t copied_in_bodies_ = 0;  // Of the instruction in hand.
  StepStats stats_;
};

}  // namespace aliquot::internal
