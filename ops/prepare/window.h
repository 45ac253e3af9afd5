// The geometry that convolutions and pooling share.
#pragma once

#include "aliquot/runtime/kernel.h"
#include "kernels/convolution/convolution.h"

namespace aliquot::ops {

// `attributes` with auto_pad, dilations, kernel_shape, pads and strides.
Attributes WithWindowAttributes(Attributes attributes);

// From those attributes and ceil_mode. `kernel` is the size that the weights give, if there are
// any. Fails if the window is larger than the padded input.
absl::StatusOr<Window> SlidingWindow(const Attributes& attributes, const Ints& input,
                                     const Ints& kernel = {});

// The same for ConvTranspose, with output_padding and output_shape. Pads may come out negative.
absl::StatusOr<Window> TransposedWindow(const Attributes& attributes, const Ints& input,
                                        const Ints& kernel);

}  // namespace aliquot::ops
