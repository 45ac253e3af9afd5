// The loops of simd.h over planes of blocked images.
#include <algorithm>
#include <cstring>

#include "kernels/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/image.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// kCount outputs side by side whose windows have one size, so that their sums overlap in time.
// The processor's maximum may lose a NaN, but the sum does not. Only if that is NaN are the maxima
// found again, by comparison.
template <bool kAverage, int kCount, bool kCompares = false, typename D>
HWY_INLINE void PoolPixels(D d, const PoolPlane& plane, const float* x, const Taps& row,
                           const Taps* columns, float* y) {
  const int64_t lanes = plane.lanes;
  const int64_t spacing = kCount > 1 ? (columns[1].first - columns[0].first) * lanes : 0;
  const int64_t row_step = plane.row_dilation * plane.width * lanes;
  const int64_t column_step = plane.column_dilation * lanes;
  const int64_t width = columns[0].count;
  const int64_t corner = (row.first * plane.width + columns[0].first) * lanes;
  const auto add = [](auto a, auto b) HWY_ATTR {
    if constexpr (kCompares) return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
    return kAverage ? hn::Add(a, b) : hn::Max(a, b);
  };
  auto sum = hn::Zero(d);
  for (int64_t lane = 0; lane < lanes; lane += static_cast<int64_t>(hn::Lanes(d))) {
    auto r0 = hn::Set(d, kAverage ? 0 : -kInfinity), r1 = r0, r2 = r0, r3 = r0;
    for (int64_t i = 0; i < row.count; ++i) {
      for (int64_t j = 0; j < width; ++j) {
        const float* at = x + corner + lane + i * row_step + j * column_step;
        auto seen = hn::LoadU(d, at);
        r0 = add(r0, seen);
        if constexpr (kCount == 4) {
          const auto x1 = hn::LoadU(d, at + spacing), x2 = hn::LoadU(d, at + 2 * spacing);
          const auto x3 = hn::LoadU(d, at + 3 * spacing);
          r1 = add(r1, x1);
          r2 = add(r2, x2);
          r3 = add(r3, x3);
          seen = hn::Add(hn::Add(seen, x1), hn::Add(x2, x3));
        }
        sum = hn::Add(sum, seen);
      }
    }
    const auto store = [&](auto result, int index) HWY_ATTR {
      const auto divisor = static_cast<float>(row.divisor * columns[index].divisor);
      if constexpr (kAverage) result = hn::Mul(result, hn::Set(d, 1 / divisor));
      hn::StoreU(result, d, y + index * lanes + lane);
    };
    store(r0, 0);
    if constexpr (kCount == 4) {
      store(r1, 1);
      store(r2, 2);
      store(r3, 3);
    }
  }
  if constexpr (!kAverage && !kCompares) {
    if (HWY_LIKELY(hn::AllFalse(d, hn::IsNaN(sum)))) return;
    PoolPixels<false, kCount, true>(d, plane, x, row, columns, y);
  }
}

// A sum in float of more terms than this would drift.
constexpr int64_t kMaxFloatTerms = 512;

// One output, whose window is summed in runs that are added up in double.
template <typename D>
void AverageLargeWindow(D d, const PoolPlane& plane, const float* x, const Taps& row,
                        const Taps& column, float* y) {
  const int64_t lanes = plane.lanes;
  const auto width = static_cast<int64_t>(hn::Lanes(d));
  const auto divisor = static_cast<double>(row.divisor) * static_cast<double>(column.divisor);
  for (int64_t lane = 0; lane < lanes; lane += width) {
    double totals[kMaxLanes] = {};
    auto run = hn::Zero(d);
    int64_t terms = 0;
    const auto end_run = [&]() HWY_ATTR {
      float sums[kMaxLanes];
      hn::StoreU(run, d, sums);
      for (int64_t k = 0; k < width; ++k) totals[k] += sums[k];
      run = hn::Zero(d);
      terms = 0;
    };
    for (int64_t i = 0; i < row.count; ++i) {
      const int64_t first = (row.first + i * plane.row_dilation) * plane.width + column.first;
      for (int64_t j = 0; j < column.count; ++j) {
        run = hn::Add(run, hn::LoadU(d, x + (first + j * plane.column_dilation) * lanes + lane));
        if (++terms == kMaxFloatTerms) end_run();
      }
    }
    end_run();
    for (int64_t k = 0; k < width; ++k) y[lane + k] = static_cast<float>(totals[k] / divisor);
  }
}

template <bool kAverage, typename D>
void PoolRows(D d, PoolPlane plane, const float* x, float* y) {
  const auto are_alike = [](const Taps* four) {
    return four[0].count == four[1].count && four[0].count == four[2].count &&
           four[0].count == four[3].count &&
           four[1].first - four[0].first == four[2].first - four[1].first &&
           four[1].first - four[0].first == four[3].first - four[2].first;
  };
  for (const Taps row : plane.rows) {
    for (size_t column = 0; column < plane.columns.size();) {
      const Taps* columns = &plane.columns[column];
      const bool is_large = kAverage && row.count * columns->count > kMaxFloatTerms;
      const int count =
          !is_large && column + 4 <= plane.columns.size() && are_alike(columns) ? 4 : 1;
      if (is_large) {
        AverageLargeWindow(d, plane, x, row, *columns, y);
      } else if (count == 4) {
        PoolPixels<kAverage, 4>(d, plane, x, row, columns, y);
      } else {
        PoolPixels<kAverage, 1>(d, plane, x, row, columns, y);
      }
      column += count;
      y += count * plane.lanes;
    }
  }
}

