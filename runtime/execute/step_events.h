// What a step tells its event sink.
#pragma once

#include <optional>

#include "runtime/compile/program.h"
#include "runtime/execute/step_usage.h"

namespace aliquot::internal {

// A value and its tensor, which is null if it is yet to be made.
struct Named {
  ValueId value;
  const Tensor& tensor;
};

// A step has one only if it has a sink. Records the step's beginning and end when it is made and
// destroyed. Everything that it is given must outlive it.
class StepEvents {
 public:
  StepEvents(EventSink& sink, const Graph& graph, int64_t step, StepUsage& usage);
  ~StepEvents();
  StepEvents(const StepEvents&) = delete;
  StepEvents& operator=(const StepEvents&) = delete;

  // What follows, up to the next call, is this node's doing; or nobody's, if it is null.
  void Enter(const Node* node);
  void Produced(int output, Named made);
  void Leave();

  // Names the tensor that the next bytes are allocated for. `backing` is that of its scope, if any.
  void ExpectAllocation(ValueId value, DType dtype, const Shape& shape,
                        std::span<const std::byte> backing = {});

  // A view, join, forward, refusal or copy. `bytes` replaces the size of the result.
  void Shared(EventKind kind, const Result& result, const Tensor& made,
              const std::optional<Named>& source, Reason reason = Reason::kNone,
              std::optional<size_t> bytes = {});
  void OutputCopied(Named copy, const Tensor& source, Reason reason);

 private:
  Event NewEvent(EventKind kind) const;
  Event NewEvent(EventKind kind, Named named) const;

  EventSink& sink_;
  const Graph& graph_;
  const int64_t step_;
  StepUsage& usage_;
  const Node* node_ = nullptr;
};

}  // namespace aliquot::internal
