// Resize. Axes that keep their size are moved as one run, so a blocked image needs no special case.
#include <algorithm>
#include <cmath>

#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"
#include "ops/tensor/arguments.h"
#include "ops/tensor/chunks.h"
#include "ops/tensor/remap.h"

namespace aliquot::ops {
namespace {

enum class ResizeMode : uint8_t { kNearest, kLinear, kCubic };
enum class Policy : uint8_t { kStretch, kNotLarger, kNotSmaller };
// The last is what opset 10 and Upsample do.
enum class Rounding : uint8_t { kHalfDown, kHalfUp, kFloor, kCeil, kCeilIfShrinking };
enum class Transform : uint8_t {
  kHalfPixel,
  kHalfPixelSymmetric,
  kPytorchHalfPixel,
  kTfHalfPixel,
  kAlignCorners,
  kAsymmetric,
  kCrop,
};

// The work for an element is the product of the axes' filter widths.
constexpr int kMaxInterpolatedAxes = 5;
// A wider filter is summed apart, since so many small terms would drift in the output.
constexpr size_t kMostTapsInPlace = 128;

// How one axis is resized.
struct Axis {
  int axis = 0;
  Transform transform = Transform::kHalfPixel;
  int64_t from = 0;
  int64_t to = 0;
  double exact_to = 0;  // Before it is rounded.
  double crop_begin = 0;
  double crop_end = 1;

  double scale() const { return exact_to / from; }
  bool IsOutside(double at) const {
    return transform == Transform::kCrop && !(at >= 0 && at <= from - 1);
  }
  bool Stays() const {
    return exact_to == from && crop_begin == 0 && crop_end == 1 &&
           (transform != Transform::kTfHalfPixel || from == 1);
  }

  // Where an index of the output lies in the input.
  double Source(int64_t index) const {
    const double centre = (index + 0.5) * from / exact_to;
    const double last = from - 1;
    switch (transform) {
      case Transform::kHalfPixel:
        return centre - 0.5;
      case Transform::kHalfPixelSymmetric:
        return last / 2 + (index - (to - 1) / 2.0) * from / exact_to;
      case Transform::kPytorchHalfPixel:
        return to > 1 ? centre - 0.5 : 0;
      case Transform::kTfHalfPixel:
        return centre;
      case Transform::kAlignCorners:
        return to > 1 ? index * last / (to - 1) : 0;
      case Transform::kAsymmetric:
        return static_cast<double>(index) * from / exact_to;
      case Transform::kCrop:
        break;
    }
    const double span = (crop_end - crop_begin) * last;
    return crop_begin * last + (to > 1 ? index * span / (to - 1) : span / 2);
  }
};

bool IsGiven(const PrepareContext& node, int input) {
  return node.has_input(input) && node.input(input).shape.elements() > 0;
}

absl::StatusOr<std::vector<double>> RequireReals(PrepareContext& node, int input, size_t count,
                                                 const char* name) {
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor* tensor, node.RequireValue(input));
  std::vector<double> reals(tensor->values<float>().begin(), tensor->values<float>().end());
  reals.insert(reals.end(), tensor->values<double>().begin(), tensor->values<double>().end());
  if (reals.size() == count) return reals;
  return Invalid(name, " must be ", count, " floats, not ", node.input(input));
}

absl::Status ApplyScales(PrepareContext& node, std::vector<Axis>& axes) {
  ALIQUOT_ASSIGN_OR_RETURN(const auto scales, RequireReals(node, 2, axes.size(), "scales"));
  for (size_t i = 0; i < axes.size(); ++i) {
    Axis& axis = axes[i];
    axis.exact_to = scales[i] * axis.from;
    if (!(scales[i] > 0)) return Invalid("the scale ", scales[i], " is not positive");
    if (!(axis.exact_to <= kMaxTensorBytes)) {
      return Invalid("the scale ", scales[i], " overflows the size of a tensor");
    }
    // A scale is a float32, and 0.7 of 10 elements has to be 7.
    const bool whole = axis.exact_to == std::floor(axis.exact_to);
    axis.to = static_cast<int64_t>(whole ? axis.exact_to : static_cast<float>(axis.exact_to));
  }
  return absl::OkStatus();
}

absl::Status ApplySizes(PrepareContext& node, std::vector<Axis>& axes) {
  ALIQUOT_ASSIGN_OR_RETURN(
      const Policy policy,
      Choice<Policy>(node, "keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"}));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints sizes, RequireInts(node, 3));
  if (sizes.size() != axes.size()) {
    return Invalid("it has ", sizes.size(), " sizes for ", axes.size(), " axes");
  }
  std::vector<double> scales;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (sizes[i] < 0 || (axes[i].from == 0 && sizes[i] > 0)) {
      return Invalid("an axis of ", axes[i].from, " cannot be resized to ", sizes[i]);
    }
    axes[i].exact_to = sizes[i];
    scales.push_back(axes[i].from > 0 ? axes[i].scale() : 1);
  }
  const auto [least, most] = std::ranges::minmax(scales);
  for (Axis& axis : axes) {
    if (policy != Policy::kStretch) {
      axis.exact_to = axis.from * (policy == Policy::kNotLarger ? least : most);
    }
    if (axis.exact_to > kMaxTensorBytes) {
      return Invalid("the size ", axis.exact_to, " overflows the size of a tensor");
    }
    axis.to = std::llround(axis.exact_to);
  }
  return absl::OkStatus();
}

