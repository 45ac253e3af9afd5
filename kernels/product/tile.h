// The inner loop of every product of float matrices.
#pragma once

#include <cstdint>

#include "kernels/target.h"

namespace aliquot::ops::simd {

using ops::kPanelWidth;
inline constexpr int64_t kWidestVector = 16;

// y = a b + bias, with strides in elements. Each sum is made in order, from zero, so that an
// element depends on neither the number of rows nor its place among them.
struct PanelProduct {
  int64_t rows = 0;
  int64_t depth = 0;
  int64_t columns = 0;  // At most kPanelWidth, or whole panels: see PanelsForOneRow.
  const float* a = nullptr;
  int64_t a_stride = 0;
  const float* b = nullptr;  // Its rows are read up to a multiple of kWidestVector.
  int64_t b_stride = 0;
  int64_t panel_stride = 0;  // Between the panels of `b`, if there are several.
  float* y = nullptr;
  int64_t y_stride = 0;
  const float* bias = nullptr;  // May be null.
  bool adds = false;            // To what y holds.
  // If not null, `depth * kPanelWidth` floats that are needed next, and are fetched meanwhile. They
  // need not exist.
  const float* next = nullptr;
};
void MultiplyPanel(const PanelProduct& product);

// How many panels a product of one row may span on this CPU. Such a product waits on memory, and
// reads each panel as a stream of its own. The count changes no bit of the result.
int64_t PanelsForOneRow();

}  // namespace aliquot::ops::simd
