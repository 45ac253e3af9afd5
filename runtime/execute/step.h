// One run of a program. Its methods are spread over step.cc (instructions), step_memory.cc (where
// tensors come from, and how outputs leave), step_events.cc and kernel_context.cc.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "aliquot/runtime/model.h"
#include "runtime/compile/program.h"
#include "runtime/execute/ledger.h"
#include "scoped/planned_scopes.h"

namespace aliquot::internal {

// Used by one thread, for one call.
class Step {
 public:
  // What a step borrows from its model.
  struct Resources {
    int64_t id = 0;
    StoragePin arena;  // Null if the program needs none.
    ScopedAllocatorMgr* manager = nullptr;
  };

  // `feeds` has a checked tensor for each input that the program reads.
  static absl::StatusOr<StepResult> Run(const Program& program, const ModelOptions& options,
                                        std::span<const Tensor* const> feeds, const RunOptions& run,
                                        Resources resources);

  // The outputs of a node whose inputs are all constant.
  static absl::StatusOr<std::vector<Tensor>> Evaluate(const Graph& graph, const Node& node,
                                                      int threads);

 private:
  friend class aliquot::KernelContext;

  Step(const Graph& graph, const ModelOptions& options, size_t slot_count)
      : graph_(graph), options_(options), slots_(slot_count) {}

  const Tensor& Read(const Operand& operand) const {
    return operand.constant != nullptr ? *operand.constant : slots_[operand.slot];
  }

  // step.cc
  absl::Status RunInstructions();
  absl::Status Execute(const Instruction& instruction);
  absl::Status ExecuteDeferred(const Instruction& instruction);
  void ChooseDeferredSharing(Instruction& instruction, std::span<const TensorType> types) const;
  absl::Status MakeView(const Instruction& instruction, const Result& result);
  absl::Status MakeJoin(const Instruction& instruction, const Result& result);
  Reason Forward(const Instruction& instruction, const Result& result, int input);
  void CountCopy(const Instruction& instruction, const Operand& from, const Result& to,
                 size_t bytes, Reason reason);

  // step_memory.cc
  absl::Status Allocate(const Result& result);
  absl::StatusOr<Tensor> Allocate(const Home& home, DType dtype, const Shape& shape, ValueId value,
                                  Place otherwise = Place::kHeap);
  absl::StatusOr<Tensor> AllocateAtHome(const Home& home, DType dtype, const Shape& shape,
                                        ValueId value);
  absl::StatusOr<Backing> BackingOf(const Region& region, ValueId value);
  absl::StatusOr<StoragePin> NewStorage(size_t bytes, Place place, ValueId value);
  absl::Status CheckLimit(size_t bytes, ValueId value);
  absl::StatusOr<std::vector<Tensor>> HandOverOutputs();
  absl::StatusOr<Tensor> CopyOutput(size_t index);

  // step_events.cc. Called only if there is a sink.
  Event NewEvent(EventKind kind) const;
  Event NewEvent(EventKind kind, ValueId value, const Tensor& tensor) const;
  void Enter(const Instruction* instruction);
  void Leave(const Instruction& instruction);
  void ExpectAllocation(const Home& home, DType dtype, const Shape& shape, ValueId value);
  void RecordSharing(EventKind kind, const Result& result, const Operand* source,
                     Reason reason = Reason::kNone, std::optional<size_t> bytes = {});

  const Graph& graph_;
  const ModelOptions& options_;
  const Program* program_ = nullptr;  // These three are null while a constant is folded.
  const RunOptions* run_ = nullptr;
  std::shared_ptr<Ledger> ledger_;
  EventSink* events_ = nullptr;
  Resources resources_;
  std::shared_ptr<ScopedAllocatorContainer> scopes_;  // From the first scope on.

  const Instruction* current_ = nullptr;
  std::vector<StoragePin> output_storages_;
  std::vector<const std::byte*> scope_backings_;  // By region; null until the scope is added.
  std::vector<Tensor> slots_;
  Tensor scratch_;
  StepStats stats_;
};

// Fails unless a caller's buffer has the type of the output `name`.
absl::Status CheckOutputBuffer(const Tensor& buffer, const TensorType& type,
                               const std::string& name);

// Sets the number of threads that OpenMP, and so oneDNN, gives this thread's kernels.
class ThreadCount {
 public:
  explicit ThreadCount(int threads);
  ~ThreadCount();
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;

 private:
  int before_;
};

}  // namespace aliquot::internal
