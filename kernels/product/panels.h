// Weights that were packed for products, in the width in which they were stored.
#pragma once

#include "kernels/product/narrow.h"
#include "kernels/product/tile.h"
#include "kernels/sizes.h"

namespace aliquot::ops::narrow {

// The rows whose 4-bit codes share a 32-bit word, the first in its lowest bits.
inline constexpr int64_t kNibblesInWord = 8;

// A matrix as [panel, row, kPanelWidth], of floats of 32 or 16 bits, or else of integers of 8 or 4
// bits that stand for (code - zero) * scale. Its last panel is padded.
struct Panels {
  int64_t BytesOfRows(int64_t count) const {
    return count * kPanelWidth * static_cast<int64_t>(SizeOf(codes.dtype)) / (nibbles ? 2 : 1);
  }
  // The matrix from that panel on.
  Panels From(int64_t panel) const {
    Panels rest = *this;
    rest.codes.data += panel * BytesOfRows(rows);
    if (scales.data != nullptr) rest.scales = scales + panel * blocks * kPanelWidth;
    if (zeros.data != nullptr) rest.zeros = zeros + panel * blocks * kPanelWidth;
    return rest;
  }

  Codes codes;
  int64_t rows = 0;      // In each panel. They may be more than a product's depth.
  bool nibbles = false;  // The codes are uint8, and a row of a panel has a word for each column.
  // For integers: `block` rows share a row of the scales and of the zeros, which have `blocks`.
  int64_t block = 0;
  int64_t blocks = 0;
  Codes scales;  // 1 if null.
  Codes zeros;
  float zero = 0;  // If `zeros` is null.
  // Few rows go by nibbles as integers of 24 bits, or of 16 if that is allowed.
  bool allows_16_bits = false;
};

// Floats of every width are summed in slices of this depth, so that they give the same bits.
inline constexpr int64_t kMaxSliceDepth = 384;
constexpr int64_t SliceDepth(int64_t depth) { return EvenPart(depth, kMaxSliceDepth); }

// Writes the rows [begin, end) of the first panel as floats.
void WidenRows(const Panels& panels, int64_t begin, int64_t end, float* y);

// A product of few rows waits on memory. So it reads the codes once, in order, several panels at a
// time. `product` has at most MostRowsToStream rows, any number of columns, and no `b`.
int64_t MostRowsToStream(const Panels& panels);
void StreamPanels(const Panels& panels, const simd::PanelProduct& product);

}  // namespace aliquot::ops::narrow
