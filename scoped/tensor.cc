#include "aliquot/scoped/tensor.h"

#include "aliquot/allocator/status.h"
#include "scoped/storage.h"

namespace aliquot {

using internal::Storage;

absl::StatusOr<Tensor> Tensor::Allocate(DType dtype, Shape shape, Allocator& allocator) {
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  return Storage::AllocateTensor(dtype, std::move(shape), bytes, allocator);
}

absl::StatusOr<Tensor> Tensor::AllocateFor(DType dtype, Shape shape, size_t elements) {
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  if (bytes != elements * SizeOf(dtype)) {
    return Invalid(elements, " values do not fill the shape ", shape);
  }
  return Storage::AllocateTensor(dtype, std::move(shape), bytes, DefaultAllocator());
}

absl::StatusOr<Tensor> Tensor::Borrow(DType dtype, Shape shape, const void* data,
                                      std::shared_ptr<const void> owner) {
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  if (bytes == 0) return Storage::EmptyTensor(dtype, std::move(shape));
  const size_t alignment =
      dtype == DType::kComplex64 || dtype == DType::kComplex128 ? SizeOf(dtype) / 2 : SizeOf(dtype);
  if (data == nullptr || reinterpret_cast<uintptr_t>(data) % alignment != 0) {
    return Invalid("cannot borrow ", dtype, " at ", data, ": it is null or not aligned");
  }
  return Storage::BorrowTensor(dtype, std::move(shape), bytes, data, std::move(owner));
}

absl::StatusOr<Tensor> Tensor::View(int64_t first_element, Shape shape) const {
  if (buffer_ == nullptr) return Invalid("a null tensor has no views");
  ALIQUOT_RETURN_IF_ERROR(ByteSize(dtype_, shape).status());
  if (first_element < 0 || first_element > elements() - shape.elements()) {
    return Invalid("a view of shape ", shape, " from element ", first_element, " leaves ", shape_);
  }
  return Storage::View(*this, first_element * SizeOf(dtype_), std::move(shape));
}

absl::StatusOr<Tensor> Tensor::Reshape(Shape shape) const {
  ALIQUOT_RETURN_IF_ERROR(ByteSize(dtype_, shape).status());
  if (shape.elements() != elements()) return Invalid("cannot reshape ", shape_, " to ", shape);
  return View(0, std::move(shape));
}

absl::StatusOr<Tensor> Tensor::Slice(int64_t begin, int64_t end) const {
  if (buffer_ == nullptr || shape_.empty() || begin < 0 || begin > end || end > shape_[0]) {
    return Invalid("the slice [", begin, ", ", end, ") leaves the first axis of ", shape_);
  }
  Shape shape = shape_;
  shape[0] = end - begin;
  const size_t offset = begin * shape_.elements(1, shape_.rank()) * SizeOf(dtype_);
  return Storage::View(*this, offset, std::move(shape));
}

absl::StatusOr<Tensor> Tensor::Clone(Allocator& allocator) const {
  if (buffer_ == nullptr) return Tensor();
  ALIQUOT_ASSIGN_OR_RETURN(Tensor copy, Allocate(dtype_, shape_, allocator));
  Storage::Copy(copy, 0, *this, 0, bytes());
  return copy;
}

Reason Tensor::WhyNotExclusive() const { return Storage::WhyNotExclusive(*this); }

bool Tensor::Overlaps(const Tensor& other) const {
  const auto mine = reinterpret_cast<uintptr_t>(data_);
  const auto theirs = reinterpret_cast<uintptr_t>(other.data_);
  return std::max(mine, theirs) < std::min(mine + bytes(), theirs + other.bytes());
}

}  // namespace aliquot
