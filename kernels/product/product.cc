// Cuts a product into slices of `b` that stay in the cache while many rows of `a` go past them.
#include "kernels/product/product.h"

#include <algorithm>
#include <utility>

#include "kernels/threads.h"

namespace aliquot::ops {
namespace {

constexpr int64_t kMaxBandRows = 288;
// From so many rows on, it pays to make a slice of a wide matrix dense first.
constexpr int64_t kLeastRowsToCopySlice = 24;
// One panel's rows are too short to keep an activation's loop busy.
constexpr int64_t kPanelsToActivate = 4;

using Slice = float[narrow::kMaxSliceDepth * kPanelWidth];

void ActivateRows(Activation activation, const simd::PanelProduct& done) {
  if (activation.function == Function::kNone) return;
  for (int64_t i = 0; i < done.rows; ++i) {
    float* const row = done.y + i * done.y_stride;
    simd::Activate(activation, row, row, done.columns);
  }
}

// The whole depth of some rows and columns of a product, without `b`.
simd::PanelProduct PartOf(const MatrixProduct& product, const float* a, const float* bias, float* y,
                          int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {.rows = std::min(rows, product.m - row),
          .depth = product.k,
          .columns = std::min(columns, product.n - column),
          .a = a + row * product.a.row,
          .a_stride = product.a.row,
          .y = y + row * product.y.row + column,
          .y_stride = product.y.row,
          .bias = bias != nullptr ? bias + column : nullptr,
          .adds = product.accumulates};
}

// `find(matrix, panel, first_row, slice, room)` points `slice.b` at floats, in `room` if need be.
template <typename Find>
void MultiplyBySlices(const MatrixProduct& product, const float* a, const float* bias, float* y,
                      const Find& find) {
  const int64_t rows = EvenPart(product.m, kMaxBandRows), depth = narrow::SliceDepth(product.k);
  const int64_t bands = CeilDiv(product.m, rows), panels = CeilDiv(product.n, kPanelWidth);
  const auto multiply = [&](int64_t begin, int64_t end) {
    alignas(64) Slice room;
    int64_t unactivated = 0;  // Panels.
    for (int64_t task = begin; task < end; ++task) {
      const int64_t panel = task % panels, matrix = task / panels / bands;
      simd::PanelProduct slice =
          PartOf(product, a + matrix * product.a.matrix, bias, y + matrix * product.y.matrix,
                 task / panels % bands * rows, rows, panel * kPanelWidth, kPanelWidth);
      for (int64_t first = 0; first < product.k; first += depth) {
        slice.depth = std::min(depth, product.k - first);
        find(matrix, panel, first, slice, room);
        simd::MultiplyPanel(slice);
        slice.a += slice.depth;
        slice.bias = nullptr;
        slice.adds = true;
      }
      if (++unactivated < kPanelsToActivate && panel + 1 < panels && task + 1 < end) continue;
      const int64_t earlier = (std::exchange(unactivated, 0) - 1) * kPanelWidth;
      slice.y -= earlier;
      slice.columns += earlier;
      ActivateRows(product.activation, slice);
    }
  };
  ParallelFor(product.batch * bands * panels, rows * product.k * kPanelWidth / 8, multiply);
}

// Points the slice at a copy whose rows are whole vectors.
void MakeDense(simd::PanelProduct& slice, float* dense) {
  const int64_t width = CeilTo(slice.columns, simd::kWidestVector);
  for (int64_t i = 0; i < slice.depth; ++i) {
    float* const row = dense + i * width;
    std::fill_n(row + width - simd::kWidestVector, simd::kWidestVector, 0.0f);
    std::copy_n(slice.b + i * slice.b_stride, slice.columns, row);
  }
  slice.b = dense;
  slice.b_stride = width;
}

}  // namespace

void MultiplyMatrices(const MatrixProduct& product, const float* a, const float* b,
                      const float* bias, float* y) {
  if (product.m == 0) return;
  const auto find = [&](int64_t matrix, int64_t panel, int64_t first, simd::PanelProduct& slice,
                        float* room) {
    slice.b = b + matrix * product.b.matrix + first * product.b.row + panel * kPanelWidth;
    slice.b_stride = product.b.row;
    const bool is_far_apart =
        slice.rows >= kLeastRowsToCopySlice && product.b.row > 2 * kPanelWidth;
    if (is_far_apart || slice.columns % simd::kWidestVector != 0) MakeDense(slice, room);
  };
  MultiplyBySlices(product, a, bias, y, find);
}

void MultiplyMatrices(const MatrixProduct& product, const float* a, const narrow::Panels& b,
                      const float* bias, float* y) {
  if (product.m == 0) return;
  if (product.m <= narrow::MostRowsToStream(b)) {
    const int64_t cost = product.k * kPanelWidth / 4;
    return ParallelFor(CeilDiv(product.n, kPanelWidth), cost, [&](int64_t begin, int64_t end) {
      const simd::PanelProduct part = PartOf(product, a, bias, y, 0, product.m, begin * kPanelWidth,
                                             (end - begin) * kPanelWidth);
      narrow::StreamPanels(b.From(begin), part);
      ActivateRows(product.activation, part);
    });
  }
  const auto find = [&](int64_t, int64_t panel, int64_t first, simd::PanelProduct& slice,
                        float* room) {
    const narrow::Panels from = b.From(panel);
    const std::byte* const codes = from.codes.data + b.BytesOfRows(first);
    const bool is_wide = b.codes.dtype == DType::kFloat32;
    if (!is_wide) narrow::WidenRows(from, first, first + slice.depth, room);
    slice.b = is_wide ? reinterpret_cast<const float*>(codes) : room;
    slice.b_stride = kPanelWidth;
    slice.next_bytes = b.BytesOfRows(slice.depth);
    slice.next = codes + slice.next_bytes;
  };
  MultiplyBySlices(product, a, bias, y, find);
}

}  // namespace aliquot::ops
