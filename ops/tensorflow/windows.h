// What the pooling and depthwise kernels on NHWC images share: where the windows lie, and a way to
// write an image over another although each pixel is read by several windows.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/tensorflow/checks.h"

namespace aliquot::ops {

// The pixels of a window along one axis that lie within the image.
struct Coverage {
  int64_t first = 0;
  int64_t count = 0;
  int64_t first_tap = 0;  // The place of `first` in the filter.
};

// A window slid along one axis.
struct Slide {
  int64_t extent = 0;  // Of the image.
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;  // Before the image.
  int64_t places = 0;

  Coverage At(int64_t place) const;
};

// The slides along height and width, from TensorFlow's attributes.
absl::StatusOr<std::array<Slide, 2>> ReadSlides(const PrepareContext& node, const Shape& image,
                                                int64_t height, int64_t width);

// The shape of an image that the input holds as four integers.
absl::StatusOr<Shape> RequireImageShape(PrepareContext& node, int input);

// Channels are independent in all these ops. So a few channels of one image are summed in scratch,
// and stored once the input's are no longer needed.
inline constexpr int64_t kTileChannels = 16;

template <typename T>
struct Tile {
  T* Pixel(int64_t y, int64_t x) const { return data + (y * width + x) * stride; }

  // The same channels of another batch of images, which has `multiplier` for each of these.
  Tile<const T> Of(const Tensor& images, int64_t multiplier = 1) const {
    const Shape& shape = images.shape();
    return {images.data<T>() + image * shape.elements(1, 4) + channel * multiplier, shape[2],
            shape[3]};
  }

  T* data;
  int64_t width;
  int64_t stride;  // Between pixels.
  int64_t image = 0;
  int64_t channel = 0;
  int64_t channels = 0;
};

// States output 0 as an image that can replace any of the `inputs` that has its shape.
void StateTiledOutput(PrepareContext& node, DType dtype, const Shape& shape,
                      std::initializer_list<int> inputs);

// Makes output 0 by calling `add` on each of its tiles, which start as zeros.
template <typename T>
absl::Status FillTiles(KernelContext& context, absl::FunctionRef<void(const Tile<T>&)> add);

}  // namespace aliquot::ops
