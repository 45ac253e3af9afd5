#include "ops/tensor/chunks.h"

#include <algorithm>
#include <cstring>

namespace aliquot::ops {

void FillWith(std::span<const std::byte> value, std::span<std::byte> out) {
  if (out.empty()) return;
  constexpr size_t kCachedBytes = 4096;  // A multiple of every element's size.
  std::memcpy(out.data(), value.data(), value.size());
  for (size_t done = value.size(); done < out.size();) {
    const size_t more = std::min({done, kCachedBytes, out.size() - done});
    std::memcpy(out.data() + done, out.data(), more);
    done += more;
  }
}

void SelectChunks(const std::byte* in, std::span<const int64_t> indices, size_t chunk_bytes,
                  std::byte* out, std::span<const std::byte> fill) {
  // With a size that is known when compiling, memcpy becomes a few moves.
  auto select = [=](auto bytes) mutable {
    for (const int64_t index : indices) {
      if (index == kOutside) {
        FillWith(fill, {out, bytes});
      } else {
        std::memcpy(out, in + index * bytes, bytes);
      }
      out += bytes;
    }
  };
  switch (chunk_bytes) {
    case 1:
      return select(std::integral_constant<size_t, 1>());
    case 4:
      return select(std::integral_constant<size_t, 4>());
    case 8:
      return select(std::integral_constant<size_t, 8>());
    case 32:
      return select(std::integral_constant<size_t, 32>());
    case 64:
      return select(std::integral_constant<size_t, 64>());
    default:
      return select(chunk_bytes);
  }
}

}  // namespace aliquot::ops
