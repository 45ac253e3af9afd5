// Convolutions along one axis, as products. Each utterance has a length of its own, for which
// oneDNN would describe or generate a primitive anew, and unfold the whole signal in its scratch.
#pragma once

#include "ops/convolution/onednn.h"

namespace aliquot::ops::dnn {

// As PreparePrimitive, for a kPlainConv or kTransposedConv with one spatial axis. A result depends
// neither on the threads nor on its place in the signal.
absl::StatusOr<Kernel> PrepareSignalConvolution(PrepareContext& node, const Problem& problem,
                                                const Shape& output);

}  // namespace aliquot::ops::dnn
