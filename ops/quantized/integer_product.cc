// _IntegerProduct: rows or windows of 8-bit codes by 8-bit weights, with what follows from their
// zero points and scales.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/product/integer.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/support.h"
#include "ops/prepare/window.h"
#include "ops/quantized/codes.h"
#include "ops/quantized/integer_gemm.h"
#include "ops/quantized/products.h"

namespace aliquot::ops {
namespace {

// The windows of a channels-last image, with three spatial axes.
struct Patches {
  // Writes the window of one output pixel, with `zero` for padding.
  void Copy(const uint8_t* image, int64_t pixel, uint8_t zero, uint8_t* row) const {
    int64_t start[3];
    for (int axis = 2; axis >= 0; --axis) {
      start[axis] = pixel % window.output[axis] * window.strides[axis] - window.pads_before[axis];
      pixel /= window.output[axis];
    }
    const auto inside = [&](int axis, int64_t at) { return at >= 0 && at < size[axis]; };
    const int64_t taps = window.kernel[2];
    const bool in_one_run =
        window.dilations[2] == 1 && inside(2, start[2]) && inside(2, start[2] + taps - 1);
    const int64_t run = in_one_run ? taps : 1;
    for (int64_t a = 0; a < window.kernel[0]; ++a) {
      for (int64_t b = 0; b < window.kernel[1]; ++b) {
        for (int64_t c = 0; c < taps; c += run, row += run * channels) {
          const int64_t d = start[0] + a * window.dilations[0];
          const int64_t h = start[1] + b * window.dilations[1];
          const int64_t w = start[2] + c * window.dilations[2];
          if (inside(0, d) && inside(1, h) && inside(2, w)) {
            std::memcpy(row,
                        image + (((pixel * size[0] + d) * size[1] + h) * size[2] + w) * channels,
                        run * channels);
          } else {
            std::memset(row, zero, run * channels);
          }
        }
      }
    }
  }

  Ints size;
  Window window;
  int64_t channels = 0;
};

// Works on bands of rows, each through scratch that stays in the cache.
struct IntegerKernel {
  absl::Status operator()(KernelContext& context) const {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const Tensor& x = context.input(kIntegerSource);
    const uint8_t flip = SignShift(x.dtype()) ^ 128;
    const int zero = static_cast<int>(ParameterAt(context.input(kIntegerSourceZero))) + flip;
    const auto* weights = context.input(kIntegerWeights).data<int8_t>();
    const Tensor& listed = context.input(kIntegerExcess);
    const std::span excess(reinterpret_cast<const Excess*>(listed.raw()), listed.elements() / 3);
    for (const Excess& each : excess) {
      if (each.column < 0 || each.column >= n || each.row < 0 || each.row >= k)
        return Invalid("the weights are not packed");
    }
    std::byte* scratch = context.scratch().data();
    const narrow::RowTerms terms = MakeTerms(context, zero);
    const bool has_zeros =
        !depthwise && std::any_of(terms.weight_zeros, terms.weight_zeros + n, std::identity());
    const float output_zero = ParameterAt(context.input(kIntegerOutputZero));

    for (int64_t first = 0; first < m; first += band) {
      const int64_t rows = std::min(band, m - first);
      const uint8_t* from = Stage(x, first, rows, zero, flip, scratch + staged_at);
      auto* sums = requantizes ? reinterpret_cast<int32_t*>(scratch + sums_at)
                               : reinterpret_cast<int32_t*>(y->raw()) + first * n;
      if (!depthwise) matrices.Multiply(from, weights, sums, rows, scratch + spare_at);
      ParallelFor(rows, n + width, [&](int64_t begin, int64_t end) {
        for (int64_t r = begin; r < end; ++r) {
          const uint8_t* codes = from + r * width;
          int32_t* row = sums + r * n;
          if (depthwise)
            narrow::SumTaps(codes, reinterpret_cast<int32_t*>(scratch + taps_at), k, row, n);
          for (const Excess& each : excess) row[each.column] += each.amount * codes[each.row];
          const int64_t row_sum = has_zeros ? narrow::SumBytes(codes, k) - k * zero : 0;
          narrow::FinishRow(terms, static_cast<int32_t>(row_sum), row, n);
          if (!requantizes) continue;
          narrow::Quantize(reinterpret_cast<float*>(row), 1, output_zero, rectify, y->dtype(),
                           y->raw() + (first + r) * n, n);
        }
      });
    }
    return absl::OkStatus();
  }

