// The kernel of any op whose output is its input, read by strides.
#pragma once

#include "aliquot/runtime/kernel.h"
#include "ops/prepare/strided.h"

namespace aliquot::ops {

// The output, of the given shape, is what `strides` read from the input over the axes `walk`. It
// is a view if that moves nothing.
absl::StatusOr<Kernel> PrepareCopy(PrepareContext& node, Shape shape, const Shape& walk,
                                   const Strides& strides);

}  // namespace aliquot::ops
