// A tile of a few pixels by a few blocks stays in registers while the weights stream past it. Its
// pixels need not be in one row, so narrow images fill their tiles too.
#include "kernels/convolution/tile.h"

#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convolution/tile.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::simd::HWY_NAMESPACE::convolution {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kMaxLanes>;
using Vector = hn::Vec<Floats>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
// The sums, a vector of each block's weights and an element of the source fill the registers.
constexpr int kTileBlocks = ALIQUOT_TILE_VECTORS;
// With fewer blocks, the pixels' addresses are what fills them.
constexpr int TilePixels(int64_t blocks) { return blocks == kTileBlocks ? 6 : 8; }
// Pixels of one row at a known distance need only one address.
constexpr int kRowTilePixels = 14;
constexpr int kRowTileBlocks = kTileBlocks / 2;
constexpr int kDepthwiseTilePixels = 8;

// The next pixel of a patch.
struct Cursor {
  const float* x;  // Of its row.
  float* y;
  int64_t column = 0;

  HWY_INLINE void LeaveFinishedRow(const ConvolutionPatch& patch) {
    if (HWY_UNLIKELY(column == patch.columns)) *this = {x + patch.x_row_step, y + patch.y_row_step};
  }
};

// The two kinds of tile. Each takes its pixels from a cursor, and says where they lie.
template <int kCount>
class AnyPixels {
 public:
  static constexpr int kPixels = kCount;

  HWY_INLINE AnyPixels(const ConvolutionPatch& patch, Cursor& next) {
    Cursor at = next;
#pragma GCC unroll 8
    for (int i = 0; i < kPixels; ++i, ++at.column) {
      at.LeaveFinishedRow(patch);
      x_[i] = at.x + at.column * patch.x_column_step;
      y_[i] = at.y + at.column * kLanes;
    }
    next = at;
  }
  HWY_INLINE const float* x(int i, int64_t offset) const { return x_[i] + offset; }
  HWY_INLINE float* y(int i, int64_t offset) const { return y_[i] + offset; }

 private:
  const float* x_[kPixels];
  float* y_[kPixels];
};

template <int kColumnStep>
class RowOfPixels {
 public:
  static constexpr int kPixels = kRowTilePixels;

  HWY_INLINE RowOfPixels(const ConvolutionPatch& patch, Cursor& next) {
    next.LeaveFinishedRow(patch);
    x_ = next.x + next.column * kColumnStep;
    y_ = next.y + next.column * kLanes;
    next.column += kPixels;
  }
  HWY_INLINE const float* x(int i, int64_t offset) const { return &(x_ + offset)[i * kColumnStep]; }
  HWY_INLINE float* y(int i, int64_t offset) const { return &(y_ + offset)[i * kLanes]; }

 private:
  const float* x_;
  float* y_;
};

// It may point past any object.
HWY_INLINE void Prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
}

// The address from which to fetch as many weights as a run has; `otherwise` if none are left.
HWY_INLINE uintptr_t NextToFetch(const ConvolutionPatch& patch, UpcomingWeights& upcoming,
                                 const float* otherwise) {
  if (upcoming.next >= upcoming.end) return reinterpret_cast<uintptr_t>(otherwise);
  const uintptr_t address = upcoming.next + upcoming.block * patch.w_block_step * sizeof(float);
  if (++upcoming.block == upcoming.blocks) {
    upcoming.block = 0;
    upcoming.next += kLanes * kLanes * sizeof(float);
  }
  return address;
}

// NaN stays NaN. On x86, the maximum and the minimum give their second operand if either is NaN.
HWY_INLINE Vector Clip(Vector value, Vector least, Vector most) {
  if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3)
    return hn::Min(most, hn::Max(least, value));
  value = hn::IfThenElse(hn::Lt(value, least), least, value);
  return hn::IfThenElse(hn::Gt(value, most), most, value);
}

