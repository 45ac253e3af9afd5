// Copies a tensor through one table of indices an axis, as Pad and the nearest Resize do.
#pragma once

#include <functional>
#include <vector>

#include "aliquot/runtime/kernel.h"

namespace aliquot::ops {

struct AxisMap {
  int axis = 0;
  int64_t size = 0;  // In the output.
  // The index in the input for an index in the output, or kOutside.
  std::function<int64_t(int64_t)> source;
  // Output indices whose sources are known to be consecutive, and so are copied at once.
  int64_t run_begin = 0;
  int64_t run_end = 0;
};

// States output 0 as input 0 with its axes mapped. `maps` are in order of axis; other axes stay.
// What lies outside takes the value of input `fill_input` if the node has it, or else of `fill`.
absl::StatusOr<Kernel> PrepareRemap(PrepareContext& node, std::vector<AxisMap> maps, Tensor fill,
                                    int fill_input = -1);

}  // namespace aliquot::ops