  // Fills the start of the scratch.
  narrow::RowTerms MakeTerms(KernelContext& context, int zero) const {
    const auto* sums = context.input(kIntegerColumns).data<int32_t>();
    const int32_t* zeros = sums + n;
    auto* offsets = reinterpret_cast<int32_t*>(context.scratch().data());
    for (int64_t i = 0; i < n; ++i) {
      offsets[i] = static_cast<int32_t>(depthwise ? -zero * (sums[i] - k * zeros[i])
                                                  : int64_t{narrow::kSourceBias - zero} * sums[i]);
    }
    if (depthwise) {
      const auto* weights = context.input(kIntegerWeights).data<int8_t>();
      auto* taps = reinterpret_cast<int32_t*>(context.scratch().data() + taps_at);
      for (int64_t i = 0; i < n * k; ++i) taps[i % k * n + i / k] = weights[i] - zeros[i / k];
    }
    const auto spread = [&](int input, int slot) -> const float* {
      const Tensor& given = context.input(input);
      if (given.elements() == n) return given.data<float>();
      auto* all = reinterpret_cast<float*>(offsets + slot * n);
      std::fill_n(all, n, ParameterAt(given));
      return all;
    };
    return {offsets, zeros, context.input(kIntegerScale) ? spread(kIntegerScale, 1) : nullptr,
            spread(kIntegerBias, 2)};
  }

  // The rows as unsigned codes, which are copied only if they are windows or signed.
  const uint8_t* Stage(const Tensor& x, int64_t first, int64_t rows, int zero, uint8_t flip,
                       std::byte* scratch) const {
    const auto* source = reinterpret_cast<const uint8_t*>(x.raw());
    if (!patches && flip == 0) return source + first * width;
    auto* staged = reinterpret_cast<uint8_t*>(scratch);
    ParallelFor(rows, width, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; patches && r < end; ++r) {
        patches->Copy(source, first + r, zero ^ flip, staged + r * width);
      }
      if (flip == 0) return;
      const uint8_t* from = patches ? staged : source + first * width;
      uint8_t* to = staged;
      const int64_t stop = end * width;
#pragma omp simd
      for (int64_t i = begin * width; i < stop; ++i) to[i] = from[i] ^ 128;
    });
    return staged;
  }

  int64_t m = 0, k = 0, n = 0;
  int64_t width = 0;  // Of a row of the source.
  int64_t band = 0;
  IntegerMatrices matrices;
  std::optional<Patches> patches;  // Absent where the source is the matrix.
  bool depthwise = false;
  bool requantizes = false;
  bool rectify = false;
  size_t taps_at = 0, sums_at = 0, spare_at = 0, staged_at = 0;  // In the scratch.
};

// Turns `shape` from that of the image into that of the output, but for its channels.
absl::Status SlideOver(const PrepareContext& node, Shape& shape, IntegerKernel& kernel) {
  const Ints& extent = node.attribute<Ints>("kernel_shape");
  if (extent.size() > 3 || shape.size() != extent.size() + 2) {
    return Invalid("the image ", shape, " does not fit a window of ", extent.size(), " axes");
  }
  Patches patches = {{shape.begin() + 1, shape.end() - 1}, {}, shape.back()};
  ALIQUOT_ASSIGN_OR_RETURN(patches.window, SlidingWindow(node.attributes(), patches.size));
  Window& window = patches.window;
  std::ranges::copy(window.output, shape.begin() + 1);
  Shape taps(extent.begin(), extent.end());
  taps.push_back(patches.channels);
  ALIQUOT_ASSIGN_OR_RETURN(kernel.width, ByteSize(DType::kUint8, taps));
  const auto all_are = [](const Ints& list, int64_t value) {
    return std::ranges::count(list, value) == std::ssize(list);
  };
  if (all_are(extent, 1) && window.output == patches.size && all_are(window.strides, 1)) {
    return absl::OkStatus();
  }
  for (Ints* list : {&patches.size, &window.kernel, &window.strides, &window.dilations,
                     &window.output, &window.pads_before}) {
    list->insert(list->begin(), 3 - list->size(), list == &window.pads_before ? 0 : 1);
  }
  kernel.patches = std::move(patches);
  return absl::OkStatus();
}

