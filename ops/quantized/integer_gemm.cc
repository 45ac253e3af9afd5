// Without VNNI, x86 adds two neighbouring products in 16 bits, which saturates if two
// weights of one sign sum to more than 128. So packing centres each column, takes the excess off
// such weights and lists it, and the kernel adds it back. Few trained weights have any. If many do,
// they stay as they are, and the source is multiplied in two halves that are too small to saturate.
// Either way the result is exact on every CPU.
#include "ops/quantized/integer_gemm.h"

#include <algorithm>

#include "kernels/product/integer.h"
#include "ops/prepare/support.h"
#include "ops/quantized/codes.h"

namespace aliquot::ops {
namespace {

// Adding back one excess takes about as long as the GEMM does for so many weights.
constexpr int64_t kWeightsForOneExcess = 64;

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

}  // namespace

int64_t PackedIntegerRows(int64_t n, int64_t k, bool depthwise) {
  return depthwise ? n : CeilDiv(narrow::BytesOfStrips(k, n), k);
}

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
  const bool depthwise = node.attribute<int64_t>("depthwise") != 0;
  bool limit = !depthwise && narrow::IntegerProductSaturates();
  if (limit) {
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor* weights, node.RequireValue(0));
    for (int64_t column = 0; column < n; ++column) {
      SplitColumn(*weights, column, true,
                  [&](int64_t, int, int excess) { count += excess != 0 ? 1 : 0; });
    }
  }
  const bool by_halves = count > n * k / kWeightsForOneExcess;
  limit = limit && !by_halves;
  node.SetOutput(0, DType::kInt8, {PackedIntegerRows(n, k, depthwise), k});
  node.SetOutput(1, DType::kInt32, {2, n});
  node.SetOutput(2, DType::kInt32, by_halves ? Shape{0, 0} : Shape{3 * count});
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * packed, context.AllocateOutput(0));
    int8_t* const codes = packed->data<int8_t>();
    std::fill_n(codes, packed->elements(), 0);
    for (const int i : {1, 2}) ALIQUOT_RETURN_IF_ERROR(context.AllocateOutput(i).status());
    int32_t* columns = context.output(1).data<int32_t>();
    auto* next = reinterpret_cast<Excess*>(context.output(2).raw());
    for (int32_t column = 0; column < n; ++column) {
      int64_t sum = 0;
      const int shift =
          SplitColumn(context.input(0), column, limit, [&](int64_t i, int weight, int excess) {
            codes[depthwise ? column * k + i : narrow::PlaceInStrips(k, i, column)] =
                static_cast<int8_t>(weight);
            sum += weight + excess;
            if (excess != 0) *next++ = {column, static_cast<int32_t>(i), excess};
          });
      columns[column] = static_cast<int32_t>(sum);
      columns[n + column] = static_cast<int>(ParameterAt(context.input(1), column)) - shift;
    }
    return absl::OkStatus();
  });
}

void IntegerMatrices::Multiply(const uint8_t* x, const int8_t* weights, int32_t* y, int64_t rows,
                               std::byte* spare) const {
  narrow::IntegerProduct product{rows, k, n, x, weights, y};
  if (!by_halves) return narrow::MultiplyIntegers(product);
  auto* const half = reinterpret_cast<uint8_t*>(spare);
  product.x = half;
  const int64_t count = rows * k;
  for (const uint8_t bits : {0x7f, 0x80}) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) half[i] = x[i] & bits;
    narrow::MultiplyIntegers(product);
    product.adds = true;
  }
}

}  // namespace aliquot::ops
