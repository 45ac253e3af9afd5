// Convolutions into blocked images, of any size. No code is generated, and no scratch used.
#pragma once

#include <memory>

#include "ops/convolution/onednn.h"

namespace aliquot::ops::dnn {

// For kBlockedConv, kFirstConv and kDepthwiseConv, with blocks of simd::ConvolutionLanes()
// channels. An output depends on neither the size of the image, the other output channels nor the
// threads.
std::shared_ptr<const Primitive> DirectConvolution(const Problem& problem);

}  // namespace aliquot::ops::dnn
