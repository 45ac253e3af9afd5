// How an arena sorts and rounds requests.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "aliquot/allocator/allocator.h"

namespace aliquot::internal {

// Each has addresses of its own, so that small blocks do not keep large holes from merging.
enum class Space : uint8_t { kTiny, kSmall, kLarge };

inline constexpr size_t kTinyAlignment = 16;  // As malloc's. Other blocks have kAlignment or more.
inline constexpr size_t kTinyBytes = 256;
inline constexpr size_t kSmallBytes = size_t{64} << 10;

constexpr Space SpaceOf(size_t bytes, size_t alignment) {
  if (bytes > kSmallBytes || alignment > kAlignment) return Space::kLarge;
  return bytes <= kTinyBytes && alignment <= kTinyAlignment ? Space::kTiny : Space::kSmall;
}

// Tiny and small blocks come in classes: one alignment apart up to 4 KiB, and then 32 to an octave.
inline constexpr size_t kTinyClasses = kTinyBytes / kTinyAlignment;
inline constexpr size_t kEvenClasses = kTinyClasses + 4096 / kAlignment;

constexpr size_t BytesOfSizeClass(size_t index) {
  if (index < kTinyClasses) return (index + 1) * kTinyAlignment;
  if (index < kEvenClasses) return (index + 1 - kTinyClasses) * kAlignment;
  return (33 + (index - kEvenClasses) % 32) << (7 + (index - kEvenClasses) / 32);
}

// By the size in alignments, less one.
inline constexpr auto kSmallSizeClasses = [] {
  std::array<uint8_t, kSmallBytes / kAlignment> classes{};
  uint8_t index = kTinyClasses;
  for (size_t i = 0; i < classes.size(); ++i) {
    if (BytesOfSizeClass(index) <= i * kAlignment) ++index;
    classes[i] = index;
  }
  return classes;
}();

constexpr size_t SizeClassOf(size_t bytes, size_t alignment) {
  const size_t last = std::max<size_t>(bytes, 1) - 1;
  if (last < kTinyBytes && alignment <= kTinyAlignment) return last / kTinyAlignment;
  return kSmallSizeClasses[last / kAlignment];
}

inline constexpr size_t kSizeClasses = SizeClassOf(kSmallBytes, kAlignment) + 1;
static_assert(BytesOfSizeClass(kSizeClasses - 1) == kSmallBytes);
static_assert(BytesOfSizeClass(SizeClassOf(4097, 1)) == 4224);

// The addresses that a block takes up.
constexpr size_t RoundedSize(size_t bytes, size_t alignment) {
  if (SpaceOf(bytes, alignment) == Space::kLarge) {
    return RoundUp(std::max<size_t>(bytes, 1), kAlignment);
  }
  return BytesOfSizeClass(SizeClassOf(bytes, alignment));
}

}  // namespace aliquot::internal
