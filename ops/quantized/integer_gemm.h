// Exact products of unsigned codes by signed weights, and the packing that they need.
#pragma once

#include "aliquot/runtime/kernel.h"

namespace aliquot::ops {

// What makes the codes of this type signed.
inline int SignShift(DType dtype) { return dtype == DType::kUint8 ? 128 : 0; }

// Packed weights are [rows, k], with enough rows to hold their strips. Depthwise ones stay [n, k].
int64_t PackedIntegerRows(int64_t n, int64_t k, bool depthwise);

// What packing has taken off one weight, for the caller to add back.
struct Excess {
  int32_t column;
  int32_t row;
  int32_t amount;
};

// From weights of [n, k] and their zero points, makes signed weights; the sum and the zero point of
// each column, as [2, n]; and the excess, or a tensor of [0, 0] if it is left in the weights.
// The list is flat, so that its sizes do not come to equal one length of a text after another,
// which would keep a plan from being resized.
absl::StatusOr<Kernel> PreparePackIntegers(PrepareContext& node);

// As narrow::MultiplyIntegers, for any packed weights.
struct IntegerMatrices {
  size_t SpareBytes(int64_t rows) const { return by_halves ? rows * k : 0; }
  void Multiply(const uint8_t* x, const int8_t* weights, int32_t* y, int64_t rows,
                std::byte* spare) const;

  int64_t k = 0, n = 0;
  bool by_halves = false;  // The excess was left in the weights.
};

}  // namespace aliquot::ops
