// Rearranges a large weight without holding it twice: its pages go back as they are copied.
#pragma once

#include "aliquot/runtime/kernel.h"
#include "ops/prepare/strided.h"

namespace aliquot::ops {

// Whether the node is being folded, and is the last to read input 0, which is large.
bool IsSpent(const PrepareContext& node);

// The kernel of such a node. Over the axes `shape`, it reads all of input 0 by the strides `from`
// and writes output 0 by the strides `to`, which fall. The rest of the output is zeros.
Kernel MoveSpentInput(Shape shape, Strides from, Strides to);

}  // namespace aliquot::ops
