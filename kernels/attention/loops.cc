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

constexpr int64_t kLineFloats = 16;

// Each sum is a chain of its own, and each vector that is loaded serves several.
template <int kRows, int kLanes>
HWY_INLINE void ScoreBlockOfRows(const FewRows& p, const float* queries, int64_t row,
                                 int64_t lane) {
  const float* const rows = p.rows + row * p.stride;
  const float* const x = queries + lane * p.width;
  V sums[kRows][kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kLanes; ++i) sums[i / kLanes][i % kLanes] = hn::Zero(D());
  int64_t j = 0;
  for (; j + kWidth <= p.width; j += kWidth) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      if (j % kLineFloats == 0) __builtin_prefetch(p.next + (row + r) * p.stride + j, 0, 2);
      const V key = hn::LoadU(D(), rows + r * p.stride + j);
#pragma GCC unroll 4
      for (int i = 0; i < kLanes; ++i) {
        sums[r][i] = hn::MulAdd(hn::LoadU(D(), x + i * p.width + j), key, sums[r][i]);
      }
    }
  }
#pragma GCC unroll 16
  for (int at = 0; at < kRows * kLanes; ++at) {
    const int r = at / kLanes, i = at % kLanes;
    float sum = hn::GetLane(hn::SumOfLanes(D(), sums[r][i]));
    for (int64_t k = j; k < p.width; ++k) sum += x[i * p.width + k] * rows[r * p.stride + k];
    p.scores[(row + r) * p.score_stride + lane + i] = sum;
  }
}

// Does the lanes from `lane` on that fill whole blocks, and returns the first that is left.
template <int kLanes>
HWY_INLINE int64_t ScoreLanes(const FewRows& p, const float* queries, int64_t lane) {
  for (; lane + kLanes <= p.lanes; lane += kLanes) {
    int64_t row = 0;
    for (; row + 4 <= p.count; row += 4) ScoreBlockOfRows<4, kLanes>(p, queries, row, lane);
    for (; row < p.count; ++row) ScoreBlockOfRows<1, kLanes>(p, queries, row, lane);
  }
  return lane;
}

void ScoreRows(const FewRows& keys, const float* queries) {
  const FewRows p = keys;
  ScoreLanes<1>(p, queries, ScoreLanes<2>(p, queries, ScoreLanes<3>(p, queries, 0)));
}

// Does the columns from `column` on that fill whole blocks, and returns the first that is left.
template <int kVectors>
HWY_INLINE int64_t AddColumns(const FewRows& p, const float* weights, float* result,
                              int64_t column) {
  for (; column + kVectors * kWidth <= p.width; column += kVectors * kWidth) {
    const V keep = hn::Set(D(), weights[p.count * p.score_stride]);
    V sums[kVectors];
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j)
      sums[j] = hn::Mul(hn::LoadU(D(), result + column + j * kWidth), keep);
    for (int64_t row = 0; row < p.count; ++row) {
      const V weight = hn::Set(D(), weights[row * p.score_stride]);
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) {
        const int64_t at = row * p.stride + column + j * kWidth;
        if (j * kWidth % kLineFloats == 0) __builtin_prefetch(p.next + at, 0, 2);
        sums[j] = hn::MulAdd(weight, hn::LoadU(D(), p.rows + at), sums[j]);
      }
    }
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j) hn::StoreU(sums[j], D(), result + column + j * kWidth);
  }
  return column;
}

void AddRows(const FewRows& values, float* results) {
  const FewRows p = values;
  for (int64_t lane = 0; lane < p.lanes; ++lane) {
    const float* const weights = p.scores + lane;
    float* const result = results + lane * p.width;
    int64_t column = AddColumns<4>(p, weights, result, AddColumns<8>(p, weights, result, 0));
    for (column = AddColumns<1>(p, weights, result, column); column < p.width; ++column) {
      float sum = result[column] * weights[p.count * p.score_stride];
      for (int64_t row = 0; row < p.count; ++row) {
        sum += weights[row * p.score_stride] * p.rows[row * p.stride + column];
      }
      result[column] = sum;
    }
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
HWY_EXPORT(ScoreRows);
HWY_EXPORT(AddRows);
HWY_EXPORT(MaskAndCentre);

void Multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(Multiply)(product); }
void ScoreRows(const FewRows& keys, const float* queries) {
  HWY_DYNAMIC_DISPATCH(ScoreRows)(keys, queries);
}
void AddRows(const FewRows& values, float* results) {
  HWY_DYNAMIC_DISPATCH(AddRows)(values, results);
}
void MaskAndCentre(const ScoreBlock& block) { HWY_DYNAMIC_DISPATCH(MaskAndCentre)(block); }

}  // namespace aliquot::ops::attention::loops
#endif
