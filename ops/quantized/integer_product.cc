// _IntegerProduct, on oneDNN's integer GEMM, and _PackIntegers, which readies its weights.
//
// Without VNNI that GEMM adds two neighbouring products in 16 bits, which saturates if two weights
// of one sign sum to more than 128. So packing centres each column, takes the excess off such
// weights and lists it, and the kernel adds it back. Few trained weights have any. If many do, they
// stay as they are, and the source is multiplied in two halves that are too small to saturate.
// Either way the result is exact on every CPU.
#include <algorithm>
#include <cstring>
#include <numeric>

#include <oneapi/dnnl/dnnl.h>

#include "ops/quantized/codes.h"
#include "ops/quantized/products.h"
#include "ops/support/support.h"
#include "ops/support/window.h"

namespace aliquot::ops {
namespace {

// y[m, n] = x[m, k] by the transpose of weights[n, k].
absl::Status IntegerGemm(const uint8_t* x, const int8_t* weights, int32_t* y, int64_t m, int64_t k,
                         int64_t n, bool adds = false) {
  const int32_t offset = 0;
  const dnnl_status_t status = dnnl_gemm_u8s8s32('N', 'T', 'F', m, n, k, 1, x, k, 0, weights, k, 0,
                                                 adds ? 1 : 0, y, n, &offset);
  if (status == dnnl_success) return absl::OkStatus();
  return status == dnnl_out_of_memory ? absl::ResourceExhaustedError("out of memory")
                                      : absl::InternalError("oneDNN could not multiply integers");
}

// The same, for any weights. `half` has room for `x`.
absl::Status IntegerGemmByHalves(const uint8_t* x, const int8_t* weights, int32_t* y, int64_t m,
                                 int64_t k, int64_t n, uint8_t* half) {
  for (const uint8_t bits : {0x7f, 0x80}) {
#pragma omp simd
    for (int64_t i = 0; i < m * k; ++i) half[i] = x[i] & bits;
    ALIQUOT_RETURN_IF_ERROR(IntegerGemm(half, weights, y, m, k, n, /*adds=*/bits == 0x80));
  }
  return absl::OkStatus();
}

// The same again, for so few rows that oneDNN would spend its time on packing the weights. `wide`
// has room for `x`.
void MultiplyFewRows(const uint8_t* x, const int8_t* weights, int32_t* y, int64_t m, int64_t k,
                     int64_t n, int16_t* wide) {
  constexpr int64_t kColumnsInCache = 8;
  std::copy_n(x, m * k, wide);
  ParallelFor(n, m * k / 8, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kColumnsInCache) {
      for (int64_t row = 0; row < m; ++row) {
        narrow::DotRows(wide + row * k, weights + first * k, k, y + row * n + first,
                        std::min(kColumnsInCache, end - first));
      }
    }
  });
}

bool IntegerGemmSaturates() {
  static const bool saturates = [] {
    constexpr int kSize = 64;
    const std::vector<uint8_t> x(kSize * kSize, UINT8_MAX);
    const std::vector<int8_t> weights(kSize * kSize, INT8_MAX);
    std::vector<int32_t> y(kSize * kSize);
    IntegerGemm(x.data(), weights.data(), y.data(), kSize, kSize, kSize).IgnoreError();
    return y[0] != kSize * UINT8_MAX * INT8_MAX;
  }();
  return saturates;
}

// Adding back one excess takes about as long as the GEMM does for so many weights.
constexpr int64_t kWeightsForOneExcess = 64;
constexpr int64_t kFewIntegerRows = 3;

struct Excess {
  int32_t column;
  int32_t row;
  int32_t amount;
};

// What makes the codes of this type signed.
int SignShift(DType dtype) { return dtype == DType::kUint8 ? 128 : 0; }