absl::Status CheckIntegerOperands(const PrepareContext& node) {
  const DType dtype = node.input(kIntegerSource).dtype;
  if (!IsByte(dtype)) return UnsupportedType(dtype);
  const TensorType& weights = node.input(kIntegerWeights);
  const TensorType& columns = node.input(kIntegerColumns);
  const int64_t n = columns.shape.elements() / 2;
  if (weights.dtype != DType::kInt8 || weights.shape.rank() != 2 || weights.bytes() == 0 ||
      columns != TensorType{DType::kInt32, {2, n}} ||
      node.input(kIntegerExcess).dtype != DType::kInt32 ||
      weights.shape[0] !=
          PackedIntegerRows(n, weights.shape[1], node.attribute<int64_t>("group") > 1)) {
    return Invalid("the weights are not packed");
  }
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, kIntegerSourceZero, kIntegerScale));
  ALIQUOT_RETURN_IF_ERROR(
      CheckInputTypes(node, DType::kFloat32, kIntegerScale, kIntegerOutputZero));
  for (int i = kIntegerSourceZero; i < kIntegerOperands; ++i) {
    const int64_t count = node.has_input(i) ? node.input(i).shape.elements() : 1;
    if (count != 1 && ((i != kIntegerScale && i != kIntegerBias) || count != n)) {
      return Unsupported("a scale, bias or zero point has the shape ", node.input(i).shape);
    }
  }
  if (node.has_input(kIntegerOutputZero) &&
      (!node.has_input(kIntegerScale) || !IsByte(node.input(kIntegerOutputZero).dtype))) {
    return UnsupportedType(node.input(kIntegerOutputZero).dtype);
  }
  return absl::OkStatus();
}

absl::StatusOr<Kernel> PrepareIntegerProduct(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckIntegerOperands(node));
  Shape shape = node.input(kIntegerSource).shape;
  const int64_t n = node.input(kIntegerColumns).shape[1];
  const int64_t k = node.input(kIntegerWeights).shape[1];
  IntegerKernel kernel = {.k = k,
                          .n = n,
                          .width = shape.empty() ? 0 : shape.back(),
                          .matrices = {k, n, node.input(kIntegerExcess).shape.rank() == 2},
                          .depthwise = node.attribute<int64_t>("group") > 1,
                          .requantizes = node.has_input(kIntegerOutputZero),
                          .rectify = node.attribute<int64_t>("rectify") != 0};
  if (!node.attribute<Ints>("kernel_shape").empty()) {
    ALIQUOT_RETURN_IF_ERROR(SlideOver(node, shape, kernel));
  }
  if (kernel.width != (kernel.depthwise ? k * n : k)) {
    return Invalid("the input ", node.input(kIntegerSource).shape, " does not fit the weights");
  }
  shape.back() = n;
  const DType dtype = kernel.requantizes              ? node.input(kIntegerOutputZero).dtype
                      : node.has_input(kIntegerScale) ? DType::kFloat32
                                                      : DType::kInt32;
  ALIQUOT_RETURN_IF_ERROR(ByteSize(dtype, shape).status());
  node.SetOutput(0, dtype, shape);
  kernel.m = shape.elements() / n;
  if (kernel.m == 0) return Kernel();

  // Each band reads all the weights, so it must have enough rows to pay for that.
  constexpr int64_t kBandBytes = 384 << 10;
  const int64_t least_rows = kernel.depthwise ? 16 : 96;
  const int64_t rows = std::max(least_rows, kBandBytes * node.threads() / (kernel.width + 4 * n));
  kernel.band = CeilDiv(kernel.m, CeilDiv(kernel.m, rows));
  const auto after = [](size_t at, int64_t words) { return RoundUp(at + 4 * words, kAlignment); };
  kernel.taps_at = after(0, 3 * n);
  kernel.sums_at = after(kernel.taps_at, kernel.depthwise ? k * n : 0);
  kernel.spare_at = after(kernel.sums_at, kernel.requantizes ? kernel.band * n : 0);
  kernel.staged_at = kernel.spare_at + kernel.matrices.SpareBytes(kernel.band);
  const bool stages = kernel.patches || node.input(kIntegerSource).dtype == DType::kInt8;
  node.SetScratchBytes(kernel.staged_at + (stages ? kernel.band * kernel.width : 0));
  return Kernel(std::move(kernel));
}