// The axes that change, in order.
absl::StatusOr<std::vector<Axis>> ReadAxes(PrepareContext& node) {
  const Shape& shape = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(
      const Transform transform,
      Choice<Transform>(
          node, "coordinate_transformation_mode",
          {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn",
           "align_corners", "asymmetric", "tf_crop_and_resize"}));
  ALIQUOT_ASSIGN_OR_RETURN(Ints named, NormalizeAxes(node.attribute<Ints>("axes"), shape.rank()));
  if (named.empty()) named = AllAxes(shape.rank());
  std::vector<Axis> axes;
  for (const int64_t axis : named) axes.push_back({static_cast<int>(axis), transform, shape[axis]});

  if (IsGiven(node, 2) == IsGiven(node, 3)) return Invalid("it needs either scales or sizes");
  ALIQUOT_RETURN_IF_ERROR(IsGiven(node, 2) ? ApplyScales(node, axes) : ApplySizes(node, axes));
  if (transform == Transform::kCrop) {
    ALIQUOT_ASSIGN_OR_RETURN(const auto roi, RequireReals(node, 1, 2 * axes.size(), "roi"));
    for (size_t i = 0; i < axes.size(); ++i) {
      axes[i].crop_begin = roi[i];
      axes[i].crop_end = roi[axes.size() + i];
    }
  }
  std::erase_if(axes, std::mem_fn(&Axis::Stays));
  std::ranges::sort(axes, {}, &Axis::axis);
  return axes;
}

int64_t Nearest(const Axis& axis, Rounding rounding, int64_t index) {
  double at = axis.Source(index);
  if (axis.IsOutside(at)) return kOutside;
  // With a float32 scale such as 1/3, a position that is meant to be whole is so only as a float32.
  if (axis.exact_to != axis.to && at < (1 << 20)) at = static_cast<float>(at);
  if (rounding == Rounding::kCeilIfShrinking) {
    rounding = axis.scale() < 1 ? Rounding::kCeil : Rounding::kFloor;
  }
  const double rounded = rounding == Rounding::kHalfDown ? std::ceil(at - 0.5)
                         : rounding == Rounding::kHalfUp ? std::floor(at + 0.5)
                         : rounding == Rounding::kFloor  ? std::floor(at)
                                                         : std::ceil(at);
  return std::clamp<int64_t>(static_cast<int64_t>(rounded), 0, axis.from - 1);
}

// The weight of an element as a function of its distance.
struct Filter {
  bool cubic = false;
  double cubic_a = 0;
  bool antialias = false;
  bool exclude_outside = false;
  int64_t positions = 0;  // If not 0, a position is rounded to one of so many between two elements.

  double Stretch(const Axis& axis) const {
    return antialias && axis.to > 0 ? std::max(1 / axis.scale(), 1.0) : 1;
  }
  int64_t Width(const Axis& axis) const {
    return 2 * static_cast<int64_t>(std::ceil((cubic ? 2 : 1) * Stretch(axis)));
  }
  double Weight(double d) const {
    if (!cubic) return std::max(1 - d, 0.0);
    if (d <= 1) return ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1;
    return d < 2 ? cubic_a * (((d - 5) * d + 8) * d - 4) : 0;
  }
};

// Each row of the output (the last resized axis and all that follow) is a weighted sum of resized
// rows of the input.
template <typename T>
class Interpolation {
 public:
  struct Tap {
    int64_t index;  // kOutside in the first tap of an element that is extrapolated.
    T weight;
  };

  Interpolation(const std::vector<Axis>& axes, const Filter& filter, T outside, const Tensor& in,
                Tensor& out, std::span<std::byte> scratch)
      : last_(axes.back().axis),
        inner_(in.shape().elements(last_ + 1, in.shape().rank())),
        outside_(outside),
        in_(in),
        out_(out),
        tables_(last_ + 1) {
    auto* taps = reinterpret_cast<Tap*>(scratch.data());
    for (const Axis& axis : axes) {
      const int64_t width = filter.Width(axis);
      tables_[axis.axis] = {taps, width};
      for (int64_t i = 0; i < axis.to; ++i, taps += width) {
        SetTaps(axis, filter, axis.Source(i), {taps, static_cast<size_t>(width)});
      }
    }
  }

