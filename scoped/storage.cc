#include "scoped/storage.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "aliquot/allocator/guard/guard_allocator.h"
#include "aliquot/allocator/status.h"
#include "allocator/guard/fill.h"
#include "allocator/guard/poison.h"

namespace aliquot::internal {
namespace {

// Drops a reference, and says if it was the last. The sole holder needs no atomic write.
bool DropLast(std::atomic<int64_t>& count) {
  return count.load(std::memory_order_acquire) == 1 ||
         count.fetch_sub(1, std::memory_order_acq_rel) == 1;
}

int64_t BytesOf(DType dtype, const Shape& shape) {
  return shape.elements() * static_cast<int64_t>(SizeOf(dtype));
}

[[gnu::cold]] absl::Status NoMemoryFor(size_t bytes) {
  return absl::ResourceExhaustedError(Text("out of memory: cannot allocate ", bytes, " bytes"));
}

// Neither device need know the other's addresses, or wait for its stream.
void CopyByWayOfHost(DeviceAccess& writer, std::byte* to, DeviceAccess& reader,
                     const std::byte* from, size_t bytes) {
  std::vector<std::byte> staging(std::min(bytes, size_t{4} << 20));
  for (size_t done = 0; done < bytes; done += staging.size()) {
    const size_t piece = std::min(staging.size(), bytes - done);
    reader.Copy(staging.data(), from + done, piece);
    writer.Copy(to + done, staging.data(), piece);
  }
}

}  // namespace

void Retain(Buffer* buffer) noexcept { buffer->handles_.fetch_add(1, std::memory_order_relaxed); }

void Release(Buffer* buffer) noexcept {
  if (DropLast(buffer->handles_)) buffer->storage_->Remove(buffer);
}

inline Storage* Storage::New(size_t bytes, Allocator& allocator) {
  void* data = allocator.Allocate(bytes, kAlignment);
  if (data == nullptr) return nullptr;
  auto* storage = new Storage(static_cast<std::byte*>(data), bytes);
  storage->allocator_ = &allocator;
  storage->device_ = allocator.device_access();
  storage->fenced_ = kMemoryToolIsWatching && storage->device_ == nullptr;
  return storage;
}

Storage::~Storage() {
  if (observer_) observer_->Dropped(*this);
  if (fenced_) Unfence(0, static_cast<int64_t>(bytes_));
  if (allocator_ != nullptr) allocator_->Deallocate(data_, bytes_, kAlignment);
}

// Both of these take over the reference that a new storage starts with.
StoragePin Storage::Pin() {
  return {this, [](Storage* storage) { storage->Unref(); }};
}

Tensor Storage::Cover(DType dtype, Shape shape) {
  whole_.storage_ = this;
  whole_.end = static_cast<int64_t>(bytes_);
  buffers_.Insert(&whole_);
  return {&whole_, data_, dtype, std::move(shape)};
}

void Storage::Unref() {
  if (DropLast(references_)) delete this;
}

absl::StatusOr<StoragePin> Storage::Allocate(size_t bytes, Allocator& allocator) {
  Storage* const storage = New(bytes, allocator);
  if (storage == nullptr) return NoMemoryFor(bytes);
  storage->guard_ = dynamic_cast<GuardAllocator*>(&allocator);
  storage->fenced_ |= storage->guard_ != nullptr;
  if (storage->fenced_) storage->Fence(0, static_cast<int64_t>(bytes));
  return storage->Pin();
}

StoragePin Storage::Adopt(const Tensor& tensor) {
  auto* storage = new Storage(tensor.data_, tensor.bytes());
  storage->owner_ = std::make_shared<Tensor>(tensor);
  storage->device_ = Of(tensor).device_;
  return storage->Pin();
}

absl::StatusOr<Tensor> Storage::AllocateTensor(DType dtype, Shape shape, size_t bytes,
                                               Allocator& allocator) {
  if (bytes == 0) return EmptyTensor(dtype, std::move(shape));
  Storage* const storage = New(bytes, allocator);
  if (storage == nullptr) return NoMemoryFor(bytes);
  return storage->Cover(dtype, std::move(shape));
}

Tensor Storage::BorrowTensor(DType dtype, Shape shape, size_t bytes, const void* data,
                             std::shared_ptr<const void> owner) {
  auto* storage = new Storage(static_cast<std::byte*>(const_cast<void*>(data)), bytes);
  storage->owner_ = std::move(owner);
  storage->place_ = Place::kReadOnly;
  return storage->Cover(dtype, std::move(shape));
}

Tensor Storage::EmptyTensor(DType dtype, Shape shape) {
  // A real address, so that copying no bytes from it is defined.
  alignas(kAlignment) static const std::byte kNowhere{};
  return BorrowTensor(dtype, std::move(shape), 0, &kNowhere, nullptr);
}

Tensor Storage::AddBuffer(int64_t begin, int64_t end, bool overlapped, DType dtype, Shape shape) {
  auto* buffer = new Buffer;
  buffer->begin = begin;
  buffer->end = end;
  buffer->storage_ = this;
  buffer->maybe_overlapped_.store(overlapped, std::memory_order_relaxed);
  buffers_.Insert(buffer);
  references_.fetch_add(1, std::memory_order_relaxed);
  return {buffer, data_ + begin, dtype, std::move(shape)};
}

void Storage::Remove(Buffer* buffer) {
  // With the last reference and nobody watching, there is nothing to keep track of.
  if (references_.load(std::memory_order_acquire) > 1 || observer_ || fenced_) {
    const Lock lock(mutex_);
    buffers_.Erase(buffer);
    buffers_.ForEachGap(buffer->begin, buffer->end,
                        [this](int64_t begin, int64_t end) { Vacate(begin, end); });
  }
  if (buffer != &whole_) delete buffer;
  Unref();
}

[[gnu::cold]] void Storage::Fence(int64_t begin, int64_t end) {
  if (guard_ != nullptr) Paint(Fill::kReleased, data_ + begin, end - begin);
  Poison(data_ + begin, end - begin);
}

[[gnu::cold]] void Storage::Unfence(int64_t begin, int64_t end) {
  if (guard_ != nullptr) {
    if (const auto damage = FindDamage(Fill::kReleased, data_ + begin, end - begin)) {
      guard_->ReportWriteBetweenSlices(data_, begin + damage->begin, begin + damage->end);
    }
    Paint(Fill::kFresh, data_ + begin, end - begin);
  }
  Unpoison(data_ + begin, end - begin);
}

void Storage::Occupy(int64_t begin, int64_t end) {
  if (fenced_) Unfence(begin, end);
  if (observer_) observer_->Occupied(*this, data_ + begin, end - begin);
}

void Storage::Vacate(int64_t begin, int64_t end) {
  if (fenced_) Fence(begin, end);
  if (observer_) observer_->Vacated(*this, data_ + begin, end - begin);
}

Tensor Storage::Claim(int64_t offset, DType dtype, Shape shape) {
  const int64_t end = offset + BytesOf(dtype, shape);
  if (end == offset) return EmptyTensor(dtype, std::move(shape));
  if (offset < 0 || end > static_cast<int64_t>(bytes_)) return {};
  const Lock lock(mutex_);
  if (buffers_.Overlaps(offset, end)) return {};
  Occupy(offset, end);
  return AddBuffer(offset, end, /*overlapped=*/false, dtype, std::move(shape));
}

Tensor Storage::View(const Tensor& source, size_t offset, Shape shape) {
  Buffer* parent = source.buffer_;
  const int64_t bytes = BytesOf(source.dtype_, shape);
  if (bytes == parent->end - parent->begin) {
    Retain(parent);
    return {parent, source.data_, source.dtype_, std::move(shape)};
  }
  if (bytes == 0) return EmptyTensor(source.dtype_, std::move(shape));
  Storage& storage = *parent->storage_;
  const int64_t begin = parent->begin + static_cast<int64_t>(offset);
  const Lock lock(storage.mutex_);
  parent->maybe_overlapped_.store(true, std::memory_order_relaxed);
  return storage.AddBuffer(begin, begin + bytes, /*overlapped=*/true, source.dtype_,
                           std::move(shape));
}

Tensor Storage::Join(std::span<const Tensor* const> parts, std::span<const size_t> offsets,
                     DType dtype, Shape shape) {
  const int64_t bytes = BytesOf(dtype, shape);
  if (bytes == 0) return EmptyTensor(dtype, std::move(shape));

  Storage* storage = nullptr;
  int64_t base = 0;
  int64_t covered = 0;
  absl::InlinedVector<std::pair<int64_t, int64_t>, 8> padding;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Buffer& part = *parts[i]->buffer_;
    if (part.begin == part.end) continue;
    const auto offset = static_cast<int64_t>(offsets[i]);
    if (storage == nullptr) {
      storage = part.storage_;
      base = part.begin - offset;
    }
    if (part.storage_ != storage || part.begin != base + offset) return {};
    if (offset > covered) padding.emplace_back(base + covered, part.begin);
    covered = part.end - base;
  }
  if (storage == nullptr || base < 0 || base + bytes > static_cast<int64_t>(storage->bytes_)) {
    return {};
  }
  if (covered < bytes) padding.emplace_back(base + covered, base + bytes);

