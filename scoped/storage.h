// Who can see which bytes. A Storage is a block of memory: one tensor's, a scope's backing, or a
// whole arena. A Buffer is a counted range of it. The storage knows all of its live buffers, which
// is what makes exclusivity a matter of byte ranges.
#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "aliquot/scoped/tensor.h"
#include "allocator/system/mutex.h"
#include "scoped/interval_tree.h"

namespace aliquot {
class GuardAllocator;
}

namespace aliquot::internal {

class Buffer : public Interval {
 private:
  friend class Storage;
  friend void Retain(Buffer* buffer) noexcept;
  friend void Release(Buffer* buffer) noexcept;

  Storage* storage_ = nullptr;
  std::atomic<int64_t> handles_ = 1;
  // False proves that no other buffer overlaps this one, without taking the lock.
  std::atomic<bool> maybe_overlapped_ = false;
};

// Hears which bytes of a storage some buffer covers. Called on any thread, under the storage's
// lock.
class StorageObserver {
 public:
  virtual ~StorageObserver() = default;
  virtual void Held(const Storage& storage) = 0;
  virtual void Dropped(const Storage& storage) = 0;
  virtual void Occupied(const Storage& storage, const std::byte* data, size_t bytes) = 0;
  virtual void Vacated(const Storage& storage, const std::byte* data, size_t bytes) = 0;
};

// Keeps a storage allocated. That is not reading it: it stands in the way of nothing.
using StoragePin = std::shared_ptr<Storage>;

// Lives while it has a buffer or a pin. Bytes of its own that no buffer covers are poisoned, and
// under a GuardAllocator they hold a fill that is checked before they are used again. Thread-safe.
class Storage {
 public:
  // Uninitialised memory with no buffer yet. Fails if the allocator does.
  static absl::StatusOr<StoragePin> Allocate(size_t bytes, Allocator& allocator);
  // The bytes of `tensor` as a storage of their own, which may be written whatever other handles
  // the tensor has: a caller's output buffer.
  static StoragePin Adopt(const Tensor& tensor);

  // A tensor that covers a new storage. The shape has been checked, and gives `bytes`.
  static absl::StatusOr<Tensor> AllocateTensor(DType dtype, Shape shape, size_t bytes,
                                               Allocator& allocator);
  static Tensor BorrowTensor(DType dtype, Shape shape, size_t bytes, const void* data,
                             std::shared_ptr<const void> owner);
  static Tensor EmptyTensor(DType dtype, Shape shape);

  // A tensor at `offset`. Null if a live buffer overlaps the range, or it leaves the storage.
  Tensor Claim(int64_t offset, DType dtype, Shape shape);

  // A view from byte `offset` of `source` on, which the caller has checked to fit.
  static Tensor View(const Tensor& source, size_t offset, Shape shape);

  // A second handle on an exclusive tensor, with a shape of as many elements. No other thread can
  // have one, so this needs no atomic addition.
  static Tensor Forward(const Tensor& exclusive, Shape shape) {
    exclusive.buffer_->handles_.store(2, std::memory_order_relaxed);
    return {exclusive.buffer_, exclusive.data_, exclusive.dtype_, std::move(shape)};
  }

  // A view in which each part lies at its offset and the rest is zeros. Null unless the parts are
  // there already and the padding is free. The offsets rise, and the parts fit.
  static Tensor Join(std::span<const Tensor* const> parts, std::span<const size_t> offsets,
                     DType dtype, Shape shape);

  // The only ways in which scoped/ touches a tensor's bytes, which may be a device's. The offsets
  // are in bytes, and the caller has checked that the ranges fit.
  static void Copy(Tensor& to, size_t to_offset, const Tensor& from, size_t from_offset,
                   size_t bytes);
  static void Zero(Tensor& tensor, size_t offset, size_t bytes);

  // Of a tensor that is not null.
  static Storage& Of(const Tensor& tensor) { return *tensor.buffer_->storage_; }
  static Reason WhyNotExclusive(const Tensor& tensor);

  // Replaces the observer. The old one is told that all is gone, and the new one what is there.
  void Observe(std::shared_ptr<StorageObserver> observer, Place place);

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  Allocator* allocator() const { return allocator_; }  // Null if its bytes are borrowed.
  Place place() const { return place_; }
  bool on_device() const { return device_ != nullptr; }
  const StorageObserver* observer() const { return observer_.get(); }

 private:
  friend void Release(Buffer* buffer) noexcept;

  Storage(std::byte* data, size_t bytes) : data_(data), bytes_(bytes) {}
  ~Storage();
  static Storage* New(size_t bytes, Allocator& allocator);  // Null if that has no room.
  StoragePin Pin();
  void Unref();
  Tensor Cover(DType dtype, Shape shape) ABSL_NO_THREAD_SAFETY_ANALYSIS;  // Nobody else has it yet.
  Tensor AddBuffer(int64_t begin, int64_t end, bool overlapped, DType dtype, Shape shape)
      ALIQUOT_REQUIRES(mutex_);
  void Remove(Buffer* buffer);
  void Occupy(int64_t begin, int64_t end);
  void Vacate(int64_t begin, int64_t end);
  void Zero(int64_t begin, int64_t end);
  void Fence(int64_t begin, int64_t end);
  void Unfence(int64_t begin, int64_t end);

  std::byte* const data_;
  const size_t bytes_;
  Allocator* allocator_ = nullptr;  // Null if the memory is someone else's.
  DeviceAccess* device_ = nullptr;  // Null if the host may touch it.
  GuardAllocator* guard_ = nullptr;
  bool fenced_ = false;  // Whether anyone watches the free bytes.
  std::shared_ptr<const void> owner_;
  Place place_ = Place::kHeap;
  std::atomic<int64_t> references_ = 1;
  Buffer whole_;  // Saves a plain tensor a second allocation.

  Mutex mutex_;
  IntervalTree buffers_ ALIQUOT_GUARDED_BY(mutex_);
  std::shared_ptr<StorageObserver> observer_;  // Set under the lock, by whoever runs the step.
};

// Whether the host cannot touch the tensor's bytes. False for a null tensor.
inline bool IsOnDevice(const Tensor& tensor) { return tensor && Storage::Of(tensor).on_device(); }

}  // namespace aliquot::internal
