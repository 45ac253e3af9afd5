// Tells whether two results differ by more than rounding.
#pragma once

#include <optional>

#include "aliquot/scoped/tensor.h"

namespace aliquot::internal {

bool IsFloat(DType dtype);

// The type that rounds more, of a floating-point type and any other.
DType Coarser(DType a, DType b);

struct Tolerance {
  // The coarsest floating-point type that the result may have passed through, if not its own.
  DType precision = DType::kFloat64;
  // The size of the numbers from which it was computed, which may have cancelled.
  double input_size = 0;
};

struct Mismatch {
  int64_t begin = 0;  // In bytes, from the first element that differs to the last.
  int64_t end = 0;
  double expected = 0;  // At the first, if the types and shapes agree and the elements are numbers.
  double actual = 0;
};

// A float may be off by a small part of its own size and of the tensor's typical one, and an 8-bit
// integer, which quantising rounds to, by one. NaN equals NaN.
std::optional<Mismatch> CompareWithinRounding(const Tensor& expected, const Tensor& actual,
                                              const Tolerance& tolerance);

// About the median size of a float tensor's elements that are finite and not zero; otherwise zero.
double TypicalSize(const Tensor& tensor);

}  // namespace aliquot::internal
