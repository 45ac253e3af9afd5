#include "ops/tensorflow/windows.h"

namespace aliquot::ops {
namespace {

constexpr int64_t kMaxWindowNumber = std::numeric_limits<int32_t>::max();

// The numbers for height and width, `width` to an axis, of a list that is `neutral` elsewhere.
absl::StatusOr<Ints> SpatialPart(const PrepareContext& node, const char* name, int width,
                                 int64_t neutral) {
  const auto& all = node.attribute<Ints>(name);
  if (std::ssize(all) != 4 * width) return Invalid(name, " needs ", 4 * width, " values");
  for (int i = 0; i < 4 * width; ++i) {
    if (all[i] < neutral || all[i] > kMaxWindowNumber) return Invalid(name, " holds ", all[i]);
    if (all[i] != neutral && (i < width || i >= 3 * width)) {
      return Unsupported(name, " must be ", neutral, " for the batch and the channels");
    }
  }
  return Ints(all.begin() + width, all.end() - width);
}

}  // namespace

Coverage Slide::At(int64_t place) const {
  const int64_t start = place * stride - padding;
  const int64_t first_tap = CeilDiv(std::max<int64_t>(-start, 0), dilation);
  const int64_t end_tap = std::min(taps, CeilDiv(std::max<int64_t>(extent - start, 0), dilation));
  return {start + first_tap * dilation, std::max<int64_t>(end_tap - first_tap, 0), first_tap};
}

absl::StatusOr<std::array<Slide, 2>> ReadSlides(const PrepareContext& node, const Shape& image,
                                                int64_t height, int64_t width) {
  if (node.attribute<std::string>("data_format") != "NHWC") {
    return Unsupported("data_format must be NHWC");
  }
  const auto& padding = node.attribute<std::string>("padding");
  ALIQUOT_ASSIGN_OR_RETURN(const Ints strides, SpatialPart(node, "strides", 1, 1));
  Ints dilations = {1, 1};
  if (!node.attribute<Ints>("dilations").empty()) {
    ALIQUOT_ASSIGN_OR_RETURN(dilations, SpatialPart(node, "dilations", 1, 1));
  }
  Ints pads = {0, 0, 0, 0};
  if (padding == "EXPLICIT") {
    ALIQUOT_ASSIGN_OR_RETURN(pads, SpatialPart(node, "explicit_paddings", 2, 0));
  } else if (padding != "SAME" && padding != "VALID") {
    return Invalid("padding is '", padding, "', not SAME, VALID or EXPLICIT");
  } else if (!node.attribute<Ints>("explicit_paddings").empty()) {
    return Invalid("explicit_paddings is given, but padding is ", padding);
  }
  std::array<Slide, 2> slides;
  for (const int axis : {0, 1}) {
    Slide& slide = slides[axis];
    slide = {image[1 + axis], axis == 0 ? height : width, strides[axis], dilations[axis],
             pads[2 * axis]};
    if (slide.taps < 1 || slide.taps > kMaxWindowNumber) {
      return Invalid("the window is ", height, " by ", width);
    }
    const int64_t span = (slide.taps - 1) * slide.dilation + 1;
    if (padding == "SAME") {
      slide.places = CeilDiv(slide.extent, slide.stride);
      const int64_t covered = (slide.places - 1) * slide.stride + span;
      slide.padding = std::max<int64_t>(covered - slide.extent, 0) / 2;
    } else {
      const int64_t padded = slide.extent + pads[2 * axis] + pads[2 * axis + 1];
      slide.places = (padded - span + slide.stride) / slide.stride;
      if (slide.places < 0) return Invalid("a window of ", span, " does not fit ", image);
    }
  }
  return slides;
}

absl::StatusOr<Shape> RequireImageShape(PrepareContext& node, int input) {
  ALIQUOT_RETURN_IF_ERROR(CheckShape(node, input, {4}));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints sizes, RequireInts(node, input));
  Shape shape(sizes.begin(), sizes.end());
  ALIQUOT_RETURN_IF_ERROR(ByteSize(DType::kFloat64, shape).status());
  return shape;
}

void StateTiledOutput(PrepareContext& node, DType dtype, const Shape& shape,
                      std::initializer_list<int> inputs) {
  node.SetOutput(0, dtype, shape);
  for (const int input : inputs) {
    if (node.input(input).shape == shape) {
      node.SetScratchBytes(shape.elements(1, 3) * std::min(shape[3], kTileChannels) *
                           SizeOf(dtype));
    } else {
      node.ForbidForward(input, 0);
    }
  }
}

template <typename T>
absl::Status FillTiles(KernelContext& context, absl::FunctionRef<void(const Tile<T>&)> add) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
  const Shape& shape = output->shape();
  const int64_t pixels = shape.elements(1, 3);
  const int64_t depth = shape[3];
  T* const data = output->data<T>();
  bool in_place = false;
  for (int i = 0; i < context.num_inputs(); ++i) in_place |= output->Overlaps(context.input(i));
  if (!in_place) {
    ParallelFor(shape[0], pixels * depth, [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end && depth > 0; ++image) {
        std::fill_n(data + image * pixels * depth, pixels * depth, 0);
        add({data + image * pixels * depth, shape[2], depth, image, 0, depth});
      }
    });
    return absl::OkStatus();
  }
  T* const sums = reinterpret_cast<T*>(context.scratch().data());
  for (int64_t image = 0; image < shape[0]; ++image) {
    for (int64_t channel = 0; channel < depth; channel += kTileChannels) {
      const int64_t count = std::min(kTileChannels, depth - channel);
      std::fill_n(sums, pixels * count, 0);
      add({sums, shape[2], count, image, channel, count});
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        std::copy_n(sums + pixel * count, count, data + (image * pixels + pixel) * depth + channel);
      }
    }
  }
  return absl::OkStatus();
}

template absl::Status FillTiles(KernelContext&, absl::FunctionRef<void(const Tile<float>&)>);
template absl::Status FillTiles(KernelContext&, absl::FunctionRef<void(const Tile<double>&)>);

}  // namespace aliquot::ops
