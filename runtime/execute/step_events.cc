// What a step tells its event sink.
#include "runtime/execute/step.h"

namespace aliquot::internal {

Event Step::NewEvent(EventKind kind) const {
  Event event{.kind = kind, .step = resources_.id};
  if (current_ != nullptr) {
    event.node = current_->node->name;
    event.op = current_->node->op;
  }
  return event;
}

Event Step::NewEvent(EventKind kind, ValueId value, const Tensor& tensor) const {
  Event event = NewEvent(kind);
  if (value != kNoValue) event.tensor = graph_.values[value].name;
  if (!tensor) return event;
  event.dtype = NameOf(tensor.dtype());
  event.shape = tensor.shape();
  event.address = tensor.raw();
  event.bytes = tensor.bytes();
  const Storage& storage = Storage::Of(tensor);
  event.place = storage.observer() == ledger_.get() ? storage.place() : Place::kReadOnly;
  return event;
}

// The releases that follow an instruction are still its own.
void Step::Enter(const Instruction* instruction) {
  ledger_->Report(events_, NewEvent({}));
  if (instruction != nullptr) events_->Record(NewEvent(EventKind::kOpBegin));
}

void Step::Leave(const Instruction& instruction) {
  for (int index = 0; index < std::ssize(instruction.outputs); ++index) {
    const Result& result = instruction.outputs[index];
    if (result.value == kNoValue || !slots_[result.slot]) continue;
    Event event = NewEvent(EventKind::kOutput, result.value, slots_[result.slot]);
    event.slot = index;
    events_->Record(event);
  }
  events_->Record(NewEvent(EventKind::kOpEnd));
}

void Step::ExpectAllocation(const Home& home, DType dtype, const Shape& shape, ValueId value) {
  Event event = NewEvent(EventKind::kAllocate, value, {});
  event.dtype = NameOf(dtype);
  event.shape = shape;
  if (home.field_id >= 0) {
    event.source = scope_backings_[home.region];
    event.source_bytes = program_->regions[home.region].bytes;
  }
  ledger_->Expect(event);
}

void Step::RecordSharing(EventKind kind, const Result& result, const Operand* source, Reason reason,
                         std::optional<size_t> bytes) {
  Event event = NewEvent(kind, result.value, slots_[result.slot]);
  if (result.type && !slots_[result.slot]) {
    event.dtype = NameOf(result.type->dtype);
    event.shape = result.type->shape;
    event.bytes = result.type->bytes();
  }
  event.bytes = bytes.value_or(event.bytes);
  event.reason = reason;
  if (source != nullptr) {
    event.source_tensor = graph_.values[source->value].name;
    event.source = Read(*source).raw();
    event.source_bytes = Read(*source).bytes();
  }
  events_->Record(event);
}

}  // namespace aliquot::internal
