// Products of unsigned bytes by signed bytes, in 32 bits.
#pragma once

#include <cstdint>

#include "kernels/sizes.h"
#include "kernels/target.h"

namespace aliquot::ops::narrow {

// Weights lie as [strip, depth / 4, kStripWidth, 4], padded with zeros.
inline constexpr int64_t kStripWidth = 16;
constexpr int64_t BytesOfStrips(int64_t depth, int64_t columns) {
  return CeilTo(depth, 4) * CeilTo(columns, kStripWidth);
}
constexpr int64_t PlaceInStrips(int64_t depth, int64_t row, int64_t column) {
  return BytesOfStrips(depth, column - column % kStripWidth) +
         (row / 4 * kStripWidth + column % kStripWidth) * 4 + row % 4;
}

// Arm multiplies only signed bytes by signed ones, so there each byte of `x` counts as this less.
#ifdef __aarch64__
inline constexpr int kSourceBias = 128;
#else
inline constexpr int kSourceBias = 0;
#endif

// Whether the sum of the products of rows 2i and 2i + 1 must fit 16 bits on this target.
inline bool IntegerProductSaturates() {
  return kSourceBias == 0 && !CurrentTarget().has_dot_product;
}

// y[rows, columns] = (x[rows, depth] - kSourceBias) times the weights. All are dense.
struct IntegerProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  const uint8_t* x = nullptr;
  const int8_t* weights = nullptr;
  int32_t* y = nullptr;
  bool adds = false;  // To what y holds.
};
// On the step's threads.
void MultiplyIntegers(const IntegerProduct& product);

}  // namespace aliquot::ops::narrow
