// The gradients of a depthwise convolution on NHWC images, whose filter is [height, width,
// channels, multiplier].
#include "ops/tensorflow/windows.h"

namespace aliquot::ops {
namespace {

struct Depthwise {
  static absl::StatusOr<Depthwise> Read(const PrepareContext& node, const Shape& image,
                                        const Shape& filter) {
    if (filter[2] != image[3]) {
      return Invalid("the filter ", filter, " does not fit the channels of ", image);
    }
    ALIQUOT_ASSIGN_OR_RETURN(const auto slides, ReadSlides(node, image, filter[0], filter[1]));
    const Depthwise geometry = {slides, filter[3], filter[2] * filter[3]};
    ALIQUOT_RETURN_IF_ERROR(
        CheckShape(node, 2, {image[0], slides[0].places, slides[1].places, geometry.depth}));
    return geometry;
  }

  // Calls `visit(y, x, row, column, tap)` for each pixel (y, x) of the convolution's output and
  // each pixel of its input that it reads. `tap` is where their weights start in the filter.
  template <typename Visit>
  void ForEachTap(const Visit& visit) const {
    for (int64_t y = 0; y < slides[0].places && depth > 0; ++y) {
      const Coverage rows = slides[0].At(y);
      for (int64_t x = 0; x < slides[1].places; ++x) {
        const Coverage columns = slides[1].At(x);
        for (int64_t i = 0; i < rows.count; ++i) {
          for (int64_t j = 0; j < columns.count; ++j) {
            visit(y, x, rows.first + i * slides[0].dilation, columns.first + j * slides[1].dilation,
                  ((rows.first_tap + i) * slides[1].taps + columns.first_tap + j) * depth);
          }
        }
      }
    }
  }

  template <typename T>
  absl::Status BackpropInput(KernelContext& context) const {
    return FillTiles<T>(context, [&](const Tile<T>& dx) {
      const T* filter = context.input(1).data<T>() + dx.channel * multiplier;
      const Tile<const T> dy = dx.Of(context.input(2), multiplier);
      ForEachTap([&](int64_t y, int64_t x, int64_t row, int64_t column, int64_t tap) {
        T* sums = dx.Pixel(row, column);
        for (int64_t m = 0; m < multiplier; ++m) {
          const T* gradients = dy.Pixel(y, x) + m;
          const T* weights = filter + tap + m;
#pragma omp simd
          for (int64_t c = 0; c < dx.channels; ++c) {
            sums[c] += gradients[c * multiplier] * weights[c * multiplier];
          }
        }
      });
    });
  }

  // Sums in scratch, in double precision, since a weight has a term for every pixel of the batch.
  template <typename T>
  absl::Status BackpropFilter(KernelContext& context) const {
    const std::span sums(reinterpret_cast<double*>(context.scratch().data()),
                         context.scratch().size() / sizeof(double));
    std::ranges::fill(sums, 0);
    const Shape& shape = context.input(0).shape();
    for (int64_t index = 0; index < shape[0]; ++index) {
      const Tile<T> whole = {.image = index};
      const Tile<const T> image = whole.Of(context.input(0));
      const Tile<const T> dy = whole.Of(context.input(2));
      ForEachTap([&](int64_t y, int64_t x, int64_t row, int64_t column, int64_t tap) {
        const T* values = image.Pixel(row, column);
        for (int64_t m = 0; m < multiplier; ++m) {
          const T* gradients = dy.Pixel(y, x) + m;
#pragma omp simd
          for (int64_t c = 0; c < image.stride; ++c) {
            sums[tap + m + c * multiplier] += gradients[c * multiplier] * values[c];
          }
        }
      });
    }
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    std::ranges::copy(sums, output->data<T>());
    return absl::OkStatus();
  }

  std::array<Slide, 2> slides;
  int64_t multiplier;
  int64_t depth;  // Of the convolution's output.
};

absl::StatusOr<Kernel> PrepareBackpropInput(PrepareContext& node) {
  const DType dtype = node.input(2).dtype;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, 1));
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 1, {4}));
  ALIQUOT_ASSIGN_OR_RETURN(const Shape image, RequireImageShape(node, 0));
  ALIQUOT_ASSIGN_OR_RETURN(const Depthwise op, Depthwise::Read(node, image, node.input(1).shape));
  StateTiledOutput(node, dtype, image, {2});
  return Dispatch(Reals(), dtype, [&]<typename T>(T) {
    return Kernel([op](KernelContext& context) { return op.BackpropInput<T>(context); });
  });
}

absl::StatusOr<Kernel> PrepareBackpropFilter(PrepareContext& node) {
  const DType dtype = node.input(2).dtype;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, 0, 1));
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 0, {4}));
  ALIQUOT_ASSIGN_OR_RETURN(const Shape filter, RequireImageShape(node, 1));
  ALIQUOT_ASSIGN_OR_RETURN(const Depthwise op, Depthwise::Read(node, node.input(0).shape, filter));
  node.SetOutput(0, dtype, filter);
  node.SetScratchBytes(filter.elements() * sizeof(double));
  return Dispatch(Reals(), dtype, [&]<typename T>(T) {
    return Kernel([op](KernelContext& context) { return op.BackpropFilter<T>(context); });
  });
}

}  // namespace

void RegisterDepthwiseGradients() {
  const Attributes attributes = {{"strides", Ints{}},
                                 {"dilations", Ints{}},
                                 {"padding", ""},
                                 {"explicit_paddings", Ints{}},
                                 {"data_format", "NHWC"}};
  RegisterOp({.name = "DepthwiseConv2dNativeBackpropInput",
              .inputs = {3},
              .attributes = attributes,
              .forwards = {{2, 0}},
              .prepare = PrepareBackpropInput});
  RegisterOp({.name = "DepthwiseConv2dNativeBackpropFilter",
              .inputs = {3},
              .attributes = attributes,
              .forwards = {{2, 0}, {0, 0}},
              .prepare = PrepareBackpropFilter});
}

}  // namespace aliquot::ops