// Calls `keep(index, weight, excess)` on each weight of one column of [n, k], and returns what it
// has subtracted from them all. That leaves symmetric weights as they are, so they need no row
// sums.
template <typename Keep>
int SplitColumn(const Tensor& weights, int64_t column, bool limit, const Keep& keep) {
  constexpr int kMaxPair = 128;
  constexpr int kCentreStep = 8;
  const int64_t k = weights.shape()[1];
  const auto* bytes = reinterpret_cast<const uint8_t*>(weights.raw()) + column * k;
  const int flip = SignShift(weights.dtype()) ^ 128;
  int64_t sum = 0;
  for (int64_t i = 0; limit && i < k; ++i) sum += (bytes[i] ^ flip) - 128;
  const int centre = static_cast<int>(sum / k) / kCentreStep * kCentreStep;
  int previous = 0;
  for (int64_t i = 0; i < k; ++i) {
    const int weight = (bytes[i] ^ flip) - 128 - centre;
    const int code = std::clamp(weight, INT8_MIN, INT8_MAX);
    previous = limit ? std::clamp(code + previous, -kMaxPair, kMaxPair) - previous : code;
    keep(i, previous, weight - previous);
  }
  return SignShift(weights.dtype()) + centre;
}

// From weights of [n, k] and their zero points, makes signed weights; the sum and the zero point of
// each column, as [2, n]; and the excess, or a tensor of [0, 0] if it is left in the weights.
// The list is flat, so that its sizes do not come to equal one length of a text after another,
// which would keep a plan from being resized.
absl::StatusOr<Kernel> PreparePackIntegers(PrepareContext& node) {
  const auto& [dtype, shape, layout] = node.input(0);
  if (!IsByte(dtype)) return UnsupportedType(dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  if (shape.rank() != 2 || shape.elements() == 0 || std::max(shape[0], shape[1]) > INT32_MAX) {
    return Invalid("the weights ", shape, " are no matrix");
  }
  const int64_t n = shape[0];
  const int64_t k = shape[1];
  const int64_t zeros = node.has_input(1) ? node.input(1).shape.elements() : 1;
  if (zeros != 1 && zeros != n) return Invalid(zeros, " zero points do not fit ", n, " columns");
  int64_t count = 0;
  bool limit = node.attribute<int64_t>("limit") != 0;
  if (limit) {
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor* weights, node.RequireValue(0));
    for (int64_t column = 0; column < n; ++column) {
      SplitColumn(*weights, column, true,
                  [&](int64_t, int, int excess) { count += excess != 0 ? 1 : 0; });
    }
  }
  const bool by_halves = count > n * k / kWeightsForOneExcess;
  limit = limit && !by_halves;
  node.SetOutput(0, DType::kInt8, shape);
  node.SetOutput(1, DType::kInt32, {2, n});
  node.SetOutput(2, DType::kInt32, by_halves ? Shape{0, 0} : Shape{3 * count});
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * packed, context.ForwardInputOrAllocateOutput(0));
    for (const int i : {1, 2}) ALIQUOT_RETURN_IF_ERROR(context.AllocateOutput(i).status());
    int32_t* columns = context.output(1).data<int32_t>();
    auto* next = reinterpret_cast<Excess*>(context.output(2).raw());
    for (int32_t column = 0; column < n; ++column) {
      int8_t* const codes = packed->data<int8_t>() + column * k;
      int64_t sum = 0;
      const int shift =
          SplitColumn(context.input(0), column, limit, [&](int64_t i, int weight, int excess) {
            codes[i] = static_cast<int8_t>(weight);
            sum += weight + excess;
            if (excess != 0) *next++ = {column, static_cast<int32_t>(i), excess};
          });
      columns[column] = static_cast<int32_t>(sum);
      columns[n + column] = static_cast<int>(ParameterAt(context.input(1), column)) - shift;
    }
    return absl::OkStatus();
  });
}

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
      if (!depthwise)
        ALIQUOT_RETURN_IF_ERROR(Multiply(from, weights, sums, rows, scratch + spare_at));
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

  bool has_few_rows() const { return m <= kFewIntegerRows; }
  int64_t spare_bytes() const { return (has_few_rows() ? 2 : by_halves ? 1 : 0) * band * k; }

  absl::Status Multiply(const uint8_t* x, const int8_t* weights, int32_t* y, int64_t rows,
                        std::byte* spare) const {
    if (has_few_rows()) {
      MultiplyFewRows(x, weights, y, rows, k, n, reinterpret_cast<int16_t*>(spare));
      return absl::OkStatus();
    }
    return by_halves
               ? IntegerGemmByHalves(x, weights, y, rows, k, n, reinterpret_cast<uint8_t*>(spare))
               : IntegerGemm(x, weights, y, rows, k, n);
  }

  // Fills the start of the scratch.
  narrow::RowTerms MakeTerms(KernelContext& context, int zero) const {
    const auto* sums = context.input(kIntegerColumns).data<int32_t>();
    const int32_t* zeros = sums + n;
    auto* offsets = reinterpret_cast<int32_t*>(context.scratch().data());
    for (int64_t i = 0; i < n; ++i) {
      offsets[i] = static_cast<int32_t>(-zero * (sums[i] - (depthwise ? k * zeros[i] : 0)));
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
  std::optional<Patches> patches;  // Absent where the source is the matrix.
  bool depthwise = false;
  bool by_halves = false;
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
  if (weights.dtype != DType::kInt8 || weights.shape.rank() != 2 || weights.bytes() == 0 ||
      node.input(kIntegerColumns) != TensorType{DType::kInt32, {2, weights.shape[0]}} ||
      node.input(kIntegerExcess).dtype != DType::kInt32) {
    return Invalid("the weights are not packed");
  }
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, kIntegerSourceZero, kIntegerScale));
  ALIQUOT_RETURN_IF_ERROR(
      CheckInputTypes(node, DType::kFloat32, kIntegerScale, kIntegerOutputZero));
  for (int i = kIntegerSourceZero; i < kIntegerOperands; ++i) {
    const int64_t count = node.has_input(i) ? node.input(i).shape.elements() : 1;
    if (count != 1 && ((i != kIntegerScale && i != kIntegerBias) || count != weights.shape[0])) {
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
  const int64_t n = node.input(kIntegerWeights).shape[0];
  const int64_t k = node.input(kIntegerWeights).shape[1];
  IntegerKernel kernel = {.k = k,
                          .n = n,
                          .width = shape.empty() ? 0 : shape.back(),
                          .depthwise = node.attribute<int64_t>("group") > 1,
                          .by_halves = node.input(kIntegerExcess).shape.rank() == 2,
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

  // oneDNN packs the weights again for each band, so a band must have enough rows to pay for that.
  constexpr int64_t kBandBytes = 384 << 10;
  const int64_t least_rows = kernel.depthwise ? 16 : 256;
  const int64_t rows = std::max(least_rows, kBandBytes * node.threads() / (kernel.width + 4 * n));
  kernel.band = CeilDiv(kernel.m, CeilDiv(kernel.m, rows));
  const auto after = [](size_t at, int64_t words) { return RoundUp(at + 4 * words, kAlignment); };
  kernel.taps_at = after(0, 3 * n);
  kernel.sums_at = after(kernel.taps_at, kernel.depthwise ? k * n : 0);
  kernel.spare_at = after(kernel.sums_at, kernel.requantizes ? kernel.band * n : 0);
  kernel.staged_at = kernel.spare_at + kernel.spare_bytes();
  const bool stages = kernel.patches || node.input(kIntegerSource).dtype == DType::kInt8;
  node.SetScratchBytes(kernel.staged_at + (stages ? kernel.band * kernel.width : 0));
  return Kernel(std::move(kernel));
}

bool CutIntegerProduct(CutContext& at) {
  const bool slides = !at.node.attributes.Get<Ints>("kernel_shape").empty();
  if (!slides) at.weighted_rows = at.output().elements() / at.output().back();
  return at.axis < (slides ? 1 : at.output().rank() - 1) && at.CutInput(kIntegerSource, at.axis);
}

// `matrix` gives the weights as [n, k].
ValueId AddIntegerProduct(Expansion& to, IntegerFactor x, IntegerFactor weights, bool depthwise,
                          ValueId scale, ValueId bias, absl::FunctionRef<ValueId()> matrix) {
  const ValueId packed = to.at().Once(weights.codes, {weights.zero, depthwise}, [&] {
    const ValueId first = to.Op("_PackIntegers", {matrix(), weights.zero},
                                {{"limit", !depthwise && IntegerGemmSaturates()}});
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
              .attributes = {{"limit", 0}},
              .forwards = {{0, 0}},
              .prepare = PreparePackIntegers});
  RegisterOp({.name = "_IntegerProduct",
              .inputs = {kIntegerSourceZero, kIntegerOperands},
              .attributes = WithWindowAttributes({{"group", 1}, {"rectify", 0}}),
              .prepare = PrepareIntegerProduct,
              .cut = CutIntegerProduct});
}

}  // namespace aliquot::ops
