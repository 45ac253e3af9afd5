// How a pass adds _Linear: a product with weights that are packed at load, in their own width.
#pragma once

#include "ops/rewrite/lowering.h"

namespace aliquot::ops {

// Lays a matrix of [rows, columns], or its transpose, out as [panels, rows, kPanelWidth * unit],
// where each of its elements is `unit` neighbours of the given tensor.
ValueId ToPanels(Expansion& to, ValueId matrix, int64_t rows, int64_t columns, bool transposed,
                 int64_t unit = 1);

// A matrix of [depth, columns], as narrow::Panels describes it. The tensors are in panels.
struct PackedMatrix {
  int64_t depth = 0;
  int64_t columns = 0;
  ValueId codes = kNoValue;
  bool nibbles = false;
  int64_t block = 0;
  ValueId scales = kNoValue;
  ValueId zeros = kNoValue;
  float zero = 0;
  bool allows_16_bits = false;
};
ValueId AddLinear(Expansion& to, ValueId x, const PackedMatrix& weights);

}  // namespace aliquot::ops