  const Lock lock(storage->mutex_);
  for (const auto& [begin, end] : padding) {
    if (storage->place_ == Place::kReadOnly || storage->buffers_.Overlaps(begin, end)) return {};
  }
  for (const auto& [begin, end] : padding) {
    storage->Occupy(begin, end);
    storage->Zero(begin, end);
  }
  for (const Tensor* part : parts) {
    part->buffer_->maybe_overlapped_.store(true, std::memory_order_relaxed);
  }
  return storage->AddBuffer(base, base + bytes, /*overlapped=*/true, dtype, std::move(shape));
}

void Storage::Copy(Tensor& to, size_t to_offset, const Tensor& from, size_t from_offset,
                   size_t bytes) {
  if (bytes == 0) return;
  std::byte* const target = to.data_ + to_offset;
  const std::byte* const source = from.data_ + from_offset;
  DeviceAccess* const writer = Of(to).device_;
  DeviceAccess* const reader = Of(from).device_;
  if (writer == nullptr && reader == nullptr) {
    std::memcpy(target, source, bytes);
  } else if (writer == nullptr || reader == nullptr || writer == reader) {
    (writer != nullptr ? writer : reader)->Copy(target, source, bytes);
  } else {
    CopyByWayOfHost(*writer, target, *reader, source, bytes);
  }
}

