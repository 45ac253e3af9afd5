// Vector loops between floats and narrower numbers, on the terms of kernels/simd.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "aliquot/scoped/dtype.h"

namespace aliquot::ops::narrow {

// Elements of float32, float16, bfloat16, int32, or an integer type of 8 or 16 bits.
struct Codes {
  Codes operator+(int64_t elements) const { return {dtype, data + elements * SizeOf(dtype)}; }

  DType dtype = DType::kFloat32;
  const std::byte* data = nullptr;
};

// y = (x - zero) * scale.
void Widen(Codes x, float zero, float scale, float* y, int64_t count);

// y = x / scale, rounded to even, plus zero, and saturated to `dtype`: an integer of 8 or 16 bits.
// With `rectify`, negative values count as 0.
void Quantize(const float* x, float scale, float zero, bool rectify, DType dtype, std::byte* y,
              int64_t count);

// Extends [low, high] to hold every number of x.
void ExtendRange(const float* x, int64_t count, float& low, float& high);

// What turns a row of sums of raw codes into a row of a product. Each array has an entry a column.
struct RowTerms {
  const int32_t* offsets;       // Added.
  const int32_t* weight_zeros;  // Subtracted `row_sum` times.
  const float* scales;          // If null, the row stays int32.
  const float* biases;
};
void FinishRow(const RowTerms& terms, int32_t row_sum, int32_t* row, int64_t count);

int32_t SumBytes(const uint8_t* x, int64_t count);

// y[c] = the sum over taps t of x[t][c] * weights[t][c].
void SumTaps(const uint8_t* x, const int32_t* weights, int64_t taps, int32_t* y, int64_t channels);

}  // namespace aliquot::ops::narrow
