// Cuts a product into blocks of `b` that stay in the cache while many rows of `a` go past them.
#include "ops/product/product.h"

#include <algorithm>

#include "kernels/product/tile.h"
#include "ops/prepare/support.h"

namespace aliquot::ops::dnn {
namespace {

constexpr int64_t kMaxBlockRows = 288;
constexpr int64_t kMaxBlockDepth = 256;
// From so many rows on, it pays to make a block of a wide matrix dense first.
constexpr int64_t kLeastRowsToCopyBlock = 24;

// Multiplies by a copy of the block, whose rows are whole vectors.
void MultiplyByDenseCopy(simd::PanelProduct block) {
  alignas(kAlignment) float dense[kMaxBlockDepth * simd::kPanelWidth];
  const int64_t width = RoundUp(block.columns, simd::kWidestVector);
  for (int64_t i = 0; i < block.depth; ++i) {
    float* const row = dense + i * width;
    std::fill_n(row + width - simd::kWidestVector, simd::kWidestVector, 0.0f);
    std::copy_n(block.b + i * block.b_stride, block.columns, row);
  }
  block.b = dense;
  block.b_stride = width;
  simd::MultiplyPanel(block);
}

}  // namespace

void MultiplyMatrices(const MatrixProduct& product, const float* a, const float* b,
                      const float* bias, float* y) {
  if (product.m == 0) return;
  const bool packed = product.panel_stride != 0;
  const int64_t rows = EvenPart(product.m, kMaxBlockRows);
  const int64_t depth = EvenPart(product.k, kMaxBlockDepth);
  const int64_t bands = CeilDiv(product.m, rows);
  const int64_t panels = CeilDiv(product.n, simd::kPanelWidth);
  const int64_t b_stride = packed ? simd::kPanelWidth : product.b.row;
  const int64_t most_panels = packed && product.m == 1 ? simd::PanelsForOneRow() : 1;

  const auto multiply = [&](int64_t matrix, int64_t row, int64_t panel, int64_t count) {
    const int64_t column = panel * simd::kPanelWidth;
    simd::PanelProduct block{.rows = std::min(rows, product.m - row),
                             .columns = std::min(count * simd::kPanelWidth, product.n - column),
                             .a_stride = product.a.row,
                             .b_stride = b_stride,
                             .panel_stride = product.panel_stride,
                             .y = y + matrix * product.y.matrix + row * product.y.row + column,
                             .y_stride = product.y.row};
    const float* const left = a + matrix * product.a.matrix + row * product.a.row;
    const float* const right =
        b + (packed ? panel * product.panel_stride : matrix * product.b.matrix + column);
    const bool copies =
        !packed && (block.columns % simd::kWidestVector != 0 ||
                    (block.rows >= kLeastRowsToCopyBlock && b_stride > 2 * simd::kPanelWidth));
    for (int64_t first = 0; first < product.k; first += depth) {
      block.depth = std::min(depth, product.k - first);
      block.a = left + first;
      block.b = right + first * b_stride;
      block.bias = first == 0 && bias != nullptr ? bias + column : nullptr;
      block.adds = first > 0 || product.accumulates;
      if (packed) block.next = block.b + block.depth * b_stride;
      copies ? MultiplyByDenseCopy(block) : simd::MultiplyPanel(block);
    }
    if (product.activation.function == Function::kNone) return;
    for (int64_t i = 0; i < block.rows; ++i) {
      float* const done = block.y + i * block.y_stride;
      simd::Activate(product.activation, done, done, block.columns);
    }
  };
  ParallelFor(product.batch * bands * panels, rows * product.k * simd::kPanelWidth / 8,
              [&](int64_t begin, int64_t end) {
                for (int64_t task = begin; task < end;) {
                  const int64_t panel = task % panels;
                  const int64_t whole = std::min(end - task, product.n / simd::kPanelWidth - panel);
                  const int64_t count = whole > 1 ? EvenPart(whole, most_panels) : 1;
                  multiply(task / panels / bands, task / panels % bands * rows, panel, count);
                  task += count;
                }
              });
}

}  // namespace aliquot::ops::dnn
