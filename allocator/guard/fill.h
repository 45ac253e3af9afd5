// Patterns for memory that nobody should read or write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace aliquot::internal {

// Each repeats every two bytes, from even addresses, and all but kLarge are NaN in every
// floating-point type. kFresh and kOtherFresh differ in both bytes.
enum class Fill : uint16_t {
  kFresh = 0x7ffa,
  kOtherFresh = 0xfff9,
  kRedZone = 0x7ffb,
  kReleased = 0x7ffd,
  kLarge = 0x5a5b,  // A finite number, which shows where NaN does not, as in a comparison.
};

// The byte that `fill` has at an address or offset.
constexpr std::byte FillByte(Fill fill, uintptr_t position) {
  return static_cast<std::byte>(static_cast<uint16_t>(fill) >> (position % 2 * 8));
}

void Paint(Fill fill, std::byte* data, size_t bytes);

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

// From the first byte that does not hold `fill` to the last. Poisoned bytes are revealed.
std::optional<ByteRange> FindDamage(Fill fill, const std::byte* data, size_t bytes);

}  // namespace aliquot::internal
