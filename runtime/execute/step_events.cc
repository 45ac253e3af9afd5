#include "runtime/execute/step_events.h"

namespace aliquot::internal {

StepEvents::StepEvents(EventSink& sink, const Graph& graph, int64_t step, StepUsage& usage)
    : sink_(sink), graph_(graph), step_(step), usage_(usage) {
  sink_.Record(NewEvent(EventKind::kStepBegin));
  Enter(nullptr);
}

StepEvents::~StepEvents() {
  usage_.Report(nullptr, {});
  sink_.Record(NewEvent(EventKind::kStepEnd));
}

Event StepEvents::NewEvent(EventKind kind) const {
  Event event{.kind = kind, .step = step_};
  if (node_ != nullptr) {
    event.node = node_->name;
    event.op = node_->op;
  }
  return event;
}

Event StepEvents::NewEvent(EventKind kind, Named named) const {
  const auto& [value, tensor] = named;
  Event event = NewEvent(kind);
  if (value != kNoValue) event.tensor = graph_.values[value].name;
  if (!tensor) return event;
  event.dtype = NameOf(tensor.dtype());
  event.shape = tensor.shape();
  event.address = tensor.raw();
  event.bytes = tensor.bytes();
  const Storage& storage = Storage::Of(tensor);
  event.place = storage.observer() == &usage_ ? storage.place() : Place::kReadOnly;
  return event;
}

void StepEvents::Enter(const Node* node) {
  node_ = node;
  usage_.Report(&sink_, NewEvent({}));
  if (node != nullptr) sink_.Record(NewEvent(EventKind::kOpBegin));
}

void StepEvents::Produced(int output, Named made) {
  Event event = NewEvent(EventKind::kOutput, made);
  event.slot = output;
  sink_.Record(event);
}

void StepEvents::Leave() { sink_.Record(NewEvent(EventKind::kOpEnd)); }

void StepEvents::ExpectAllocation(ValueId value, DType dtype, const Shape& shape,
                                  std::span<const std::byte> backing) {
  Event event = NewEvent(EventKind::kAllocate, {value, {}});
  event.dtype = NameOf(dtype);
  event.shape = shape;
  event.source = backing.data();
  event.source_bytes = backing.size();
  usage_.Expect(event);
}

void StepEvents::Shared(EventKind kind, const Result& result, const Tensor& made,
                        const std::optional<Named>& source, Reason reason,
                        std::optional<size_t> bytes) {
  Event event = NewEvent(kind, {result.value, made});
  if (result.type && !made) {
    event.dtype = NameOf(result.type->dtype);
    event.shape = result.type->shape;
    event.bytes = result.type->bytes();
  }
  event.bytes = bytes.value_or(event.bytes);
  event.reason = reason;
  if (source) {
    event.source_tensor = graph_.values[source->value].name;
    event.source = source->tensor.raw();
    event.source_bytes = source->tensor.bytes();
  }
  sink_.Record(event);
}

void StepEvents::OutputCopied(Named copy, const Tensor& source, Reason reason) {
  Event event = NewEvent(EventKind::kCopy, copy);
  event.place = Place::kOutput;
  event.source_tensor = event.tensor;
  event.source = source.raw();
  event.source_bytes = source.bytes();
  event.reason = reason;
  sink_.Record(event);
}

}  // namespace aliquot::internal
