// The inner loop of convolutions that write blocked images.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/simd.h"

namespace aliquot::ops::simd {

// A distance in the source and one in the weights. All distances here are in elements.
struct Displacement {
  int64_t x = 0;
  int64_t w = 0;
};

// Weights that are needed next, and are fetched meanwhile: `blocks` ranges, as far apart as those
// in use. They need not exist. Convolve advances it.
struct UpcomingWeights {
  uintptr_t next = 0;
  uintptr_t end = 0;  // Of the first range.
  int64_t blocks = 0;
  int64_t block = 0;
};

// A rectangle of output pixels whose windows all have the same taps inside the source. A pixel is
// the sum, over each run and each of its terms, of an element of `x` times a vector of `w`. It is
// made in that order, from the bias, so it does not depend on the rectangle or on the number of
// blocks.
struct ConvolutionPatch {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t blocks = 0;                  // At most Target::tile_vectors, unless it is depthwise.
  std::span<const Displacement> runs;  // Where each starts.
  // Whether a run has a term for each channel of a block, which are neighbours in both operands. If
  // not, it has one term.
  bool whole_blocks = false;
  // A term is a vector of `x` times one of `w` instead, and each of any number of blocks has a
  // plane of the source to itself.
  bool depthwise = false;

  const float* x = nullptr;
  int64_t x_row_step = 0;  // From one output pixel's window to the next.
  int64_t x_column_step = 0;
  int64_t x_block_step = 0;  // If depthwise.
  const float* w = nullptr;
  int64_t w_block_step = 0;
  float* y = nullptr;
  int64_t y_row_step = 0;
  int64_t y_block_step = 0;

  const float* bias = nullptr;  // May be null.
  bool adds = false;            // To what y holds.
  float least = -kInfinity;     // The result is clipped to these. NaN stays NaN.
  float most = kInfinity;
};
void Convolve(const ConvolutionPatch& patch, UpcomingWeights& upcoming);

}  // namespace aliquot::ops::simd
