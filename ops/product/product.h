// Products of float matrices of any size. No code is generated, and nothing is allocated.
#pragma once

#include "kernels/simd.h"

namespace aliquot::ops::dnn {

// y = activation(a b + bias), for each of `batch` pairs of an [m, k] and a [k, n]. Strides are in
// elements. A row of the result does not depend on m, on the other rows or on the threads.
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
  // If not 0, `b` is one matrix in whole panels of simd::kPanelWidth columns, this far apart.
  int64_t panel_stride = 0;
  bool accumulates = false;  // Adds what y holds, before the activation.
  Activation activation;
};

// On the step's threads. `bias` may be null. `y` overlaps no other operand.
void MultiplyMatrices(const MatrixProduct& product, const float* a, const float* b,
                      const float* bias, float* y);

}  // namespace aliquot::ops::dnn