// Calls `use` with the widest vector that is no wider than `lanes`.
template <typename Use>
HWY_INLINE void WithVector(int lanes, const Use& use) {
  if (lanes >= 16) return use(hn::CappedTag<float, 16>());
  if (lanes >= 8) return use(hn::CappedTag<float, 8>());
  use(hn::CappedTag<float, 4>());
}

void Pool(const PoolPlane& plane, const float* x, float* y) {
  WithVector(plane.lanes, [&](auto d) HWY_ATTR {
    plane.average ? PoolRows<true>(d, plane, x, y) : PoolRows<false>(d, plane, x, y);
  });
}

// For vectors as wide as a pixel: one permutation for each source.
template <typename D>
void PermuteLanes(D d, const LaneSource& source, bool first, float* y, int64_t pixels) {
  const hn::RebindToSigned<D> integers;
  const auto from = hn::LoadU(integers, source.from);
  const auto skipped = hn::RebindMask(d, hn::Lt(from, hn::Zero(integers)));
  const auto indices = hn::IndicesFromVec(d, hn::Max(from, hn::Zero(integers)));
  const float* x = source.plane;
  for (size_t at = 0; at < pixels * hn::Lanes(d); at += hn::Lanes(d)) {
    const auto given = hn::TableLookupLanes(hn::LoadU(d, x + at), indices);
    const auto kept = first ? hn::Zero(d) : hn::LoadU(d, y + at);
    hn::StoreU(hn::IfThenElse(skipped, kept, given), d, y + at);
  }
}

void GatherLanes(std::span<const LaneSource> sources, int lanes, float* y, int64_t pixels) {
  WithVector(lanes, [&](auto d) HWY_ATTR {
    if (static_cast<int>(hn::Lanes(d)) == lanes && !sources.empty()) {
      for (const LaneSource& each : sources) {
        PermuteLanes(d, each, &each == sources.data(), y, pixels);
      }
      return;
    }
    std::fill_n(y, pixels * lanes, 0.0f);
    for (const auto& [x, from] : sources) {
      for (int lane = 0; lane < lanes; ++lane) {
        if (from[lane] < 0) continue;
        for (int64_t at = 0; at < pixels * lanes; at += lanes) y[at + lane] = x[at + from[lane]];
      }
    }
  });
}

void Transpose(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
               int64_t columns) {
  const auto one_by_one = [=](int64_t row, int64_t row_end, int64_t first_column) {
    for (; row < row_end; ++row) {
      for (int64_t column = first_column; column < columns; ++column) {
        std::memcpy(y + column * y_stride + row, x + row * x_stride + column, sizeof(float));
      }
    }
  };
  int64_t row = 0;
#if HWY_TARGET != HWY_SCALAR
  // Squares of four, in bands of rows that fill a cache line of each output row.
  const hn::Full128<float> d;
  constexpr int64_t kBand = 16;
  while (row + 4 <= rows) {
    const int64_t band_end = std::min(row + kBand, rows / 4 * 4);
    int64_t column = 0;
    for (; column + 4 <= columns; column += 4) {
      for (int64_t top = row; top < band_end; top += 4) {
        const float* from = x + top * x_stride + column;
        float* to = y + column * y_stride + top;
        const auto r0 = hn::LoadU(d, from), r1 = hn::LoadU(d, from + x_stride);
        const auto r2 = hn::LoadU(d, from + 2 * x_stride), r3 = hn::LoadU(d, from + 3 * x_stride);
        const auto even_low = hn::InterleaveLower(d, r0, r2);
        const auto odd_low = hn::InterleaveLower(d, r1, r3);
        const auto even_high = hn::InterleaveUpper(d, r0, r2);
        const auto odd_high = hn::InterleaveUpper(d, r1, r3);
        hn::StoreU(hn::InterleaveLower(d, even_low, odd_low), d, to);
        hn::StoreU(hn::InterleaveUpper(d, even_low, odd_low), d, to + y_stride);
        hn::StoreU(hn::InterleaveLower(d, even_high, odd_high), d, to + 2 * y_stride);
        hn::StoreU(hn::InterleaveUpper(d, even_high, odd_high), d, to + 3 * y_stride);
      }
    }
    one_by_one(row, band_end, column);
    row = band_end;
  }
#endif
  one_by_one(row, rows, 0);
}

}  // namespace aliquot::ops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops::simd {

HWY_EXPORT(Pool);
HWY_EXPORT(GatherLanes);
HWY_EXPORT(Transpose);

void Pool(const PoolPlane& plane, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(Pool)(plane, x, y);
}

void GatherLanes(std::span<const LaneSource> sources, int lanes, float* y, int64_t pixels) {
  HWY_DYNAMIC_DISPATCH(GatherLanes)(sources, lanes, y, pixels);
}

void Transpose(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
               int64_t columns) {
  HWY_DYNAMIC_DISPATCH(Transpose)(x, x_stride, y, y_stride, rows, columns);
}

}  // namespace aliquot::ops::simd
#endif
