// The gradients of pooling, and fractional pooling, on NHWC images.
#include <cmath>

#include "ops/tensorflow/pooling_sequence.h"
#include "ops/tensorflow/windows.h"

namespace aliquot::ops {
namespace {

// Cells between cuts along one axis. Overlapping ones include the next cut's pixel.
struct Cuts {
  Cuts(const Tensor& sequence, int64_t extent, bool overlapping)
      : cuts(sequence.data<int64_t>()), extent(extent), overlap(overlapping ? 1 : 0) {}

  Coverage At(int64_t place) const {
    return {cuts[place], std::min(cuts[place + 1] + overlap, extent) - cuts[place]};
  }

  const int64_t* cuts;
  int64_t extent;
  int64_t overlap;
};

// Calls `visit(y, x, rows, columns)` for each pixel of the pooled images, with its window.
template <typename Axis, typename Visit>
void ForEachWindow(const Shape& pooled, const std::array<Axis, 2>& axes, const Visit& visit) {
  for (int64_t y = 0; y < pooled[1]; ++y) {
    const Coverage rows = axes[0].At(y);
    for (int64_t x = 0; x < pooled[2]; ++x) visit(y, x, rows, axes[1].At(x));
  }
}

template <typename Visit>
void ForEachPixel(Coverage rows, Coverage columns, const Visit& visit) {
  for (int64_t y = rows.first; y < rows.first + rows.count; ++y) {
    for (int64_t x = columns.first; x < columns.first + columns.count; ++x) visit(y, x);
  }
}

template <typename T>
void AddScaled(const T* from, T factor, T* to, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] += from[i] * factor;
}

// Shares the gradient of each window among its pixels.
template <typename T, typename Axis>
absl::Status SpreadEvenly(KernelContext& context, const std::array<Axis, 2>& axes) {
  const Tensor& gradient = context.input(1);
  return FillTiles<T>(context, [&](const Tile<T>& dx) {
    const Tile<const T> dy = dx.Of(gradient);
    ForEachWindow(gradient.shape(), axes,
                  [&](int64_t y, int64_t x, Coverage rows, Coverage columns) {
                    const T share = T(1) / (rows.count * columns.count);
                    ForEachPixel(rows, columns, [&](int64_t row, int64_t column) {
                      AddScaled(dy.Pixel(y, x), share, dx.Pixel(row, column), dx.channels);
                    });
                  });
  });
}

// Gives the gradient of each window to the first of its greatest pixels.
template <typename T>
absl::Status SpreadToMaxima(KernelContext& context, const std::array<Slide, 2>& slides) {
  const Tensor& gradient = context.input(2);
  return FillTiles<T>(context, [&](const Tile<T>& dx) {
    const Tile<const T> image = dx.Of(context.input(0));
    const Tile<const T> dy = dx.Of(gradient);
    ForEachWindow(gradient.shape(), slides,
                  [&](int64_t y, int64_t x, Coverage rows, Coverage columns) {
                    for (int64_t channel = 0; channel < dx.channels; ++channel) {
                      T* winner = nullptr;
                      T greatest = 0;
                      ForEachPixel(rows, columns, [&](int64_t row, int64_t column) {
                        const T value = image.Pixel(row, column)[channel];
                        if (winner != nullptr && !(value > greatest)) return;
                        greatest = value;
                        winner = dx.Pixel(row, column) + channel;
                      });
                      if (winner != nullptr) *winner += dy.Pixel(y, x)[channel];
                    }
                  });
  });
}

// Also checks that the inputs from 1 on have the pooled shape.
absl::StatusOr<std::array<Slide, 2>> ReadPooling(const PrepareContext& node, const Shape& image) {
  const auto& size = node.attribute<Ints>("ksize");
  if (size.size() != 4) return Invalid("ksize needs 4 values");
  if (size[0] != 1 || size[3] != 1) {
    return Unsupported("ksize must be 1 for the batch and the channels");
  }
  ALIQUOT_ASSIGN_OR_RETURN(const auto slides, ReadSlides(node, image, size[1], size[2]));
  for (int input = 1; input < node.num_inputs(); ++input) {
    ALIQUOT_RETURN_IF_ERROR(
        CheckShape(node, input, {image[0], slides[0].places, slides[1].places, image[3]}));
  }
  return slides;
}

absl::StatusOr<Kernel> PrepareAvgPoolGrad(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const Shape image, RequireImageShape(node, 0));
  ALIQUOT_ASSIGN_OR_RETURN(const auto slides, ReadPooling(node, image));
  StateTiledOutput(node, node.input(1).dtype, image, {1});
  return Dispatch(Reals(), node.input(1).dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) { return SpreadEvenly<T>(context, slides); });
  });
}

absl::StatusOr<Kernel> PrepareMaxPoolGrad(PrepareContext& node) {
  const TensorType& image = node.input(0);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, image.dtype));
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 0, {4}));
  ALIQUOT_ASSIGN_OR_RETURN(const auto slides, ReadPooling(node, image.shape));
  StateTiledOutput(node, image.dtype, image.shape, {0, 1, 2});
  return Dispatch(Reals(), image.dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) { return SpreadToMaxima<T>(context, slides); });
  });
}