template <int kTerms, typename Pixels, int kBlocks>
HWY_NOINLINE void ConvolveTile(const ConvolutionPatch& patch, Cursor& next,
                               UpcomingWeights& upcoming) {
  const Floats d;
  const int64_t y_block_step = patch.y_block_step;
  constexpr int kPixels = Pixels::kPixels;
  const Pixels pixels(patch, next);
  Vector sums[kPixels][kBlocks];
#pragma GCC unroll 4
  for (int j = 0; j < kBlocks; ++j) {
    const Vector bias = patch.bias != nullptr ? hn::LoadU(d, patch.bias + j * kLanes) : hn::Zero(d);
#pragma GCC unroll 14
    for (int i = 0; i < kPixels; ++i) {
      sums[i][j] = bias;
      __builtin_prefetch(pixels.y(i, j * y_block_step));
    }
  }

  const int64_t w_block_step = patch.w_block_step;
  const uintptr_t tile_bytes = kPixels * patch.x_column_step * sizeof(float);
  for (const Displacement run : patch.runs) {
    const float* const w = patch.w + run.w;
    const uintptr_t fetched = kTerms > 1 ? NextToFetch(patch, upcoming, w) : 0;
#pragma GCC unroll 14
    for (int i = 0; i < (kTerms > 1 ? kPixels : 0); ++i) {
      Prefetch(reinterpret_cast<uintptr_t>(pixels.x(i, run.x)) + tile_bytes);
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < kTerms; ++k) {
      if constexpr (kTerms > 1) Prefetch(fetched + k * kLanes * sizeof(float));
      Vector weights[kBlocks];
#pragma GCC unroll 4
      for (int j = 0; j < kBlocks; ++j)
        weights[j] = hn::LoadU(d, w + j * w_block_step + k * kLanes);
#pragma GCC unroll 14
      for (int i = 0; i < kPixels; ++i) {
        const Vector element = hn::Set(d, pixels.x(i, run.x)[k]);
#pragma GCC unroll 4
        for (int j = 0; j < kBlocks; ++j) sums[i][j] = hn::MulAdd(element, weights[j], sums[i][j]);
      }
    }
  }

  if (patch.adds) {
#pragma GCC unroll 28
    for (int at = 0; at < kPixels * kBlocks; ++at) {
      Vector& sum = sums[at / kBlocks][at % kBlocks];
      sum = hn::Add(sum, hn::LoadU(d, pixels.y(at / kBlocks, at % kBlocks * y_block_step)));
    }
  }
  const Vector least = hn::Set(d, patch.least), most = hn::Set(d, patch.most);
#pragma GCC unroll 28
  for (int at = 0; at < kPixels * kBlocks; ++at) {
    hn::StoreU(Clip(sums[at / kBlocks][at % kBlocks], least, most), d,
               pixels.y(at / kBlocks, at % kBlocks * y_block_step));
  }
}

template <typename Pixels>
HWY_NOINLINE void DepthwiseTile(const ConvolutionPatch& patch, Cursor& next,
                                UpcomingWeights& /*upcoming*/) {
  const Floats d;
  constexpr int kPixels = Pixels::kPixels;
  const Pixels pixels(patch, next);
  for (int64_t block = 0; block < patch.blocks; ++block) {
    const int64_t x = block * patch.x_block_step, y = block * patch.y_block_step;
    const float* const w = patch.w + block * patch.w_block_step;
    const Vector bias =
        patch.bias != nullptr ? hn::LoadU(d, patch.bias + block * kLanes) : hn::Zero(d);
    Vector sums[kPixels];
#pragma GCC unroll 14
    for (int i = 0; i < kPixels; ++i) sums[i] = bias;
    for (const Displacement run : patch.runs) {
      const Vector weights = hn::LoadU(d, w + run.w);
#pragma GCC unroll 14
      for (int i = 0; i < kPixels; ++i) {
        sums[i] = hn::MulAdd(hn::LoadU(d, pixels.x(i, x + run.x)), weights, sums[i]);
      }
    }
    if (patch.adds) {
#pragma GCC unroll 14
      for (int i = 0; i < kPixels; ++i) sums[i] = hn::Add(sums[i], hn::LoadU(d, pixels.y(i, y)));
    }
    const Vector least = hn::Set(d, patch.least), most = hn::Set(d, patch.most);
#pragma GCC unroll 14
    for (int i = 0; i < kPixels; ++i) hn::StoreU(Clip(sums[i], least, most), d, pixels.y(i, y));
  }
}

using Tile = void (*)(const ConvolutionPatch&, Cursor&, UpcomingWeights&);

