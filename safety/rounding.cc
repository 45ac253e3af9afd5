#include "safety/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace aliquot::internal {
namespace {

// Some thousand roundings of the wide types, and some ten of the narrow ones. Zero for the rest.
double RelativeErrorOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat64:
      return 1e-7;  // Passes may keep a constant in a float32 attribute.
    case DType::kFloat32:
      return 2e-4;
    case DType::kFloat16:
      return 1e-2;
    case DType::kBfloat16:
      return 6e-2;
    default:
      return 0;
  }
}

template <typename T>
T LoadElement(const Tensor& tensor, int64_t index) {
  T value;
  std::memcpy(&value, tensor.raw() + index * sizeof(T), sizeof(T));
  return value;
}

double ValueOfHalf(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const double size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                      : exponent == 0 ? std::ldexp(fraction, -24)
                                      : std::ldexp(fraction + 1024, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

double NumberAt(const Tensor& tensor, int64_t index) {
  switch (tensor.dtype()) {
    case DType::kFloat64:
      return LoadElement<double>(tensor, index);
    case DType::kFloat32:
      return LoadElement<float>(tensor, index);
    case DType::kFloat16:
      return ValueOfHalf(LoadElement<uint16_t>(tensor, index));
    case DType::kBfloat16:
      return std::bit_cast<float>(uint32_t{LoadElement<uint16_t>(tensor, index)} << 16);
    case DType::kInt64:
      return static_cast<double>(LoadElement<int64_t>(tensor, index));
    case DType::kInt32:
      return LoadElement<int32_t>(tensor, index);
    case DType::kInt8:
      return LoadElement<int8_t>(tensor, index);
    case DType::kUint8:
    case DType::kBool:
      return LoadElement<uint8_t>(tensor, index);
    default:
      return 0;
  }
}

}  // namespace

bool IsFloat(DType dtype) { return RelativeErrorOf(dtype) > 0; }

DType Coarser(DType a, DType b) { return RelativeErrorOf(b) > RelativeErrorOf(a) ? b : a; }

double TypicalSize(const Tensor& tensor) {
  if (!tensor || !IsFloat(tensor.dtype())) return 0;
  constexpr int64_t kSamples = 1000;
  std::vector<double> sizes;
  for (int64_t i = 0; i < tensor.elements(); i += (tensor.elements() / kSamples) | 1) {
    const double size = std::abs(NumberAt(tensor, i));
    if (std::isfinite(size) && size > 0) sizes.push_back(size);
  }
  if (sizes.empty()) return 0;
  const auto median = sizes.begin() + (std::ssize(sizes) - 1) / 2;
  std::ranges::nth_element(sizes, median);
  return *median;
}

std::optional<Mismatch> CompareWithinRounding(const Tensor& expected, const Tensor& actual,
                                              const Tolerance& tolerance) {
  const DType dtype = expected.dtype();
  if (dtype != actual.dtype() || expected.shape() != actual.shape()) return Mismatch();
  if (expected.bytes() == 0 || std::memcmp(expected.raw(), actual.raw(), actual.bytes()) == 0) {
    return std::nullopt;
  }
  const bool is_float = IsFloat(dtype);
  const double relative = RelativeErrorOf(Coarser(dtype, tolerance.precision));
  const double floor = TypicalSize(expected) + tolerance.input_size / 16;
  const auto size = static_cast<int64_t>(SizeOf(dtype));
  std::optional<Mismatch> mismatch;
  for (int64_t i = 0; i < expected.elements(); ++i) {
    if (std::memcmp(expected.raw() + i * size, actual.raw() + i * size, size) == 0) continue;
    const double a = NumberAt(expected, i);
    const double b = NumberAt(actual, i);
    if (is_float && std::isnan(a) && std::isnan(b)) continue;
    if (is_float && std::isfinite(a) && std::abs(a - b) <= relative * (std::abs(a) + floor))
      continue;
    if ((dtype == DType::kInt8 || dtype == DType::kUint8) && std::abs(a - b) <= 1) continue;
    if (!mismatch) mismatch = {i * size, 0, a, b};
    mismatch->end = (i + 1) * size;
  }
  return mismatch;
}

}  // namespace aliquot::internal
