// What most kernels need: element types, axes, integer inputs and threads.
#pragma once

#include <cstdint>
#include <type_traits>

#include <absl/functional/function_ref.h>

#include "aliquot/runtime/kernel.h"
#include "kernels/sizes.h"
#include "kernels/threads.h"

namespace aliquot::ops {

template <typename... T>
struct Types {};
using Reals = Types<float, double>;
using Integers = Types<int32_t, int64_t>;
using Numbers = Types<float, double, int32_t, int64_t>;
using NumbersAndBytes = Types<float, double, int32_t, int64_t, int8_t, uint8_t>;
using NumbersAndBool = Types<float, double, int32_t, int64_t, bool>;
using Bools = Types<bool>;

absl::Status UnsupportedType(DType dtype);

// Calls `make(T())` for the T that `dtype` names. `make` gives a Status, a StatusOr or a Kernel.
//
//   return Dispatch(Reals(), dtype, [&]<typename T>(T) { return Kernel(...); });
template <typename First, typename... Rest, typename Make>
auto Dispatch(Types<First, Rest...> /*types*/, DType dtype, const Make& make) {
  using Made = decltype(make(First()));
  using Result =
      std::conditional_t<std::is_constructible_v<Made, absl::Status>, Made, absl::StatusOr<Made>>;
  if (dtype == DTypeOf<First>()) return Result(make(First()));
  if constexpr (sizeof...(Rest) > 0) {
    return Result(Dispatch(Types<Rest...>(), dtype, make));
  } else {
    return Result(UnsupportedType(dtype));
  }
}

// Fails unless the inputs [begin, end) that are present all have the type `dtype`.
absl::Status CheckInputTypes(const PrepareContext& node, DType dtype, int begin = 0,
                             int end = kUnbounded);

// An axis from 0 to `rank - 1`; a negative one counts from the end.
absl::StatusOr<int> NormalizeAxis(int64_t axis, int rank);
// The same for a list, in which none may come twice.
absl::StatusOr<Ints> NormalizeAxes(Ints axes, int rank);

// The elements of an int32 or int64 tensor.
absl::StatusOr<Ints> ReadInts(const Tensor& tensor);
// The same for an input, as PrepareContext::RequireValue; none if it is left out.
absl::StatusOr<Ints> RequireInts(PrepareContext& node, int index);
// A vector of int64.
Tensor IntsTensor(const Ints& values);

}  // namespace aliquot::ops
