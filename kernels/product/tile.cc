// A tile of the result stays in registers while the rows of `b` stream past it.
#include "kernels/product/tile.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product/tile.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int kTileVectors = ALIQUOT_TILE_VECTORS;
constexpr uintptr_t kLineBytes = 64;

// The addresses that are yet to be prefetched.
struct Ahead {
  uintptr_t next = 0;
  uintptr_t end = 0;
};

// It may point past any object.
HWY_INLINE void Fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
}

template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const PanelProduct& product, int64_t row, int64_t column,
                               Ahead& ahead) {
  // With fewer rows there are fewer tiles to share the fetching, and each has time to spare.
  constexpr int kFetches = kRows > 4 ? 1 : kRows > 2 ? 2 : kTileVectors;
  const Floats d;
  hn::Vec<Floats> sums[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = hn::Zero(d);

  const int64_t a_stride = product.a_stride;
  const int64_t b_stride = product.b_stride;
  const float* a = product.a + row * a_stride;
  const float* b = product.b + column;
  const bool fetches = ahead.next < ahead.end;
  uintptr_t fetched = fetches ? ahead.next : reinterpret_cast<uintptr_t>(a);
  const uintptr_t fetch_step = fetches ? kFetches * kLineBytes : 0;
  ahead.next += fetch_step * product.depth;
#pragma GCC unroll 4
  for (const float* const end = a + product.depth; a != end; ++a, b += b_stride) {
#pragma GCC unroll 4
    for (int i = 0; i < kFetches; ++i) Fetch(fetched + i * kLineBytes);
    fetched += fetch_step;
    hn::Vec<Floats> right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = hn::LoadU(d, b + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const auto left = hn::Set(d, a[i * a_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(left, right[j], sums[i][j]);
    }
  }

  const float* const bias = product.bias != nullptr ? product.bias + column : nullptr;
  const bool adds = product.adds;
  const int64_t last_lanes = product.columns - column - (kVectors - 1) * kLanes;
  const int64_t y_stride = product.y_stride;
  float* const y = product.y + row * y_stride + column;
  HWY_ALIGN float ragged[kRows][kLanes];
#pragma GCC unroll 24
  for (int at = 0; at < kRows * kVectors; ++at) {
    const int i = at / kVectors;
    const int j = at % kVectors;
    auto sum = sums[i][j];
    if (j == kVectors - 1 && last_lanes < kLanes) {
      hn::Store(sum, d, ragged[i]);
      continue;
    }
    float* const to = y + i * y_stride + j * kLanes;
    if (bias != nullptr) sum = hn::Add(sum, hn::LoadU(d, bias + j * kLanes));
    if (adds) sum = hn::Add(sum, hn::LoadU(d, to));
    hn::StoreU(sum, d, to);
  }
  constexpr int64_t kLast = (kVectors - 1) * kLanes;
  for (int i = 0; last_lanes < kLanes && i < kRows; ++i) {
    FinishRow(ragged[i], bias != nullptr ? bias + kLast : nullptr, adds, y + i * y_stride + kLast,
              last_lanes);
  }
}

template <int kRows = kTileRows, int kVectors = kTileVectors>
HWY_INLINE void MultiplyTileOf(int64_t rows, int64_t vectors, const PanelProduct& product,
                               int64_t row, int64_t column, Ahead& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return MultiplyTileOf<kRows - 1, kVectors>(rows, vectors, product, row, column, ahead);
    }
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return MultiplyTileOf<kRows, kVectors - 1>(kRows, vectors, product, row, column, ahead);
    }
  }
  MultiplyTile<kRows, kVectors>(product, row, column, ahead);
}

void MultiplyPanel(const PanelProduct& product) {
  const auto next = reinterpret_cast<uintptr_t>(product.next);
  Ahead ahead{next, next + product.next_bytes};
  // Tiles of about equal height: a last one of a single row would wait on its own sums.
  const int64_t tiles = (product.rows + kTileRows - 1) / kTileRows;
  const int64_t least_rows = product.rows / tiles;
  const int64_t taller_tiles = product.rows % tiles;
  for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
    const int64_t rows = least_rows + (tile < taller_tiles ? 1 : 0);
    for (int64_t column = 0; column < product.columns; column += kTileVectors * kLanes) {
      const int64_t vectors = (product.columns - column + kLanes - 1) / kLanes;
      MultiplyTileOf(rows, vectors, product, row, column, ahead);
    }
    row += rows;
  }
}

}  // namespace aliquot::ops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops::simd {

HWY_EXPORT(MultiplyPanel);

void MultiplyPanel(const PanelProduct& product) { HWY_DYNAMIC_DISPATCH(MultiplyPanel)(product); }

}  // namespace aliquot::ops::simd
#endif
