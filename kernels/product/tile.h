// The inner loop of every product of float matrices.
#pragma once

#include <cstdint>

#include "kernels/target.h"

namespace aliquot::ops::simd {

inline constexpr int64_t kWidestVector = 16;

// y = a b + bias, with strides in elements. Each sum is made in order, from zero, so that an
// element depends on neither the number of rows nor its place among them.
struct PanelProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;  // At most kPanelWidth.
  const float* a = nullptr;
  int64_t a_stride = 0;
  const float* b = nullptr;  // Its rows are read up to a multiple of kWidestVector.
  int64_t b_stride = 0;
  float* y = nullptr;
  int64_t y_stride = 0;
  const float* bias = nullptr;  // May be null.
  bool adds = false;            // To what y holds.
  // Bytes that are needed next, and are fetched meanwhile. They need not exist.
  const void* next = nullptr;
  int64_t next_bytes = 0;
};
void MultiplyPanel(const PanelProduct& product);

// Writes `count` sums to a row, as MultiplyPanel does.
inline void FinishRow(const float* sums, const float* bias, bool adds, float* y, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float sum = bias != nullptr ? sums[i] + bias[i] : sums[i];
    y[i] = adds ? sum + y[i] : sum;
  }
}

}  // namespace aliquot::ops::simd
