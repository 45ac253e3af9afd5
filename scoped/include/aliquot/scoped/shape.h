// The dimensions of a dense, row-major tensor.
#pragma once

#include <cstdint>
#include <iosfwd>

#include <absl/container/inlined_vector.h>
#include <absl/status/statusor.h>

#include "aliquot/allocator/abseil.h"
#include "aliquot/scoped/dtype.h"

namespace aliquot {

inline constexpr int kMaxRank = 32;
inline constexpr int64_t kMaxTensorBytes = int64_t{1} << 46;

// A vector of dimensions, which allocates nothing up to rank 6. The default is a scalar.
class Shape : public absl::InlinedVector<int64_t, 6> {
 public:
  using InlinedVector::InlinedVector;

  int rank() const { return static_cast<int>(size()); }

  // The product of the dimensions [begin, end). It cannot overflow once ByteSize has succeeded.
  int64_t elements(int begin, int end) const {
    int64_t product = 1;
    for (int axis = begin; axis < end; ++axis) product *= (*this)[axis];
    return product;
  }
  int64_t elements() const { return elements(0, rank()); }
};

// Prints "[2, 3]".
std::ostream& operator<<(std::ostream& out, const Shape& shape);

// The size of such a tensor. Fails on a negative dimension, and past kMaxRank or kMaxTensorBytes.
absl::StatusOr<size_t> ByteSize(DType dtype, const Shape& shape);

}  // namespace aliquot
