// Ways to combine two elements. Integers wrap round, and a NaN is never lost.
#pragma once

#include <limits>
#include <type_traits>

namespace aliquot::ops::combine {

template <typename T>
auto Wrapping(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(x);
  } else {
    return x;
  }
}

// Each has an identity, which leaves any element as it is.
template <typename T>
struct Add {
  static constexpr T kIdentity = 0;
  T operator()(T a, T b) const { return static_cast<T>(Wrapping(a) + Wrapping(b)); }
};

template <typename T>
struct Multiply {
  static constexpr T kIdentity = 1;
  T operator()(T a, T b) const { return static_cast<T>(Wrapping(a) * Wrapping(b)); }
};

template <typename T>
struct Max {
  using Limits = std::numeric_limits<T>;
  static constexpr T kIdentity = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  T operator()(T a, T b) const { return ((b > a) | (b != b)) ? b : a; }  // NOLINT(misc-*)
};

template <typename T>
struct Min {
  using Limits = std::numeric_limits<T>;
  static constexpr T kIdentity = Limits::has_infinity ? Limits::infinity() : Limits::max();
  T operator()(T a, T b) const { return ((b < a) | (b != b)) ? b : a; }  // NOLINT(misc-*)
};

}  // namespace aliquot::ops::combine
