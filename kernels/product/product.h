// Products of floats by matrices of any size and format, on the step's threads.
#pragma once

#include "kernels/product/panels.h"
#include "kernels/simd.h"

namespace aliquot::ops {

// y = activation(a b + bias), for each of `batch` pairs of an [m, k] and a [k, n]. Strides are in
// elements. If `b` is floats, a row of the result depends neither on their width, nor on m, the
// other rows or the threads.
struct MatrixProduct {
  struct Strides {
    int64_t row = 0;
    int64_t matrix = 0;
  };

  int64_t batch = 1;
  int64_t m = 0;
  int64_t k = 0;  // At least 1.
  int64_t n = 0;
  Strides a, b, y;
  bool accumulates = false;  // Adds what y holds, before the activation.
  Activation activation;
};

// `bias` may be null. `y` overlaps no other operand.
void MultiplyMatrices(const MatrixProduct& product, const float* a, const float* b,
                      const float* bias, float* y);
// The same for a batch of one, with no use for the strides of `b`.
void MultiplyMatrices(const MatrixProduct& product, const float* a, const narrow::Panels& b,
                      const float* bias, float* y);

}  // namespace aliquot::ops
