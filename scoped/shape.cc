#include "aliquot/scoped/shape.h"

#include <ostream>

#include "aliquot/allocator/status.h"

namespace aliquot {

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) out << (axis > 0 ? ", " : "") << shape[axis];
  return out << ']';
}

absl::StatusOr<size_t> ByteSize(DType dtype, const Shape& shape) {
  if (shape.rank() > kMaxRank) {
    return Invalid("rank ", shape.rank(), " is past the limit of ", kMaxRank);
  }
  auto bytes = static_cast<int64_t>(SizeOf(dtype));
  if (bytes == 0) return Invalid("unknown element type ", static_cast<int>(dtype));
  // The other dimensions of an empty tensor are bounded too, because kernels multiply them.
  bool empty = false;
  for (const int64_t dim : shape) {
    if (dim < 0) return Invalid("the shape ", shape, " has a negative dimension");
    empty |= dim == 0;
    if (dim > 0 && (__builtin_mul_overflow(bytes, dim, &bytes) || bytes > kMaxTensorBytes)) {
      return Invalid("the size of ", dtype, shape, " overflows the limit of ", kMaxTensorBytes,
                     " bytes");
    }
  }
  return empty ? 0 : static_cast<size_t>(bytes);
}

}  // namespace aliquot
