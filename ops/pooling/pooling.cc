// Max and average pooling, on plain tensors of any rank and on blocked images.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/simd.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/support.h"
#include "ops/prepare/window.h"

namespace aliquot::ops {
namespace {

using simd::Taps;

// Planes with up to three spatial axes; the missing ones come first, and have size 1.
struct Geometry {
  static constexpr int kRank = 3;
  int64_t planes = 0;
  std::array<int64_t, kRank> input = {1, 1, 1}, output = {1, 1, 1}, kernel = {1, 1, 1};
  std::array<int64_t, kRank> strides = {1, 1, 1}, dilations = {1, 1, 1}, before = {}, after = {};
  bool counts_padding = false;

  int64_t input_size() const { return input[0] * input[1] * input[2]; }
  int64_t output_size() const { return output[0] * output[1] * output[2]; }

  Taps TapsAt(int axis, int64_t at) const {
    const int64_t start = at * strides[axis] - before[axis];
    const auto taps_below = [&](int64_t limit) {
      return std::min(CeilDiv(std::max<int64_t>(limit - start, 0), dilations[axis]), kernel[axis]);
    };
    const int64_t count = taps_below(input[axis]) - taps_below(0);
    // The mean of a window that lies wholly in the padding is 0.
    return {start + taps_below(0) * dilations[axis], count,
            std::max<int64_t>(counts_padding ? taps_below(input[axis] + after[axis]) : count, 1)};
  }

  // Made in each step, since a table as long as the output must not be made at load.
  std::array<std::vector<Taps>, kRank> AllTaps() const {
    std::array<std::vector<Taps>, kRank> taps;
    for (int axis = 0; axis < kRank; ++axis) {
      taps[axis].reserve(output[axis]);
      for (int64_t at = 0; at < output[axis]; ++at) taps[axis].push_back(TapsAt(axis, at));
    }
    return taps;
  }
};

enum class Indices : uint8_t { kNone, kRowMajor, kColumnMajor };

// Calls `visit(offset)` for each input element under a window.
template <typename Visit>
void ForEachTap(const Geometry& geometry, const Taps& a, const Taps& b, const Taps& c,
                const Visit& visit) {
  for (int64_t i = 0; i < a.count; ++i) {
    for (int64_t j = 0; j < b.count; ++j) {
      const int64_t row = (a.first + i * geometry.dilations[0]) * geometry.input[1] + b.first +
                          j * geometry.dilations[1];
      for (int64_t k = 0; k < c.count; ++k) {
        visit(row * geometry.input[2] + c.first + k * geometry.dilations[2]);
      }
    }
  }
}

int64_t ColumnMajor(const Geometry& geometry, int64_t offset) {
  const auto [depth, height, width] = geometry.input;
  return (offset % width * height + offset / width % height) * depth + offset / width / height;
}

template <typename T, bool kAverage>
absl::Status PoolPlain(KernelContext& context, const Geometry& geometry, Indices order) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
  if (order != Indices::kNone) ALIQUOT_RETURN_IF_ERROR(context.AllocateOutput(1).status());
  int64_t* indices = order != Indices::kNone ? context.output(1).data<int64_t>() : nullptr;
  const T* input = context.input(0).data<T>();
  T* y = output->data<T>();
  const auto taps = geometry.AllTaps();
  const auto pool = [&](int64_t plane, int64_t at, const Taps& a, const Taps& b, const Taps& c) {
    const T* x = input + plane * geometry.input_size();
    if constexpr (kAverage) {
      double sum = 0;
      ForEachTap(geometry, a, b, c, [&](int64_t offset) { sum += x[offset]; });
      y[at] = static_cast<T>(sum / static_cast<double>(a.divisor) /
                             static_cast<double>(b.divisor * c.divisor));
    } else {
      T top = std::numeric_limits<T>::lowest();
      int64_t best = -1;
      ForEachTap(geometry, a, b, c, [&](int64_t offset) {
        const bool is_first_nan = std::isnan(x[offset]) && !std::isnan(top);
        if (best < 0 || x[offset] > top || is_first_nan) top = x[best = offset];
      });
      y[at] = top;
      if (indices == nullptr) return;
      if (order == Indices::kColumnMajor && best >= 0) best = ColumnMajor(geometry, best);
      indices[at] = plane * geometry.input_size() + best;
    }
  };
  ParallelFor(geometry.planes, geometry.input_size(), [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin, at = begin * geometry.output_size(); plane < end; ++plane) {
      for (const Taps& a : taps[0]) {
        for (const Taps& b : taps[1]) {
          for (const Taps& c : taps[2]) pool(plane, at++, a, b, c);
        }
      }
    }
  });
  return absl::OkStatus();
}

