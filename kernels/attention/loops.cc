#include "kernels/attention/loops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention/loops.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::attention::loops::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using D = hn::CappedTag<float, simd::kMaxLanes>;
using V = hn::Vec<D>;
constexpr auto kWidth = static_cast<int64_t>(hn::MaxLanes(D()));

// A block of the product, whose sums stay in registers.
template <int kRows, int kVectors>
HWY_INLINE void MultiplyBlock(const Product& p, int64_t row, int64_t column) {
  V sums[kRows][kVectors];
  float* const c = p.c + row * p.c_stride + column;
#pragma GCC unroll 4
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = p.keep == nullptr ? hn::Zero(D())
                                     : hn::Mul(hn::LoadU(D(), c + i * p.c_stride + j * kWidth),
                                               hn::LoadU(D(), p.keep + column + j * kWidth));
    }
  }
  const float* const a = p.a + row * p.a_row_stride;
  for (int64_t k = 0; k < p.depth; ++k) {
    const float* const b = p.b + k * p.b_stride + column;
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const V factor = hn::Set(D(), a[i * p.a_row_stride + k * p.a_depth_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = hn::MulAdd(factor, hn::LoadU(D(), b + j * kWidth), sums[i][j]);
      }
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) hn::StoreU(sums[i][j], D(), c + i * p.c_stride + j * kWidth);
  }
}

// Does the columns from `column` on that fill whole blocks, and returns the first that is left.
template <int kVectors>
HWY_INLINE int64_t MultiplyColumns(const Product& p, int64_t column) {
  for (; column + kVectors * kWidth <= p.columns; column += kVectors * kWidth) {
    int64_t row = 0;
    for (; row + 4 <= p.rows; row += 4) MultiplyBlock<4, kVectors>(p, row, column);
    for (; row < p.rows; ++row) MultiplyBlock<1, kVectors>(p, row, column);
  }
  return column;
}

void Multiply(const Product& product) {
  const Product p = product;  // No store can alias a copy.
  // As many as 32 registers allow, or 16.
  int64_t column = MultiplyColumns<kWidth == simd::kMaxLanes ? 4 : 3>(p, 0);
  column = MultiplyColumns<1>(p, MultiplyColumns<2>(p, column));
  for (; column < p.columns; ++column) {
    for (int64_t row = 0; row < p.rows; ++row) {
      float& c = p.c[row * p.c_stride + column];
      float sum = p.keep == nullptr ? 0 : c * p.keep[column];
      for (int64_t k = 0; k < p.depth; ++k) {
        sum += p.a[row * p.a_row_stride + k * p.a_depth_stride] * p.b[k * p.b_stride + column];
      }
      c = sum;
    }
  }
}

void Dot(const RowDots& dots) {
  const RowDots p = dots;
  for (int64_t i = 0; i < p.count; ++i) {
    const float* const row = p.rows + i * p.row_stride;
    V sums = hn::Zero(D());
    int64_t j = 0;
    for (; j + kWidth <= p.width; j += kWidth) {
      sums = hn::MulAdd(hn::LoadU(D(), p.x + j), hn::LoadU(D(), row + j), sums);
    }
    float sum = hn::GetLane(hn::SumOfLanes(D(), sums));
    for (; j < p.width; ++j) sum += p.x[j] * row[j];
    p.y[i * p.y_stride] = sum;
  }
}

void MaskAndCentre(const ScoreBlock& block) {
  const ScoreBlock p = block;
  for (int64_t lane = 0; lane < p.lanes; lane += kWidth) {
    const V old_top = hn::LoadU(D(), p.top + lane);
    V top = old_top;
    for (int64_t key = 0, at = lane; key < p.keys; ++key, at += p.lanes) {
      V score = hn::LoadU(D(), p.scores + at);
      if (p.bias != nullptr && p.bias_first) score = hn::Add(score, hn::LoadU(D(), p.bias + at));
      if (p.allowed != nullptr) {
        const uint64_t bits = p.allowed[key] >> lane;
        score =
            hn::IfThenElse(hn::LoadMaskBits(D(), reinterpret_cast<const uint8_t*>(&bits)), score,
                           hn::Add(p.keeps ? score : hn::Zero(D()), hn::Set(D(), p.fill)));
      }
      if (p.bias != nullptr && !p.bias_first) score = hn::Add(score, hn::LoadU(D(), p.bias + at));
      top = hn::Max(top, score);
      hn::StoreU(score, D(), p.scores + at);
    }
    hn::StoreU(top, D(), p.top + lane);
    hn::StoreU(old_top, D(), p.scores + p.keys * p.lanes + lane);
    for (int64_t key = 0, at = lane; key <= p.keys; ++key, at += p.lanes) {
      hn::StoreU(hn::Sub(hn::LoadU(D(), p.scores + at), top), D(), p.scores + at);
    }
  }
}

}  // namespace aliquot::ops::attention::loops::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops::attention::loops {

HWY_EXPORT(Multiply);
HWY_EXPORT(Dot);
HWY_EXPORT(MaskAndCentre);

void Multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(Multiply)(product); }
void Dot(const RowDots& dots) { HWY_DYNAMIC_DISPATCH(Dot)(dots); }
void MaskAndCentre(const ScoreBlock& block) { HWY_DYNAMIC_DISPATCH(MaskAndCentre)(block); }

}  // namespace aliquot::ops::attention::loops
#endif
