// Where a step's tensors come from, and how its outputs leave.
#include <cstring>
#include <map>

#include "runtime/compile/compile.h"
#include "runtime/execute/step.h"

namespace aliquot::internal {

absl::Status Step::Allocate(const Result& result) {
  ALIQUOT_ASSIGN_OR_RETURN(
      slots_[result.slot],
      Allocate(result.home, result.type->dtype, result.type->shape, result.value,
               result.is_graph_output ? Place::kOutput : Place::kHeap));
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Step::Allocate(const Home& home, DType dtype, const Shape& shape,
                                      ValueId value, Place otherwise) {
  const size_t bytes = shape.elements() * SizeOf(dtype);
  if (bytes == 0) return Storage::EmptyTensor(dtype, shape);
  if (home.allocated) {
    absl::StatusOr<Tensor> tensor = AllocateAtHome(home, dtype, shape, value);
    if (!tensor.ok() || *tensor) return tensor;
  }
  ALIQUOT_ASSIGN_OR_RETURN(const StoragePin storage, NewStorage(bytes, otherwise, value));
  if (events_ != nullptr) ExpectAllocation({}, dtype, shape, value);
  return storage->Claim(0, dtype, shape);
}

// Null if a live tensor is in the way.
absl::StatusOr<Tensor> Step::AllocateAtHome(const Home& home, DType dtype, const Shape& shape,
                                            ValueId value) {
  const Region& region = program_->regions[home.region];
  if (!region.scope) {
    if (events_ != nullptr) ExpectAllocation(home, dtype, shape, value);
    if (region.place == Place::kArena) {
      return resources_.arena->Claim(region.arena_offset, dtype, shape);
    }
    ALIQUOT_ASSIGN_OR_RETURN(const Backing backing, BackingOf(region, value));
    return backing.storage->Claim(backing.base, dtype, shape);
  }
  if (scope_backings_[home.region] == nullptr) {
    ALIQUOT_ASSIGN_OR_RETURN(Backing backing, BackingOf(region, value));
    if (!scopes_) scopes_ = resources_.manager->GetContainer(resources_.id);
    scope_backings_[home.region] = backing.storage->data() + backing.base;
    ALIQUOT_RETURN_IF_ERROR(
        PlannedScopes::AddScope(*scopes_, region.scope_id, *region.scope, std::move(backing)));
  }
  if (events_ != nullptr) ExpectAllocation(home, dtype, shape, value);
  absl::StatusOr<Tensor> field = scopes_->AllocateField(home.field_id, shape);
  return absl::IsFailedPrecondition(field.status()) ? Tensor() : std::move(field);
}

absl::StatusOr<Backing> Step::BackingOf(const Region& region, ValueId value) {
  if (region.place == Place::kArena) return Backing{resources_.arena, region.arena_offset};
  const bool is_output = region.place == Place::kOutput;
  StoragePin storage;
  if (is_output && !run_->outputs.empty() && run_->outputs[region.output]) {
    storage = Storage::Adopt(run_->outputs[region.output]);
    storage->Observe(ledger_, Place::kOutput);
  } else {
    ALIQUOT_ASSIGN_OR_RETURN(storage, NewStorage(region.bytes, region.place, value));
  }
  if (is_output) output_storages_[region.output] = storage;
  return Backing{std::move(storage)};
}

absl::StatusOr<StoragePin> Step::NewStorage(size_t bytes, Place place, ValueId value) {
  if (place == Place::kHeap && options_.memory_limit) {
    ALIQUOT_RETURN_IF_ERROR(CheckLimit(bytes, value));
  }
  ALIQUOT_ASSIGN_OR_RETURN(StoragePin storage, Storage::Allocate(bytes, *options_.allocator));
  if (ledger_) storage->Observe(ledger_, place);
  return storage;
}

absl::Status Step::CheckLimit(size_t bytes, ValueId value) {
  const size_t needed = program_->arena_bytes + ledger_->counts().unplanned + bytes;
  if (needed <= *options_.memory_limit) return absl::OkStatus();
  const auto name_of = [&](ValueId id) { return id == kNoValue ? "" : graph_.values[id].name; };
  std::map<int, ValueId> value_in_slot;
  for (const Instruction* done = program_->instructions.data(); done != current_; ++done) {
    for (const Result& result : done->outputs) value_in_slot[result.slot] = result.value;
  }
  std::vector<std::pair<size_t, std::string>> holders = {{bytes, name_of(value)}};
  for (const auto& [slot, id] : value_in_slot) {
    if (slots_[slot]) holders.emplace_back(slots_[slot].bytes(), name_of(id));
  }
  return PastMemoryLimit(needed, *options_.memory_limit, *current_->node, std::move(holders));
}

absl::StatusOr<Tensor> Step::CopyOutput(size_t index) {
  const Operand& output = program_->outputs[index];
  const Tensor& source = Read(output);
  Tensor copy = run_->outputs.empty() ? Tensor() : run_->outputs[index];
  if (!copy) {
    ALIQUOT_ASSIGN_OR_RETURN(copy,
                             Tensor::Allocate(source.dtype(), source.shape(), *options_.allocator));
  }
  ALIQUOT_RETURN_IF_ERROR(
      CheckOutputBuffer(copy, {source.dtype(), source.shape()}, graph_.values[output.value].name));
  if (source.bytes() == 0) return copy;
  std::memmove(copy.raw(), source.raw(), source.bytes());
  stats_.output_copied_bytes += source.bytes();
  if (events_ != nullptr) {
    Event event = NewEvent(EventKind::kCopy, output.value, copy);
    event.place = Place::kOutput;
    event.source_tensor = event.tensor;
    event.source = source.raw();
    event.source_bytes = source.bytes();
    event.reason = output.copied != Reason::kNone ? output.copied : Reason::kPlacedElsewhere;
    events_->Record(event);
  }
  return copy;
}

absl::StatusOr<std::vector<Tensor>> Step::HandOverOutputs() {
  const std::vector<Operand>& outputs = program_->outputs;
  std::vector<Tensor> results(outputs.size());
  const auto has_buffer = [&](size_t i) { return !run_->outputs.empty() && run_->outputs[i]; };
  // Outputs that the plan copies go first, since they may lie in the storage of one that it does
  // not.
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].copied == Reason::kNone) continue;
    const Tensor& tensor = Read(outputs[i]);
    Storage& storage = Storage::Of(tensor);
    // A tensor that a deferred node made is handed over if it has a storage to itself.
    if (outputs[i].copied == Reason::kShapeUnknown && !has_buffer(i) && tensor.IsExclusive() &&
        storage.place() != Place::kArena && storage.bytes() == tensor.bytes()) {
      storage.Observe(nullptr, Place::kHeap);
      results[i] = tensor;
    } else {
      ALIQUOT_ASSIGN_OR_RETURN(results[i], CopyOutput(i));
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].copied != Reason::kNone) continue;
    const Tensor& tensor = Read(outputs[i]);
    if (output_storages_[i] && tensor.raw() == output_storages_[i]->data()) {
      results[i] = has_buffer(i) ? run_->outputs[i] : tensor;
    } else {
      ALIQUOT_ASSIGN_OR_RETURN(results[i], CopyOutput(i));
    }
  }
  return results;
}

absl::Status CheckOutputBuffer(const Tensor& buffer, const TensorType& type,
                               const std::string& name) {
  if (buffer.dtype() == type.dtype && buffer.shape() == type.shape) return absl::OkStatus();
  return Invalid("the output '", name, "' is ", type, ", but its buffer is ", buffer.dtype(),
                 buffer.shape());
}

}  // namespace aliquot::internal
