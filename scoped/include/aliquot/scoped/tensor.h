// A typed, counted handle on a range of bytes.
//
//   Tensor whole = *Tensor::Allocate(DType::kFloat32, {4, 8});
//   Tensor top = *whole.Slice(0, 2);   // No copy.
//   top.IsExclusive();                 // No: `whole` can still read those bytes.
//   whole = {};
//   top.IsExclusive();                 // Yes: it may be overwritten.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/allocator/allocator.h"
#include "aliquot/allocator/events.h"
#include "aliquot/scoped/dtype.h"
#include "aliquot/scoped/shape.h"

namespace aliquot {

namespace internal {
class Buffer;
class Storage;
void Retain(Buffer* buffer) noexcept;
void Release(Buffer* buffer) noexcept;
}  // namespace internal

// Copies share the bytes, which stay allocated until the last handle on any part of them is gone.
// Different handles may be used from different threads, even on the same bytes.
class Tensor {
 public:
  // A null tensor, with no buffer. A tensor that was moved from is null too.
  Tensor() = default;
  Tensor(const Tensor& other)
      : buffer_(other.buffer_), data_(other.data_), dtype_(other.dtype_), shape_(other.shape_) {
    if (buffer_ != nullptr) internal::Retain(buffer_);
  }
  Tensor(Tensor&& other) noexcept
      : buffer_(std::exchange(other.buffer_, nullptr)),
        data_(std::exchange(other.data_, nullptr)),
        dtype_(other.dtype_),
        shape_(std::move(other.shape_)) {}
  Tensor& operator=(const Tensor& other) {
    if (this != &other) *this = Tensor(other);
    return *this;
  }
  Tensor& operator=(Tensor&& other) noexcept {
    if (this == &other) return *this;
    Reset();
    buffer_ = std::exchange(other.buffer_, nullptr);
    data_ = std::exchange(other.data_, nullptr);
    dtype_ = other.dtype_;
    shape_ = std::move(other.shape_);
    return *this;
  }
  ~Tensor() { Reset(); }

  // Uninitialised and aligned to kAlignment. `allocator` must outlive every handle.
  static absl::StatusOr<Tensor> Allocate(DType dtype, Shape shape,
                                         Allocator& allocator = DefaultAllocator());

  // A copy of `values`, of which there must be as many as `shape` has elements.
  template <typename T>
  static absl::StatusOr<Tensor> FromValues(Shape shape, const std::vector<T>& values) {
    absl::StatusOr<Tensor> tensor = AllocateFor(DTypeOf<T>(), std::move(shape), values.size());
    if (tensor.ok()) std::copy(values.begin(), values.end(), tensor->data<T>());
    return tensor;
  }

  // A handle on someone else's memory, which is never exclusive. The memory must be aligned for its
  // type and stay valid while there are handles; `owner` is kept for that long.
  static absl::StatusOr<Tensor> Borrow(DType dtype, Shape shape, const void* data,
                                       std::shared_ptr<const void> owner = nullptr);

  explicit operator bool() const { return buffer_ != nullptr; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t elements() const { return buffer_ != nullptr ? shape_.elements() : 0; }
  size_t bytes() const { return static_cast<size_t>(elements()) * SizeOf(dtype_); }

  // The first byte. The address of an empty tensor means nothing.
  std::byte* raw() { return data_; }
  const std::byte* raw() const { return data_; }

  // The first element, or null if T is not the element type.
  template <typename T>
  T* data() {
    return dtype_ == DTypeOf<T>() ? reinterpret_cast<T*>(data_) : nullptr;
  }
  template <typename T>
  const T* data() const {
    return dtype_ == DTypeOf<T>() ? reinterpret_cast<const T*>(data_) : nullptr;
  }

  // All the elements, or none if T is not the element type.
  template <typename T>
  std::span<T> values() {
    return {data<T>(), data<T>() != nullptr ? static_cast<size_t>(elements()) : 0};
  }
  template <typename T>
  std::span<const T> values() const {
    return {data<T>(), data<T>() != nullptr ? static_cast<size_t>(elements()) : 0};
  }

  // Views, which share these bytes. Each fails if it would not lie within them.
  absl::StatusOr<Tensor> Reshape(Shape shape) const;                      // As many elements.
  absl::StatusOr<Tensor> Slice(int64_t begin, int64_t end) const;         // Along the first axis.
  absl::StatusOr<Tensor> View(int64_t first_element, Shape shape) const;  // Any run of elements.

  // The same values in new memory.
  absl::StatusOr<Tensor> Clone(Allocator& allocator = DefaultAllocator()) const;

  // Whether the bytes may be overwritten without anyone else seeing it: this is the only handle on
  // its buffer, no other live view overlaps it, and the memory is not borrowed.
  bool IsExclusive() const { return WhyNotExclusive() == Reason::kNone; }
  Reason WhyNotExclusive() const;

  // Whether the two have a byte in common.
  bool Overlaps(const Tensor& other) const;

  // Drops the handle, which leaves the tensor null.
  void Reset() noexcept {
    data_ = nullptr;
    if (buffer_ != nullptr) internal::Release(std::exchange(buffer_, nullptr));
  }

 private:
  friend class internal::Storage;

  // Takes over one reference to `buffer`.
  Tensor(internal::Buffer* buffer, std::byte* data, DType dtype, Shape&& shape)
      : buffer_(buffer), data_(data), dtype_(dtype), shape_(std::move(shape)) {}
  static absl::StatusOr<Tensor> AllocateFor(DType dtype, Shape shape, size_t elements);

  internal::Buffer* buffer_ = nullptr;
  std::byte* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  Shape shape_;
};

}  // namespace aliquot
