// The vector loops of attention, on the terms of kernels/simd.h. Outputs overlap no input.
#pragma once

#include "kernels/simd.h"

namespace aliquot::ops::attention::loops {

// c[i][j] = c[i][j] * keep[j] + the sum over k of a[i][k] * b[k][j]. Strides count elements.
struct Product {
  int64_t rows, depth, columns;
  const float* a;
  int64_t a_row_stride, a_depth_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  const float* keep = nullptr;  // Null to overwrite.
};
void Multiply(const Product& product);

// A block of keys or values, and a few queries that share it.
struct FewRows {
  int64_t lanes, count, width;
  const float* rows;
  int64_t stride;
  const float* next;  // As many rows at the same distances, which are fetched. They need not exist.
  float* scores;      // That of row r and query i is scores[r * score_stride + i].
  int64_t score_stride;
};
// Each score becomes the dot product of its row and its query. The queries are dense.
void ScoreRows(const FewRows& keys, const float* queries);
// Scales each query's result by its score in row `count`, and adds the rows times their scores.
void AddRows(const FewRows& values, float* results);

// Scores with a row for each key and a lane for each query. `lanes` is a multiple of
// simd::kMaxLanes, and at most 64.
struct ScoreBlock {
  int64_t keys, lanes;
  float* scores;            // With room for one more row.
  const uint64_t* allowed;  // For each key, a bit for each lane. Null if all are.
  bool keeps;  // A score that is not allowed becomes `fill`, or has it added if this is set.
  float fill;
  const float* bias;  // Null, or laid out as the scores.
  bool bias_first;
  float* top;  // The highest score of each lane so far.
};
// Masks the scores, raises `top` to them, and subtracts it from them. The further row gets the old
// top minus the new.
void MaskAndCentre(const ScoreBlock& block);

}  // namespace aliquot::ops::attention::loops