bool CutIntegerProduct(CutContext& at) {
  const bool slides = !at.node.attributes.Get<Ints>("kernel_shape").empty();
  if (!slides) at.weighted_rows = at.output().elements() / at.output().back();
  return at.axis < (slides ? 1 : at.output().rank() - 1) && at.CutInput(kIntegerSource, at.axis);
}

bool BandIntegerProduct(BandContext& at) {
  at.multiplies = at.has_channels_last = true;
  return !at.node.attributes.Get<Ints>("kernel_shape").empty() && BandSlidingWindow(at, {});
}

// `matrix` gives the weights as [n, k].
ValueId AddIntegerProduct(Expansion& to, IntegerFactor x, IntegerFactor weights, bool depthwise,
                          ValueId scale, ValueId bias, absl::FunctionRef<ValueId()> matrix) {
  const ValueId packed = to.at().Once(weights.codes, {weights.zero, depthwise}, [&] {
    const ValueId first =
        to.Op("_PackIntegers", {matrix(), weights.zero}, {{"depthwise", depthwise}});
    to.AddOutput();  // Values are numbered in turn.
    to.AddOutput();
    return first;
  });
  return to.Op("_IntegerProduct", {x.codes, packed, packed + 1, packed + 2, x.zero, scale, bias});
}

}  // namespace

ValueId AddIntegerMatMul(Expansion& to, IntegerFactor x, IntegerFactor weights, ValueId scale) {
  return AddIntegerProduct(to, x, weights, false, scale, kNoValue,
                           [&] { return to.Transpose(weights.codes, {1, 0}); });
}

bool SuitsIntegerConv(Expansion& to, const Shape& weights) {
  const Attributes& attributes = to.at().node().attributes;
  if (weights.rank() < 3 || weights.rank() > 5 || weights.elements() == 0) return false;
  const int64_t groups = attributes.Find("group") != nullptr ? attributes.Get<int64_t>("group") : 1;
  const Ints& extent = attributes.Get<Ints>("kernel_shape");
  return (extent.empty() || extent == Ints(weights.begin() + 2, weights.end())) &&
         (groups == 1 || (groups == weights[0] && weights[1] == 1));
}

ValueId AddIntegerConv(Expansion& to, IntegerFactor x, IntegerFactor weights, const Shape& shape,
                       ValueId scale, ValueId bias) {
  Ints last(shape.size());
  std::iota(last.begin(), last.end(), 0);
  Ints first = last;
  std::ranges::rotate(last.begin() + 1, last.begin() + 2, last.end());
  std::ranges::rotate(first.begin() + 1, first.end() - 1, first.end());
  Attributes attributes = to.TakeAll();
  attributes.Set("kernel_shape", Ints(shape.begin() + 2, shape.end()));
  x.codes = to.at().Add("Transpose", {x.codes}, {{"perm", last}, {kToChannelsLast, 1}});
  const bool depthwise = attributes.Get<int64_t>("group") > 1;
  const ValueId y = AddIntegerProduct(to, x, weights, depthwise, scale, bias, [&] {
    return to.Reshape(to.at().Add("Transpose", {weights.codes}, {{"perm", last}}), {0, -1});
  });
  to.last().attributes = std::move(attributes);
  return to.at().Add("Transpose", {y}, {{"perm", first}, {kToChannelsFirst, 1}});
}

void RegisterIntegerProduct() {
  RegisterOp({.name = "_PackIntegers",
              .inputs = {1, 2},
              .outputs = {3},
              .attributes = {{"depthwise", 0}},
              .prepare = PreparePackIntegers});
  RegisterOp({.name = "_IntegerProduct",
              .inputs = {kIntegerSourceZero, kIntegerOperands},
              .attributes = WithWindowAttributes({{"group", 1}, {"rectify", 0}}),
              .prepare = PrepareIntegerProduct,
              .cut = CutIntegerProduct,
              .band = BandIntegerProduct});
}

}  // namespace aliquot::ops