absl::Status PoolBlocked(KernelContext& context, const Geometry& geometry, bool average) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
  const auto lanes = static_cast<int>(output->shape().back());
  const float* x = context.input(0).data<float>();
  float* y = output->data<float>();
  const auto taps = geometry.AllTaps();
  const int64_t rows = geometry.output[1];
  const int64_t row_cost = geometry.input_size() * lanes / rows;
  ParallelFor(geometry.planes * rows, row_cost, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t count = std::min(rows - begin % rows, end - begin);
      simd::Pool({average, lanes, geometry.input[2], geometry.dilations[1], geometry.dilations[2],
                  std::span(taps[1]).subspan(begin % rows, count), taps[2]},
                 x + begin / rows * geometry.input_size() * lanes,
                 y + begin * geometry.output[2] * lanes);
      begin += count;
    }
  });
  return absl::OkStatus();
}

absl::StatusOr<Kernel> PreparePool(PrepareContext& node, bool average, bool global) {
  const TensorType& x = node.input(0);
  const bool blocked = x.layout == Layout::kBlocked;
  if (x.shape.rank() < 3) return Invalid("the input is ", x, ", which has no spatial axis");
  const Ints spatial(x.shape.begin() + 2, x.shape.end() - (blocked ? 1 : 0));
  const int missing = Geometry::kRank - static_cast<int>(spatial.size());
  if (missing < 0) return Unsupported("more than three spatial axes are not supported");
  if (!global && node.attribute<Ints>("kernel_shape").empty()) {
    return Invalid("it needs the attribute 'kernel_shape'");
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Window window,
                           SlidingWindow(node.attributes(), spatial, global ? spatial : Ints()));
  Geometry geometry{.planes = x.shape.elements(0, 2),
                    .counts_padding = node.attribute<int64_t>("count_include_pad") != 0};
  std::ranges::copy(spatial, geometry.input.begin() + missing);
  std::ranges::copy(window.output, geometry.output.begin() + missing);
  std::ranges::copy(window.kernel, geometry.kernel.begin() + missing);
  std::ranges::copy(window.strides, geometry.strides.begin() + missing);
  std::ranges::copy(window.dilations, geometry.dilations.begin() + missing);
  std::ranges::copy(window.pads_before, geometry.before.begin() + missing);
  std::ranges::copy(window.pads_after, geometry.after.begin() + missing);

  Shape shape = x.shape;
  std::ranges::copy(window.output, shape.begin() + 2);
  node.SetOutput(0, x.dtype, shape);
  if (blocked)
    return [=](KernelContext& context) { return PoolBlocked(context, geometry, average); };
  Indices order = Indices::kNone;
  if (node.has_output(1)) {
    node.SetOutput(1, DType::kInt64, shape);
    order =
        node.attribute<int64_t>("storage_order") == 0 ? Indices::kRowMajor : Indices::kColumnMajor;
  }
  const auto bind = [&](auto pool) {
    return Kernel([=](KernelContext& context) { return pool(context, geometry, order); });
  };
  if (average) {
    return Dispatch(Reals(), x.dtype, [&]<typename T>(T) { return bind(PoolPlain<T, true>); });
  }
  return Dispatch(Types<float, double, int8_t, uint8_t>(), x.dtype,
                  [&]<typename T>(T) { return bind(PoolPlain<T, false>); });
}

}  // namespace

void RegisterPooling() {
  const auto add = [](OpDef op, bool average, bool global) {
    op.prepare = [=](PrepareContext& node) { return PreparePool(node, average, global); };
    op.takes_blocked = true;
    op.cut = CutByPlanes;
    if (!global) op.band = [](BandContext& at) { return BandSlidingWindow(at, {}); };
    RegisterOp(std::move(op));
  };
  add({.name = "MaxPool",
       .outputs = {1, 2},
       .attributes = WithWindowAttributes({{"ceil_mode", 0}, {"storage_order", 0}})},
      false, false);
  add({.name = "AveragePool",
       .attributes = WithWindowAttributes({{"ceil_mode", 0}, {"count_include_pad", 0}})},
      true, false);
  add({.name = "GlobalMaxPool"}, false, true);
  add({.name = "GlobalAveragePool"}, true, true);
}

}  // namespace aliquot::ops