template <int kTerms, int kBlocks = kTileBlocks, int kPixels = TilePixels(kBlocks)>
HWY_INLINE Tile TileOf(int64_t blocks, int64_t pixels) {
  if constexpr (kBlocks > 1) {
    if (blocks < kBlocks) return TileOf<kTerms, kBlocks - 1>(blocks, pixels);
  }
  if constexpr (kPixels > 1) {
    if (pixels < kPixels) return TileOf<kTerms, kBlocks, kPixels - 1>(kBlocks, pixels);
  }
  return ConvolveTile<kTerms, AnyPixels<kPixels>, kBlocks>;
}

template <int kPixels = kDepthwiseTilePixels>
HWY_INLINE Tile DepthwiseTileOf(int64_t blocks, int64_t pixels) {
  if constexpr (kPixels > 1) {
    if (pixels < kPixels) return DepthwiseTileOf<kPixels - 1>(blocks, pixels);
  }
  return DepthwiseTile<AnyPixels<kPixels>>;
}

// Null if there is none for this patch.
template <int kBlocks = kRowTileBlocks>
Tile RowTileFor(const ConvolutionPatch& patch) {
  const int64_t step = patch.x_column_step;
  if (patch.depthwise) {
    return step == kLanes       ? DepthwiseTile<RowOfPixels<kLanes>>
           : step == 2 * kLanes ? DepthwiseTile<RowOfPixels<2 * kLanes>>
                                : nullptr;
  }
  if constexpr (kBlocks > 0) {
    if (patch.blocks != kBlocks) return RowTileFor<kBlocks - 1>(patch);
    if (patch.whole_blocks && step == kLanes) {
      return ConvolveTile<kLanes, RowOfPixels<kLanes>, kBlocks>;
    }
    if (!patch.whole_blocks && step == 1) return ConvolveTile<1, RowOfPixels<1>, kBlocks>;
    if (!patch.whole_blocks && step == 2) return ConvolveTile<1, RowOfPixels<2>, kBlocks>;
  }
  return nullptr;
}

void ConvolveByAnyTiles(const ConvolutionPatch& patch, UpcomingWeights& upcoming) {
  const auto tile_of = patch.depthwise      ? DepthwiseTileOf<>
                       : patch.whole_blocks ? TileOf<kLanes>
                                            : TileOf<1>;
  // Tiles of about equal size: a last one of a single pixel would wait on its own sums.
  const int64_t pixels = patch.rows * patch.columns;
  const int64_t most = patch.depthwise ? kDepthwiseTilePixels : TilePixels(patch.blocks);
  const int64_t tiles = (pixels + most - 1) / most;
  const Tile smaller = tile_of(patch.blocks, pixels / tiles);
  const Tile larger = tile_of(patch.blocks, pixels / tiles + 1);
  const int64_t larger_tiles = pixels % tiles;
  Cursor cursor{patch.x, patch.y};
  for (int64_t tile = 0; tile < tiles; ++tile) {
    (tile < larger_tiles ? larger : smaller)(patch, cursor, upcoming);
  }
}

void Convolve(const ConvolutionPatch& whole, UpcomingWeights& upcoming) {
  const Tile row_tile = RowTileFor(whole);
  if (row_tile == nullptr) return ConvolveByAnyTiles(whole, upcoming);
  ConvolutionPatch right = whole;
  if (whole.x_row_step == whole.columns * whole.x_column_step &&
      whole.y_row_step == whole.columns * kLanes) {
    right.columns *= std::exchange(right.rows, 1);
  }
  ConvolutionPatch left = right;
  left.columns -= left.columns % kRowTilePixels;
  Cursor cursor{left.x, left.y};
  for (int64_t tiles = left.rows * left.columns / kRowTilePixels; tiles > 0; --tiles) {
    row_tile(left, cursor, upcoming);
  }
  right.columns -= left.columns;
  if (right.columns == 0) return;
  right.x += left.columns * right.x_column_step;
  right.y += left.columns * kLanes;
  ConvolveByAnyTiles(right, upcoming);
}

}  // namespace aliquot::ops::simd::HWY_NAMESPACE::convolution

namespace aliquot::ops::simd::HWY_NAMESPACE {
using convolution::Convolve;
}  // namespace aliquot::ops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops::simd {

HWY_EXPORT(Convolve);

void Convolve(const ConvolutionPatch& patch, UpcomingWeights& upcoming) {
  HWY_DYNAMIC_DISPATCH(Convolve)(patch, upcoming);
}

}  // namespace aliquot::ops::simd
#endif
