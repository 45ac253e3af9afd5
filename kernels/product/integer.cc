// A tile of the result stays in registers while the weights stream past it.
#include "kernels/product/integer.h"

#include <algorithm>
#include <cstring>

#include "kernels/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product/integer.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/product/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::narrow::HWY_NAMESPACE {

constexpr int64_t kWords = hn::MaxLanes(Words());
constexpr int kTileVectors = ALIQUOT_TILE_VECTORS;
constexpr int64_t kTileWidth = kTileVectors * kWords;
constexpr int64_t kBandBytes = 96 << 10;  // Of `x`, which stay in the second cache.
constexpr int64_t kLeastBandRows = 48;

template <bool kHasDot, int kRows, int kVectors>
HWY_NOINLINE void MultiplyIntegerTile(const IntegerProduct& product, int64_t row, int64_t column) {
  const Words d;
  const int64_t depth = product.depth;
  const uint8_t* const x = product.x + row * depth;
  const int32_t* b[kVectors];
  Quads sums[kRows][kVectors];
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; ++j) {
    b[j] = reinterpret_cast<const int32_t*>(product.weights +
                                            PlaceInStrips(depth, 0, column + j * kWords));
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) sums[i][j] = hn::Zero(d);
  }
  const auto add = [&](int64_t k, const uint8_t* left, int64_t stride) HWY_ATTR
      __attribute__((always_inline)) {
        Quads right[kVectors];
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) right[j] = hn::LoadU(d, b[j] + k * (kStripWidth / 4));
#pragma GCC unroll 6
        for (int i = 0; i < kRows; ++i) {
          int32_t word = 0;
          std::memcpy(&word, left + i * stride, sizeof word);
          Quads quad = hn::Set(d, word);
          if constexpr (kSourceBias != 0)
            quad = hn::Xor(quad, hn::Set(d, static_cast<int32_t>(0x80808080)));
#pragma GCC unroll 4
          for (int j = 0; j < kVectors; ++j)
            sums[i][j] = AddDots<kHasDot>(sums[i][j], quad, right[j]);
        }
      };
  const int64_t whole = depth - depth % 4;
#pragma GCC unroll 2
  for (int64_t k = 0; k < whole; k += 4) add(k, x + k, depth);
  if (whole < depth) {
    uint8_t ends[kRows][4] = {};
    for (int i = 0; i < kRows; ++i) {
      for (int64_t k = whole; k < depth; ++k) ends[i][k % 4] = x[i * depth + k];
    }
    add(whole, reinterpret_cast<const uint8_t*>(ends), 4);
  }

  const int64_t columns = product.columns, count = std::min(kVectors * kWords, columns - column);
  int32_t* const y = product.y + row * columns + column;
  const bool is_plain = count == kVectors * kWords && !product.adds;
  HWY_ALIGN int32_t aside[kRows][kVectors * kWords];
#pragma GCC unroll 24
  for (int at = 0; at < kRows * kVectors; ++at) {
    const int i = at / kVectors, j = at % kVectors;
    hn::StoreU(sums[i][j], d, (is_plain ? y + i * columns : aside[i]) + j * kWords);
  }
  for (int i = 0; !is_plain && i < kRows; ++i) {
    auto* const to = reinterpret_cast<uint32_t*>(y + i * columns);
    for (int64_t j = 0; j < count; ++j) to[j] = aside[i][j] + (product.adds ? to[j] : 0);
  }
}

using IntegerTile = void (*)(const IntegerProduct&, int64_t, int64_t);

template <bool kHasDot, int kRows, int kVectors = kTileVectors>
HWY_INLINE IntegerTile IntegerTileOf(int64_t rows, int64_t vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return IntegerTileOf<kHasDot, kRows - 1, kVectors>(rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return IntegerTileOf<kHasDot, kRows, kVectors - 1>(kRows, vectors);
  }
  return MultiplyIntegerTile<kHasDot, kRows, kVectors>;
}

template <bool kHasDot>
void MultiplyIntegersWith(const IntegerProduct& product) {
  // Without the instruction, the products need registers too.
  constexpr int kRows = kHasDot ? kTileRows : 4;
  const int64_t most_rows = std::max(kLeastBandRows, kBandBytes / product.depth);
  const int64_t band = CeilTo(EvenPart(product.rows, most_rows), kRows);
  const int64_t across = CeilDiv(product.columns, kTileWidth);
  const auto multiply = [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % across * kTileWidth, top = task / across * band;
      const int64_t vectors = CeilDiv(product.columns - column, kWords);
      const int64_t bottom = std::min(top + band, product.rows);
      for (int64_t row = top; row < bottom; row += kRows) {
        IntegerTileOf<kHasDot, kRows>(bottom - row, vectors)(product, row, column);
      }
    }
  };
  ParallelFor(CeilDiv(product.rows, band) * across, band * product.depth * kTileWidth / 32,
              multiply);
}

void MultiplyIntegers(const IntegerProduct& product) {
  (CurrentTarget().has_dot_product ? MultiplyIntegersWith<true>
                                   : MultiplyIntegersWith<false>)(product);
}

}  // namespace aliquot::ops::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops::narrow {

HWY_EXPORT(MultiplyIntegers);

void MultiplyIntegers(const IntegerProduct& product) {
  HWY_DYNAMIC_DISPATCH(MultiplyIntegers)(product);
}

}  // namespace aliquot::ops::narrow
#endif