  int64_t rows() const { return out_.shape().elements(0, last_); }
  int64_t row_size() const { return out_.shape()[last_] * inner_; }

  void WriteRows(int64_t begin, int64_t end) const {
    Shape at(last_);
    for (int64_t row = begin; row < end; ++row) {
      bool outside = false;
      for (int64_t axis = last_ - 1, rest = row; axis >= 0; rest /= out_.shape()[axis--]) {
        at[axis] = rest % out_.shape()[axis];
        outside |= tables_[axis].width > 0 && tables_[axis][at[axis]][0].index == kOutside;
      }
      T* out = out_.data<T>() + row * row_size();
      std::fill_n(out, row_size(), outside ? outside_ : T{0});
      if (!outside) AddRows(at, 0, 0, 1, out);
    }
  }

 private:
  struct Table {
    const Tap* taps = nullptr;
    int64_t width = 0;  // 0 for an axis that stays.
    std::span<const Tap> operator[](int64_t index) const {
      return {taps + index * width, static_cast<size_t>(width)};
    }
  };

  static void SetTaps(const Axis& axis, const Filter& filter, double at, std::span<Tap> taps) {
    if (axis.IsOutside(at)) {
      taps[0].index = kOutside;
      return;
    }
    if (filter.positions > 0) at = std::nearbyint(at * filter.positions) / filter.positions;
    int64_t index = static_cast<int64_t>(std::floor(at)) + 1 - std::ssize(taps) / 2;
    double total = 0;
    for (Tap& tap : taps) {
      tap.index = std::clamp<int64_t>(index, 0, axis.from - 1);
      const bool excluded = filter.exclude_outside && tap.index != index;
      tap.weight = excluded ? 0 : filter.Weight(std::abs(index - at) / filter.Stretch(axis));
      total += tap.weight;
      ++index;
    }
    for (Tap& tap : taps) tap.weight /= total;
  }

  // Adds every input row that the output row `at` draws on, given its indices before `axis`.
  void AddRows(const Shape& at, int axis, int64_t row, T weight, T* out) const {
    row *= in_.shape()[axis];
    if (axis == last_) return AddRow(in_.data<T>() + row * inner_, weight, out);
    if (tables_[axis].width == 0) return AddRows(at, axis + 1, row + at[axis], weight, out);
    for (const Tap& tap : tables_[axis][at[axis]]) {
      if (tap.weight != 0) AddRows(at, axis + 1, row + tap.index, weight * tap.weight, out);
    }
  }

  void AddRow(const T* in, T weight, T* out) const {
    const Table table = tables_[last_];
    const int64_t inner = inner_;
    for (int64_t i = 0, size = out_.shape()[last_]; i < size; ++i, out += inner) {
      const std::span<const Tap> taps = table[i];
      if (taps[0].index == kOutside) {
        std::fill_n(out, inner, outside_);
        continue;
      }
      if (taps.size() > kMostTapsInPlace) {
        for (int64_t j = 0; j < inner; ++j) {
          double sum = 0;
          for (const Tap& tap : taps) sum += tap.weight * in[tap.index * inner + j];
          out[j] += weight * sum;
        }
        continue;
      }
      for (size_t t = 0; t < taps.size(); t += 2) {
        const T* left = in + taps[t].index * inner;
        const T* right = in + taps[t + 1].index * inner;
        const T a = weight * taps[t].weight;
        const T b = weight * taps[t + 1].weight;
        if (inner == 1) {
          *out += a * *left + b * *right;
          continue;
        }
#pragma omp simd
        for (int64_t j = 0; j < inner; ++j) out[j] += a * left[j] + b * right[j];
      }
    }
  }

  const int last_;
  const int64_t inner_;
  const T outside_;
  const Tensor& in_;
  Tensor& out_;
  absl::InlinedVector<Table, 6> tables_;
};

template <typename T>
absl::StatusOr<Kernel> PrepareInterpolation(PrepareContext& node, const std::vector<Axis>& axes,
                                            const Filter& filter) {
  if (axes.size() > kMaxInterpolatedAxes) {
    return Unsupported("it interpolates along more than ", kMaxInterpolatedAxes, " axes");
  }
  Shape shape = node.input(0).shape;
  size_t taps = 0;
  for (const Axis& axis : axes) {
    shape[axis.axis] = axis.to;
    taps += axis.to * filter.Width(axis);
  }
  node.SetOutput(0, DTypeOf<T>(), std::move(shape));
  node.SetScratchBytes(taps * sizeof(typename Interpolation<T>::Tap));
  const T outside = node.attribute<float>("extrapolation_value");
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const Interpolation<T> job(axes, filter, outside, context.input(0), *y, context.scratch());
    ParallelFor(job.rows(), job.row_size(),
                [&](int64_t begin, int64_t end) { job.WriteRows(begin, end); });
    return absl::OkStatus();
  });
}

