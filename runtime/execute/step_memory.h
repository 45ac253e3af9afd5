// Where a step's tensors come from, and how its outputs leave.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <absl/functional/function_ref.h>

#include "runtime/compile/planner.h"
#include "runtime/execute/step_events.h"
#include "scoped/planned_scopes.h"

namespace aliquot::internal {

// What a step holds at some moment, as the limits count it.
struct Need {
  size_t tensors = 0;
  size_t plans = 0;
};

// A step's share of its model's limits. Used by the step's thread.
class Budget {
 public:
  virtual ~Budget() = default;
  virtual Room RoomBeside(Need held) const = 0;
  // Makes room, or refuses. `describe` says what holds the tensors.
  virtual absl::Status Require(Need need, absl::FunctionRef<std::string()> describe) = 0;
};

// What a step borrows from its model, or from the step that it is nested in.
struct StepResources {
  int64_t id = 0;
  StoragePin arena;                       // Null if the program needs none.
  ScopedAllocatorMgr* manager = nullptr;  // Null for a step whose scopes nobody else could see.
  Budget* budget = nullptr;               // Null if there is no limit.
  Need held;  // All that counts against it, but for what the step takes from the heap.
};

// Used by one thread, for one step. Everything that it is given must outlive it.
class StepMemory {
 public:
  // Says what is live, once the step has allocated `bytes` for `value`.
  using Describe = std::function<std::string(size_t bytes, ValueId value)>;

  // `events` may be null. `buffers` is RunOptions::outputs.
  StepMemory(const Program& program, const ModelOptions& options, std::span<const Tensor> buffers,
             StepResources resources, std::shared_ptr<StepUsage> usage, StepEvents* events,
             Describe describe);
  ~StepMemory();
  StepMemory(const StepMemory&) = delete;
  StepMemory& operator=(const StepMemory&) = delete;

  // Through which every field, join and view of the step goes.
  ScopedAllocatorContainer& scopes();

  // At its home if no live tensor is in the way, and otherwise in a block of its own.
  absl::StatusOr<Tensor> Allocate(const Home& home, DType dtype, const Shape& shape, ValueId value,
                                  Place otherwise = Place::kHeap);

  Budget* budget() const { return resources_.budget; }
  Need held() const;  // What counts against it now.
  // Fails unless the budget allows this much more, for `value`.
  absl::Status Require(Need more, ValueId value) const;

  // Makes the graph's outputs the caller's own, and adds what that copies to `stats`.
  absl::StatusOr<std::vector<Tensor>> HandOver(std::span<const Tensor* const> outputs,
                                               StepStats& stats);

 private:
  absl::StatusOr<Tensor> AllocateAtHome(const Home& home, DType dtype, const Shape& shape,
                                        ValueId value);
  absl::StatusOr<Backing> BackingOf(const Region& region, ValueId value);
  absl::StatusOr<StoragePin> NewStorage(size_t bytes, Place place, ValueId value);
  bool HasBuffer(size_t output) const { return !buffers_.empty() && buffers_[output]; }
  absl::StatusOr<Tensor> CopyOutput(size_t index, const Tensor& source, StepStats& stats);

  const Program& program_;
  const ModelOptions& options_;
  const std::span<const Tensor> buffers_;
  const StepResources resources_;
  const std::shared_ptr<StepUsage> usage_;
  StepEvents* const events_;
  const Describe describe_;
  std::shared_ptr<ScopedAllocatorContainer> scopes_;  // From its first use on.
  std::vector<StoragePin> output_storages_;
  std::vector<const std::byte*> scope_backings_;  // By region; null until the scope is added.
};

// Fails unless a caller's buffer has the type of the output `name`.
absl::Status CheckOutputBuffer(const Tensor& buffer, const TensorType& type,
                               const std::string& name);

}  // namespace aliquot::internal
