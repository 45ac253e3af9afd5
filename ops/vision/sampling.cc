// Ops that read an image between its pixels: GridSample and RoiAlign.
#include <algorithm>
#include <cmath>

#include "ops/prepare/support.h"
#include "ops/tensor/arguments.h"

namespace aliquot::ops {
namespace {

// A pixel and its share of a sample.
struct Share {
  int64_t offset;
  float weight;
};
using Shares = absl::InlinedVector<Share, 16>;

struct GridAxis {
  enum Mode : uint8_t { kLinear, kNearest, kCubic };
  enum Padding : uint8_t { kZeros, kBorder, kReflection };

  // Brings a coordinate into the image, unless the padding is zeros.
  double Fold(double x) const {
    if (padding == kZeros) return x;
    const auto last = static_cast<double>(size - 1);
    const double low = corners ? 0 : -0.5;
    const double span = last - 2 * low;
    if (padding == kReflection && span > 0) {
      x = low + span - std::abs(std::fmod(std::abs(x - low), 2 * span) - span);
    }
    return std::clamp(x, 0.0, last);
  }

  static double Cubic(double distance) {
    constexpr double kA = -0.75;
    const double d = std::abs(distance);
    return d <= 1 ? ((kA + 2) * d - (kA + 3)) * d * d + 1 : ((d - 5) * d + 8) * d * kA - 4 * kA;
  }

  // Each of `shares` becomes one for each pixel along this axis that `place` reads.
  Shares Spread(const Shares& shares, float place) const {
    constexpr float kFar = 1e9;  // Where NaN and infinity are taken to lie.
    const auto extent = static_cast<float>(size);
    const float scaled = corners ? (place + 1) / 2 * (extent - 1) : ((place + 1) * extent - 1) / 2;
    double x = scaled > -kFar ? std::min(scaled, kFar) : -kFar;
    if (mode != kCubic) x = Fold(x);
    const double first =
        mode == kNearest ? std::nearbyint(x) : std::floor(x) - (mode == kCubic ? 1 : 0);
    Shares spread;
    for (int tap = 0; tap < (mode == kNearest ? 1 : mode == kLinear ? 2 : 4); ++tap) {
      const double distance = first + tap - x;
      const double weight = mode == kNearest  ? 1
                            : mode == kLinear ? 1 - std::abs(distance)
                                              : Cubic(distance);
      const auto pixel = static_cast<int64_t>(mode == kCubic ? Fold(first + tap) : first + tap);
      if (pixel < 0 || pixel >= size) continue;
      for (const Share& share : shares) {
        spread.push_back({share.offset * size + pixel, share.weight * static_cast<float>(weight)});
      }
    }
    return spread;
  }

