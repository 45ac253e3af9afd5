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
// The sums, one row of `b` and one element of `a` fill 29 of 32 registers, or 15 of 16.
constexpr int kTileVectors = kLanes == kWidestVector ? 4 : 2;
constexpr int kPanelVectors = kPanelWidth / kLanes;
constexpr int kPanelsForOneRow = kLanes == kWidestVector ? 6 : 1;  // Their sums fit the registers.
constexpr uintptr_t kLineBytes = 64;
constexpr uintptr_t kStreamLeadBytes = 1024;

// The addresses that are yet to be prefetched.
struct Ahead {
  uintptr_t next = 0;
  uintptr_t end = 0;
};

// It may point past any object.
HWY_INLINE void Fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
}

// Writes `count` sums to a row.
HWY_NOINLINE void FinishRow(const float* sums, const float* bias, bool adds, float* y,
                            int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float sum = bias != nullptr ? sums[i] + bias[i] : sums[i];
    y[i] = adds ? sum + y[i] : sum;
  }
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

// Adds the terms of `kDepth` rows of `b` to sums that lie in memory.
template <int kRows, int kDepth>
HWY_INLINE void AddTerms(const PanelProduct& product, int64_t first, float (*sums)[kPanelWidth]) {
  const Floats d;
  hn::Vec<Floats> left[kRows][kDepth];
#pragma GCC unroll 12
  for (int at = 0; at < kRows * kDepth; ++at) {
    const int i = at / kDepth, k = at % kDepth;
    left[i][k] = hn::Set(d, product.a[i * product.a_stride + first + k]);
  }
  const float* const b = product.b + first * kPanelWidth;
#pragma GCC unroll 8
  for (int64_t j = 0; j < kPanelWidth; j += kLanes) {
    // With one row the hardware keeps up by itself.
    if constexpr (kRows > 1) Fetch(reinterpret_cast<uintptr_t>(b + j * kDepth) + kStreamLeadBytes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      auto sum = hn::Load(d, sums[i] + j);
#pragma GCC unroll 2
      for (int k = 0; k < kDepth; ++k) {
        sum = hn::MulAdd(left[i][k], hn::LoadU(d, b + k * kPanelWidth + j), sum);
      }
      hn::Store(sum, d, sums[i] + j);
    }
  }
}

// A few rows wait on memory, which is half as fast again when it is read in order. Tiles that are
// narrower than the panel would go over it several times.
template <int kRows = kTileRows>
void StreamPanel(const PanelProduct& given) {
  if constexpr (kRows > 1) {
    if (given.rows < kRows) return StreamPanel<kRows - 1>(given);
  }
  const PanelProduct product = given;  // No store can alias a copy.
  HWY_ALIGN float sums[kRows][kPanelWidth] = {};
  int64_t done = 0;
  for (; done + 2 <= product.depth; done += 2) AddTerms<kRows, 2>(product, done, sums);
  if (done < product.depth) AddTerms<kRows, 1>(product, done, sums);
  for (int i = 0; i < kRows; ++i) {
    FinishRow(sums[i], product.bias, product.adds, product.y + i * product.y_stride,
              product.columns);
  }
}

// The hardware fetches each panel ahead by itself.
template <int kPanels = kPanelsForOneRow>
void MultiplyRowByPanels(const PanelProduct& product) {
  if constexpr (kPanels > 2) {
    if (product.columns < kPanels * kPanelWidth) return MultiplyRowByPanels<kPanels - 1>(product);
  }
  constexpr int kVectors = kPanels * kPanelVectors;
  const Floats d;
  hn::Vec<Floats> sums[kVectors];
#pragma GCC unroll 24
  for (auto& sum : sums) sum = hn::Zero(d);
  for (int64_t k = 0; k < product.depth; ++k) {
    const auto left = hn::Set(d, product.a[k]);
    const float* const b = product.b + k * product.b_stride;
#pragma GCC unroll 24
    for (int j = 0; j < kVectors; ++j) {
      const float* const panel = b + j / kPanelVectors * product.panel_stride;
      sums[j] = hn::MulAdd(left, hn::LoadU(d, panel + j % kPanelVectors * kLanes), sums[j]);
    }
  }
  HWY_ALIGN float row[kVectors * kLanes];
#pragma GCC unroll 24
  for (int j = 0; j < kVectors; ++j) hn::Store(sums[j], d, row + j * kLanes);
  FinishRow(row, product.bias, product.adds, product.y, product.columns);
}

// Intel's cores read several streams faster than one. AMD's do not, and are slower from the caches.
int64_t PanelsForOneRow() {
#if HWY_ARCH_X86
  if (__builtin_cpu_is("intel")) return kPanelsForOneRow;
#endif
  return 1;
}

void MultiplyPanel(const PanelProduct& product) {
  if constexpr (kPanelsForOneRow > 1) {
    if (product.columns > kPanelWidth) return MultiplyRowByPanels(product);
  }
  if constexpr (kTileVectors * kLanes < kPanelWidth) {
    if (product.rows <= kTileRows && product.columns == kPanelWidth &&
        product.b_stride == kPanelWidth) {
      return StreamPanel(product);
    }
  }
  Ahead ahead;
  if (product.next != nullptr) {
    ahead.next = reinterpret_cast<uintptr_t>(product.next);
    ahead.end = ahead.next + product.depth * kPanelWidth * sizeof(float);
  }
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
HWY_EXPORT(PanelsForOneRow);

void MultiplyPanel(const PanelProduct& product) { HWY_DYNAMIC_DISPATCH(MultiplyPanel)(product); }
int64_t PanelsForOneRow() { return HWY_DYNAMIC_DISPATCH(PanelsForOneRow)(); }

}  // namespace aliquot::ops::simd
#endif
