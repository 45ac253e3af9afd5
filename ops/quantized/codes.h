// What the ops on narrow numbers share.
#pragma once

#include "aliquot/scoped/tensor.h"
#include "kernels/product/narrow.h"

namespace aliquot::ops {

constexpr bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBfloat16; }
constexpr bool IsByte(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kUint8; }

inline narrow::Codes CodesOf(const Tensor& tensor) { return {tensor.dtype(), tensor.raw()}; }

// An element of a scale or a zero point: the only one, if it has just one, and 0 if it is null.
inline float ParameterAt(const Tensor& tensor, int64_t index = 0) {
  float value = 0;
  if (tensor) narrow::Widen(CodesOf(tensor) + (tensor.elements() > 1 ? index : 0), 0, 1, &value, 1);
  return value;
}

// How uint8 codes span some floats and 0, by the rule of DynamicQuantizeLinear.
struct Coding {
  float scale;
  float zero;
};
Coding CodingOf(std::span<const float> values);

}  // namespace aliquot::ops
