// The arithmetic of Slice, for the passes that look through it.
#pragma once

#include <vector>

#include "aliquot/runtime/graph.h"

namespace aliquot::ops {

// The elements `first + i * step` of one axis, for i below `count`.
struct AxisRange {
  int64_t first = 0;
  int64_t count = 0;
  int64_t step = 1;
};

// One range for each axis of `shape`. `axes` and `steps` may be empty.
absl::StatusOr<std::vector<AxisRange>> SliceRanges(const Shape& shape, const Ints& starts,
                                                   const Ints& ends, Ints axes, const Ints& steps);

}  // namespace aliquot::ops