template <typename T>
absl::Status FractionalAvgPool(KernelContext& context, PoolingSequences sequences,
                               bool overlapping) {
  const Tensor& images = context.input(0);
  for (const int axis : {1, 2}) {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * cuts, context.AllocateOutput(axis));
    sequences.Draw(images.shape()[axis], cuts->values<int64_t>());
  }
  const std::array axes = {Cuts(context.output(1), images.shape()[1], overlapping),
                           Cuts(context.output(2), images.shape()[2], overlapping)};
  return FillTiles<T>(context, [&](const Tile<T>& pooled) {
    const Tile<const T> image = pooled.Of(images);
    const Shape& shape = context.output(0).shape();
    ForEachWindow(shape, axes, [&](int64_t y, int64_t x, Coverage rows, Coverage columns) {
      const T share = T(1) / (rows.count * columns.count);
      ForEachPixel(rows, columns, [&](int64_t row, int64_t column) {
        AddScaled(image.Pixel(row, column), share, pooled.Pixel(y, x), pooled.channels);
      });
    });
  });
}

// Every step draws the same cuts: those of TensorFlow's first step.
absl::StatusOr<Kernel> PrepareFractionalAvgPool(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 0, {4}));
  const auto& ratios = node.attribute<Floats>("pooling_ratio");
  if (ratios.size() != 4 || ratios[0] != 1 || ratios[3] != 1) {
    return Invalid("pooling_ratio needs 4 values, with 1 for the batch and the channels");
  }
  Shape pooled = node.input(0).shape;
  for (const int axis : {1, 2}) {
    const auto extent = static_cast<float>(pooled[axis]);
    if (!(ratios[axis] >= 1 && ratios[axis] <= extent)) {
      return Invalid("a pooling_ratio of ", ratios[axis], " does not fit ", node.input(0).shape);
    }
    pooled[axis] = std::min(pooled[axis], static_cast<int64_t>(extent / ratios[axis]));
    node.SetOutput(axis, DType::kInt64, {pooled[axis] + 1});
  }
  StateTiledOutput(node, node.input(0).dtype, pooled, {0});
  const PoolingSequences sequences(node.attribute<int64_t>("seed"),
                                   node.attribute<int64_t>("seed2"),
                                   node.attribute<int64_t>("pseudo_random") != 0);
  const bool overlapping = node.attribute<int64_t>("overlapping") != 0;
  return Dispatch(Reals(), node.input(0).dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) {
      return FractionalAvgPool<T>(context, sequences, overlapping);
    });
  });
}

absl::StatusOr<Kernel> PrepareFractionalAvgPoolGrad(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const Shape image, RequireImageShape(node, 0));
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 1, {4}));
  const Shape& pooled = node.input(1).shape;
  ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 1, {image[0], pooled[1], pooled[2], image[3]}));
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kInt64, 2));
  for (const int axis : {1, 2}) {
    ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 1 + axis, {pooled[axis] + 1}));
  }
  StateTiledOutput(node, node.input(1).dtype, image, {1});
  const bool overlapping = node.attribute<int64_t>("overlapping") != 0;
  return Dispatch(Reals(), node.input(1).dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) -> absl::Status {
      for (const int axis : {1, 2}) {
        const std::span<const int64_t> cuts = context.input(1 + axis).values<int64_t>();
        if (cuts.front() < 0 || cuts.back() > image[axis] || !std::ranges::is_sorted(cuts)) {
          return Invalid("the cuts in input ", 1 + axis, " must rise within 0 to ", image[axis]);
        }
      }
      return SpreadEvenly<T>(context, std::array{Cuts(context.input(2), image[1], overlapping),
                                                 Cuts(context.input(3), image[2], overlapping)});
    });
  });
}

}  // namespace

void RegisterPoolingGradients() {
  const Attributes pooling = {{"ksize", Ints{}},
                              {"strides", Ints{}},
                              {"padding", ""},
                              {"explicit_paddings", Ints{}},
                              {"data_format", "NHWC"}};
  RegisterOp({.name = "AvgPoolGrad",
              .inputs = {2},
              .attributes = pooling,
              .forwards = {{1, 0}},
              .prepare = PrepareAvgPoolGrad});
  RegisterOp({.name = "MaxPoolGrad",
              .inputs = {3},
              .attributes = pooling,
              .forwards = {{0, 0}, {2, 0}, {1, 0}},
              .prepare = PrepareMaxPoolGrad});
  RegisterOp({.name = "FractionalAvgPool",
              .outputs = {1, 3},
              .attributes = {{"pooling_ratio", Floats{}},
                             {"pseudo_random", 0},
                             {"overlapping", 0},
                             {"deterministic", 0},
                             {"seed", 0},
                             {"seed2", 0}},
              .forwards = {{0, 0}},
              .prepare = PrepareFractionalAvgPool});
  RegisterOp({.name = "FractionalAvgPoolGrad",
              .inputs = {4},
              .attributes = {{"overlapping", 0}},
              .forwards = {{1, 0}},
              .prepare = PrepareFractionalAvgPoolGrad});
}

}  // namespace aliquot::ops
