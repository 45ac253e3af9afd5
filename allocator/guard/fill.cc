#include "allocator/guard/fill.h"

#include <algorithm>
#include <cstring>

#include "allocator/guard/poison.h"

namespace aliquot::internal {

void Paint(Fill fill, std::byte* data, size_t bytes) {
  constexpr size_t kLongestCopy = 4096;  // Its source stays in the nearest cache.
  size_t done = 0;
  for (; done < std::min<size_t>(bytes, 16); ++done) {
    data[done] = FillByte(fill, reinterpret_cast<uintptr_t>(data + done));
  }
  while (done < bytes) {
    const size_t count = std::min({done, bytes - done, kLongestCopy});
    std::memcpy(data + done, data, count);
    done += count;
  }
}

std::optional<ByteRange> FindDamage(Fill fill, const std::byte* data, size_t bytes) {
  Reveal(data, bytes);
  const auto intact = [&](size_t i) {
    return data[i] == FillByte(fill, reinterpret_cast<uintptr_t>(data + i));
  };
  // Memory that equals itself two bytes on is its first two bytes, repeated.
  if (bytes >= 2 && intact(0) && intact(1) && std::memcmp(data, data + 2, bytes - 2) == 0) {
    return std::nullopt;
  }
  ByteRange damage{0, bytes};
  while (damage.begin < bytes && intact(damage.begin)) ++damage.begin;
  if (damage.begin == bytes) return std::nullopt;
  while (intact(damage.end - 1)) --damage.end;
  return damage;
}

}  // namespace aliquot::internal
