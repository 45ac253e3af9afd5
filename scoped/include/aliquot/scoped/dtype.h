// The element types of tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <type_traits>

namespace aliquot {

// Numbered as in ONNX. Kernels compute on float32, float64, int32, int64 and bool; tensors of every
// type can be stored, sliced and joined.
enum class DType : uint8_t {
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUint32 = 12,
  kUint64 = 13,
  kComplex64 = 14,
  kComplex128 = 15,
  kBfloat16 = 16,
};

// Bytes an element; 0 for a number that names no type.
constexpr size_t SizeOf(DType dtype) {
  constexpr uint8_t kSizes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 8, 16, 2};
  const auto index = static_cast<size_t>(dtype);
  return index < sizeof kSizes ? kSizes[index] : 0;
}

// NumPy's name for the type, such as "float32".
std::string_view NameOf(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

template <typename T>
constexpr DType DTypeOf() {
  using U = std::remove_cv_t<T>;
  static_assert(std::is_arithmetic_v<U> && sizeof(U) <= 8, "no tensor has this element type");
  if (std::is_same_v<U, bool>) return DType::kBool;
  if (std::is_floating_point_v<U>) return sizeof(U) == 4 ? DType::kFloat32 : DType::kFloat64;
  constexpr bool kSigned = std::is_signed_v<U>;
  if (sizeof(U) == 1) return kSigned ? DType::kInt8 : DType::kUint8;
  if (sizeof(U) == 2) return kSigned ? DType::kInt16 : DType::kUint16;
  if (sizeof(U) == 4) return kSigned ? DType::kInt32 : DType::kUint32;
  return kSigned ? DType::kInt64 : DType::kUint64;
}

}  // namespace aliquot
