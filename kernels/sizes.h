// Arithmetic on counts that are not negative.
#pragma once

#include <cstdint>

namespace aliquot::ops {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int64_t CeilTo(int64_t a, int64_t unit) { return CeilDiv(a, unit) * unit; }

// The size of each but the last of the fewest equal parts that are no larger than `most`.
constexpr int64_t EvenPart(int64_t whole, int64_t most) {
  return CeilDiv(whole, CeilDiv(whole, most));
}

}  // namespace aliquot::ops