void Storage::Zero(Tensor& tensor, size_t offset, size_t bytes) {
  const int64_t begin = tensor.buffer_->begin + static_cast<int64_t>(offset);
  if (bytes > 0) Of(tensor).Zero(begin, begin + static_cast<int64_t>(bytes));
}

void Storage::Zero(int64_t begin, int64_t end) {
  if (device_ != nullptr) return device_->Fill(data_ + begin, 0, end - begin);
  std::memset(data_ + begin, 0, end - begin);
}

Reason Storage::WhyNotExclusive(const Tensor& tensor) {
  Buffer* buffer = tensor.buffer_;
  if (buffer == nullptr || buffer->begin == buffer->end) return Reason::kEmpty;
  Storage& storage = *buffer->storage_;
  if (storage.place_ == Place::kReadOnly) return Reason::kReadOnly;
  if (buffer->handles_.load(std::memory_order_acquire) != 1) return Reason::kOtherHandle;
  // A new overlap needs a handle on this buffer, or on one that overlaps it already.
  if (!buffer->maybe_overlapped_.load(std::memory_order_relaxed)) return Reason::kNone;
  const Lock lock(storage.mutex_);
  if (storage.buffers_.Overlaps(buffer->begin, buffer->end, buffer)) {
    return Reason::kOverlapsLiveView;
  }
  buffer->maybe_overlapped_.store(false, std::memory_order_relaxed);
  return Reason::kNone;
}

void Storage::Observe(std::shared_ptr<StorageObserver> observer, Place place) {
  const Lock lock(mutex_);
  const auto for_each_live_range = [&](auto visit) ALIQUOT_REQUIRES(mutex_) {
    const auto size = static_cast<int64_t>(bytes_);
    int64_t live_from = 0;
    buffers_.ForEachGap(0, size, [&](int64_t begin, int64_t end) {
      if (begin > live_from) visit(data_ + live_from, begin - live_from);
      live_from = end;
    });
    if (size > live_from) visit(data_ + live_from, size - live_from);
  };
  if (observer_) {
    for_each_live_range([&](std::byte* at, size_t bytes) { observer_->Vacated(*this, at, bytes); });
    observer_->Dropped(*this);
  }
  observer_ = std::move(observer);
  place_ = place;
  if (observer_) {
    observer_->Held(*this);
    for_each_live_range(
        [&](std::byte* at, size_t bytes) { observer_->Occupied(*this, at, bytes); });
  }
}

}  // namespace aliquot::internal
