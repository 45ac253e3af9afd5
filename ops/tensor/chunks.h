// Moves runs of bytes for the ops that select or repeat elements, whatever their type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace aliquot::ops {

// An index that stands for no element of the source.
inline constexpr int64_t kOutside = -1;

// Repeats one element, `value`, over all of `out`.
void FillWith(std::span<const std::byte> value, std::span<std::byte> out);

// Writes chunk `indices[i]` of `in` to chunk i of `out`, or fills that with `fill` for kOutside.
void SelectChunks(const std::byte* in, std::span<const int64_t> indices, size_t chunk_bytes,
                  std::byte* out, std::span<const std::byte> fill = {});

}  // namespace aliquot::ops