absl::StatusOr<Kernel> PrepareNearest(PrepareContext& node, const std::vector<Axis>& axes) {
  ALIQUOT_ASSIGN_OR_RETURN(const Rounding rounding,
                           Choice<Rounding>(node, "nearest_mode",
                                            {"round_prefer_floor", "round_prefer_ceil", "floor",
                                             "ceil", "ceil_if_shrinking"}));
  std::vector<AxisMap> maps;
  maps.reserve(axes.size());
  for (const Axis& axis : axes) {
    maps.push_back({axis.axis, axis.to, [=](int64_t i) { return Nearest(axis, rounding, i); }});
  }
  const DType dtype = node.input(0).dtype;
  const float outside = node.attribute<float>("extrapolation_value");
  ALIQUOT_ASSIGN_OR_RETURN(Tensor fill, Tensor::Allocate(dtype, {}));
  std::fill_n(fill.raw(), fill.bytes(), std::byte{0});
  std::ranges::fill(fill.values<float>(), outside);
  std::ranges::fill(fill.values<double>(), outside);
  if (outside != 0 && dtype != DType::kFloat32 && dtype != DType::kFloat64) {
    return Unsupported("an extrapolation_value is not supported for ", dtype);
  }
  return PrepareRemap(node, std::move(maps), std::move(fill));
}

absl::StatusOr<Kernel> PrepareResize(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const ResizeMode mode,
                           Choice<ResizeMode>(node, "mode", {"nearest", "linear", "cubic"}));
  const Filter filter = {mode == ResizeMode::kCubic, node.attribute<float>("cubic_coeff_a"),
                         node.attribute<int64_t>("antialias") != 0,
                         node.attribute<int64_t>("exclude_outside") != 0,
                         node.attribute<int64_t>("_positions")};
  if (mode == ResizeMode::kNearest && filter.antialias) {
    return Invalid("antialias needs the mode linear or cubic");
  }
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<Axis> axes, ReadAxes(node));
  if (mode == ResizeMode::kNearest || axes.empty()) return PrepareNearest(node, axes);
  return Dispatch(Reals(), node.input(0).dtype,
                  [&]<typename T>(T) { return PrepareInterpolation<T>(node, axes, filter); });
}

// Enlarging by a whole factor treats all rows alike, but for those near an edge.
bool BandResize(BandContext& at) {
  const Attributes& attributes = at.node.attributes;
  const auto& transform = attributes.Get<std::string>("coordinate_transformation_mode");
  const Ints named = *NormalizeAxes(attributes.Get<Ints>("axes"), at.output().rank());
  const size_t place = named.empty()
                           ? BandContext::kRowAxis
                           : std::ranges::find(named, BandContext::kRowAxis) - named.begin();
  if (!named.empty() && place == named.size()) return BandOfFirstInput(at);
  if (transform == "align_corners" || transform == "tf_crop_and_resize" ||
      attributes.Get<std::string>("keep_aspect_ratio_policy") != "stretch" || !BandUpsampled(at)) {
    return false;
  }
  at.before = at.after = at.factor * (attributes.Get<std::string>("mode") == "cubic" ? 2 : 1);
  if (at.has_input(2) && at.input(2).elements() > 0) {
    const std::span<const float> scales =
        at.graph.values[at.node.inputs[2]].constant.values<float>();
    return place < scales.size() && scales[place] == static_cast<float>(at.factor);
  }
  at.fit = [sizes = *ConstantInts(at.graph, at.node.inputs[3]), place, factor = at.factor](
               Graph& graph, Node& node, RowRange, RowRange given) {
    Ints own = sizes;
    own[place] = given.size() * factor;
    node.inputs[3] = graph.AddConstant(IntsTensor(own));
  };
  return true;
}

}  // namespace

void RegisterResize() {
  RegisterOp(
      {.name = "Resize",
       .inputs = {1, 4},
       .attributes = {{"_positions", 0},
                      {"antialias", 0},
                      {"axes", Ints()},
                      {"coordinate_transformation_mode", "half_pixel"},
                      {"cubic_coeff_a", -0.75F},
                      {"exclude_outside", 0},
                      {"extrapolation_value", 0.0F},
                      {"keep_aspect_ratio_policy", "stretch"},
                      {"mode", "nearest"},
                      {"nearest_mode", "round_prefer_floor"}},
       .views = Views::kRelabels,
       .prepare = PrepareResize,
       .cut =
           [](CutContext& at) { return CutBeforeAxes(at, at.node.attributes.Get<Ints>("axes")); },
       .band = BandResize});
}

}  // namespace aliquot::ops