  Mode mode;
  Padding padding;
  bool corners;
  int64_t size = 0;
};

absl::StatusOr<Kernel> PrepareGridSample(PrepareContext& node) {
  const auto& [dtype, image, layout] = node.input(0);
  if (dtype != DType::kFloat32) return UnsupportedType(dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  const Shape& grid = node.input(1).shape;
  const int axes = image.rank() - 2;
  if (axes < 1 || grid.rank() != image.rank() || grid[0] != image[0] || grid.back() != axes) {
    return Invalid("the grid ", grid, " does not fit the image ", image);
  }
  if (axes > 3) return Unsupported("more than three spatial axes are not supported");
  // The names before opset 20 come second.
  ALIQUOT_ASSIGN_OR_RETURN(
      const int mode,
      Choice<int>(node, "mode", {"linear", "nearest", "cubic", "bilinear", "nearest", "bicubic"}));
  ALIQUOT_ASSIGN_OR_RETURN(
      const auto padding,
      Choice<GridAxis::Padding>(node, "padding_mode", {"zeros", "border", "reflection"}));
  const GridAxis form = {static_cast<GridAxis::Mode>(mode % 3), padding,
                         node.attribute<int64_t>("align_corners") != 0};
  Shape shape = {image[0], image[1]};
  shape.insert(shape.end(), grid.begin() + 1, grid.end() - 1);
  node.SetOutput(0, dtype, shape);
  const int64_t points = grid.elements(1, axes + 1);
  const int64_t pixels = image.elements(2, axes + 2);
  if (pixels == 0 && points > 0) return Invalid("the image ", image, " is empty");
  return Kernel([=, dims = image](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
    const int64_t channels = dims[1];
    ParallelFor(dims[0] * points, 4 * channels, [&](int64_t begin, int64_t end) {
      for (int64_t point = begin; point < end; ++point) {
        Shares shares = {{0, 1}};
        for (int axis = 0; axis < axes; ++axis) {
          GridAxis along = form;
          along.size = dims[2 + axis];
          shares =
              along.Spread(shares, context.input(1).data<float>()[(point + 1) * axes - 1 - axis]);
        }
        const float* x = context.input(0).data<float>() + point / points * channels * pixels;
        float* y = output->data<float>() + point / points * channels * points + point % points;
        for (int64_t channel = 0; channel < channels; ++channel, x += pixels) {
          float sum = 0;
          for (const Share& share : shares) sum += x[share.offset] * share.weight;
          y[channel * points] = sum;
        }
      }
    });
    return absl::OkStatus();
  });
}

// The bins of one region along one axis, each of which has `samples` samples.
struct RegionAxis {
  // The two pixels around a sample, with no weight if it lies outside the image.
  std::array<Share, 2> Around(int64_t bin, int64_t sample) const {
    const float x = start + (static_cast<float>(bin) +
                             (static_cast<float>(sample) + 0.5f) / static_cast<float>(samples)) *
                                bin_size;
    if (!(x >= -1 && x <= static_cast<float>(size))) return {};
    const float inside = std::clamp(x, 0.0f, static_cast<float>(size - 1));
    const int64_t low = std::min(static_cast<int64_t>(inside), size - 1);
    const float past = inside - static_cast<float>(low);
    return {{{low, 1 - past}, {std::min(low + 1, size - 1), past}}};
  }

  float start = 0;
  float bin_size = 0;
  int64_t samples = 0;
  int64_t size = 0;
};

struct RoiAlignKernel {
  static constexpr int64_t kMaxSamples = 4096;

  absl::Status operator()(KernelContext& context) const {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
    const Shape& image = context.input(0).shape();
    for (const int64_t index : context.input(2).values<int64_t>()) {
      if (index < 0 || index >= image[0])
        return Invalid("there is no image ", index, " in ", image);
    }
    const int64_t area = bins[0] * bins[1];
    const int64_t pixels = image[2] * image[3];
    ParallelFor(output->shape()[0], 16 * image[1] * area, [&](int64_t begin, int64_t end) {
      std::vector<Share> shares;
      for (int64_t region = begin; region < end; ++region) {
        const float* box = context.input(1).data<float>() + 4 * region;
        const RegionAxis rows = Divide(box[1], box[3], bins[0], image[2]);
        const RegionAxis columns = Divide(box[0], box[2], bins[1], image[3]);
        const float* x = context.input(0).data<float>() +
                         context.input(2).data<int64_t>()[region] * image[1] * pixels;
        float* y = output->data<float>() + region * image[1] * area;
        for (int64_t bin = 0; bin < area; ++bin) {
          shares.clear();
          for (int64_t sample = 0; sample < rows.samples * columns.samples; ++sample) {
            for (const Share row : rows.Around(bin / bins[1], sample / columns.samples)) {
              for (const Share column : columns.Around(bin % bins[1], sample % columns.samples)) {
                shares.push_back(
                    {row.offset * image[3] + column.offset, row.weight * column.weight});
              }
            }
          }
          for (int64_t c = 0; c < image[1]; ++c) y[c * area + bin] = Pool(x + c * pixels, shares);
        }
      }
    });
    return absl::OkStatus();
  }

  RegionAxis Divide(float from, float to, int64_t count, int64_t size) const {
    const float start = from * scale - (half_pixel ? 0.5f : 0);
    const float extent = to * scale - (half_pixel ? 0.5f : 0) - start;
    const float bin_size =
        (half_pixel ? extent : std::max(extent, 1.0f)) / static_cast<float>(count);
    const float fitting = bin_size > 0 ? std::ceil(std::min<float>(bin_size, kMaxSamples)) : 0;
    return {start, bin_size, ratio > 0 ? ratio : static_cast<int64_t>(fitting), size};
  }

  // The largest is that of the weighted pixels, as in ONNX's reference.
  float Pool(const float* plane, const std::vector<Share>& shares) const {
    if (shares.empty()) return 0;
    float result = largest ? plane[shares[0].offset] * shares[0].weight : 0;
    for (const Share& share : shares) {
      const float term = plane[share.offset] * share.weight;
      result = largest ? std::max(result, term) : result + term;
    }
    return largest ? result : 4 * result / static_cast<float>(shares.size());
  }

  std::array<int64_t, 2> bins;
  int64_t ratio;
  float scale;
  bool half_pixel, largest;
};

absl::StatusOr<Kernel> PrepareRoiAlign(PrepareContext& node) {
  const auto& [dtype, image, layout] = node.input(0);
  if (dtype != DType::kFloat32) return UnsupportedType(dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, 1, 2));
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kInt64, 2));
  const int64_t regions = node.input(2).shape.elements();
  if (image.rank() != 4 || image[2] * image[3] == 0 || node.input(1).shape != Shape{regions, 4}) {
    return Invalid("the boxes ", node.input(1).shape, " do not fit ", regions, " regions of ",
                   image);
  }
  RoiAlignKernel kernel = {
      {node.attribute<int64_t>("output_height"), node.attribute<int64_t>("output_width")},
      node.attribute<int64_t>("sampling_ratio"),
      node.attribute<float>("spatial_scale")};
  if (kernel.ratio > RoiAlignKernel::kMaxSamples) {
    return Invalid("'sampling_ratio' is past the limit of ", RoiAlignKernel::kMaxSamples);
  }
  ALIQUOT_ASSIGN_OR_RETURN(kernel.largest, Choice<bool>(node, "mode", {"avg", "max"}));
  ALIQUOT_ASSIGN_OR_RETURN(kernel.half_pixel, Choice<bool>(node, "coordinate_transformation_mode",
                                                           {"output_half_pixel", "half_pixel"}));
  node.SetOutput(0, dtype, {regions, image[1], kernel.bins[0], kernel.bins[1]});
  return Kernel(kernel);
}

}  // namespace

void RegisterSampling() {
  RegisterOp({.name = "GridSample",
              .inputs = {2},
              .attributes = {{"align_corners", 0}, {"mode", "linear"}, {"padding_mode", "zeros"}},
              .prepare = PrepareGridSample,
              .cut = [](CutContext& at) {
                return at.axis == 0 && at.CutInput(0, 0) && at.CutInput(1, 0);
              }});
  RegisterOp({.name = "RoiAlign",
              .inputs = {3},
              .attributes = {{"coordinate_transformation_mode", "half_pixel"},
                             {"mode", "avg"},
                             {"output_height", 1},
                             {"output_width", 1},
                             {"sampling_ratio", 0},
                             {"spatial_scale", 1.0f}},
              .prepare = PrepareRoiAlign,
              .cut = [](CutContext& at) {
                return at.axis == 0 && at.CutInput(1, 0) && at.CutInput(2, 0);
              }});
}

}  // namespace aliquot::ops
