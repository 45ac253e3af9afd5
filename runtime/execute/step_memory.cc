#include "runtime/execute/step_memory.h"

#include <cstring>

namespace aliquot::internal {

StepMemory::StepMemory(const Program& program, const ModelOptions& options,
                       std::span<const Tensor> buffers, StepResources resources,
                       std::shared_ptr<StepUsage> usage, StepEvents* events, Describe describe)
    : program_(program),
      options_(options),
      buffers_(buffers),
      resources_(std::move(resources)),
      usage_(std::move(usage)),
      events_(events),
      describe_(std::move(describe)),
      output_storages_(program.outputs.size()),
      scope_backings_(program.regions.size()) {
  if (resources_.arena) resources_.arena->Observe(usage_, Place::kArena);
}

StepMemory::~StepMemory() {
  if (scopes_ && resources_.manager != nullptr) resources_.manager->Cleanup(resources_.id);
  scopes_.reset();
  for (const StoragePin& storage : output_storages_) {
    if (storage) storage->Observe(nullptr, Place::kHeap);
  }
  if (resources_.arena) resources_.arena->Observe(nullptr, Place::kArena);
}

ScopedAllocatorContainer& StepMemory::scopes() {
  if (!scopes_) {
    scopes_ = resources_.manager != nullptr
                  ? resources_.manager->GetContainer(resources_.id)
                  : std::make_shared<ScopedAllocatorContainer>(*options_.allocator);
  }
  return *scopes_;
}

absl::StatusOr<Tensor> StepMemory::Allocate(const Home& home, DType dtype, const Shape& shape,
                                            ValueId value, Place otherwise) {
  const size_t bytes = shape.elements() * SizeOf(dtype);
  if (bytes == 0) return Storage::EmptyTensor(dtype, shape);
  if (home.allocated) {
    absl::StatusOr<Tensor> tensor = AllocateAtHome(home, dtype, shape, value);
    if (!tensor.ok() || *tensor) return tensor;
  }
  ALIQUOT_ASSIGN_OR_RETURN(const StoragePin storage, NewStorage(bytes, otherwise, value));
  if (events_ != nullptr) events_->ExpectAllocation(value, dtype, shape);
  return storage->Claim(0, dtype, shape);
}

// Null if a live tensor is in the way.
absl::StatusOr<Tensor> StepMemory::AllocateAtHome(const Home& home, DType dtype, const Shape& shape,
                                                  ValueId value) {
  const Region& region = program_.regions[home.region];
  if (!region.scope) {
    if (events_ != nullptr) events_->ExpectAllocation(value, dtype, shape);
    if (region.place == Place::kArena) {
      return resources_.arena->Claim(region.arena_offset, dtype, shape);
    }
    ALIQUOT_ASSIGN_OR_RETURN(const Backing backing, BackingOf(region, value));
    return backing.storage->Claim(backing.base, dtype, shape);
  }
  const std::byte*& start = scope_backings_[home.region];
  if (start == nullptr) {
    ALIQUOT_ASSIGN_OR_RETURN(Backing backing, BackingOf(region, value));
    start = backing.storage->data() + backing.base;
    ALIQUOT_RETURN_IF_ERROR(scopes().AddScope(region.scope_id, std::move(backing), *region.scope));
  }
  if (events_ != nullptr) events_->ExpectAllocation(value, dtype, shape, {start, region.bytes});
  absl::StatusOr<Tensor> field = scopes_->AllocateField(home.field_id, shape);
  return absl::IsFailedPrecondition(field.status()) ? Tensor() : std::move(field);
}

absl::StatusOr<Backing> StepMemory::BackingOf(const Region& region, ValueId value) {
  if (region.place == Place::kArena) return Backing{resources_.arena, region.arena_offset};
  const bool is_output = region.place == Place::kOutput;
  StoragePin storage;
  if (is_output && HasBuffer(region.output)) {
    storage = Storage::Adopt(buffers_[region.output]);
    storage->Observe(usage_, Place::kOutput);
  } else {
    ALIQUOT_ASSIGN_OR_RETURN(storage, NewStorage(region.bytes, region.place, value));
  }
  if (is_output) output_storages_[region.output] = storage;
  return Backing{std::move(storage)};
}

Need StepMemory::held() const {
  return {resources_.held.tensors + usage_->counts().unplanned, resources_.held.plans};
}

absl::Status StepMemory::Require(Need more, ValueId value) const {
  if (budget() == nullptr) return absl::OkStatus();
  const auto [tensors, plans] = held();
  return budget()->Require({tensors + more.tensors, plans + more.plans},
                           [&] { return describe_(more.tensors, value); });
}

absl::StatusOr<StoragePin> StepMemory::NewStorage(size_t bytes, Place place, ValueId value) {
  if (place == Place::kHeap) ALIQUOT_RETURN_IF_ERROR(Require({bytes}, value));
  ALIQUOT_ASSIGN_OR_RETURN(StoragePin storage, Storage::Allocate(bytes, *options_.allocator));
  if (usage_) storage->Observe(usage_, place);
  return storage;
}

absl::StatusOr<Tensor> StepMemory::CopyOutput(size_t index, const Tensor& source,
                                              StepStats& stats) {
  const Operand& output = program_.outputs[index];
  Tensor copy = HasBuffer(index) ? buffers_[index] : Tensor();
  if (!copy) {
    ALIQUOT_ASSIGN_OR_RETURN(copy,
                             Tensor::Allocate(source.dtype(), source.shape(), *options_.allocator));
  }
  ALIQUOT_RETURN_IF_ERROR(CheckOutputBuffer(copy, {source.dtype(), source.shape()},
                                            program_.graph.values[output.value].name));
  if (source.bytes() == 0) return copy;
  std::memmove(copy.raw(), source.raw(), source.bytes());
  stats.output_copied_bytes += source.bytes();
  if (events_ != nullptr) {
    events_->OutputCopied(
        {output.value, copy}, source,
        output.copied != Reason::kNone ? output.copied : Reason::kPlacedElsewhere);
  }
  return copy;
}

absl::StatusOr<std::vector<Tensor>> StepMemory::HandOver(std::span<const Tensor* const> outputs,
                                                         StepStats& stats) {
  std::vector<Tensor> results(outputs.size());
  // Outputs that the plan copies go first, since they may lie in the storage of one that it does
  // not.
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Reason copied = program_.outputs[i].copied;
    if (copied == Reason::kNone) continue;
    const Tensor& tensor = *outputs[i];
    Storage& storage = Storage::Of(tensor);
    // A tensor that a deferred node made is handed over if it has a storage to itself.
    if (copied == Reason::kShapeUnknown && !HasBuffer(i) && tensor.IsExclusive() &&
        storage.place() != Place::kArena && storage.bytes() == tensor.bytes()) {
      storage.Observe(nullptr, Place::kHeap);
      results[i] = tensor;
    } else {
      ALIQUOT_ASSIGN_OR_RETURN(results[i], CopyOutput(i, tensor, stats));
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (program_.outputs[i].copied != Reason::kNone) continue;
    const Tensor& tensor = *outputs[i];
    if (output_storages_[i] && tensor.raw() == output_storages_[i]->data()) {
      results[i] = HasBuffer(i) ? buffers_[i] : tensor;
    } else {
      ALIQUOT_ASSIGN_OR_RETURN(results[i], CopyOutput(i, tensor, stats));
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
