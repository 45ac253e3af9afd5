// What an op says through OpDef::band: which rows of its inputs a band of its output's rows needs.
// Rows are axis 2, which is an image's height, plain or blocked, and a signal's time. Of an
// image with its channels last, it is the width.
#pragma once

#include <functional>

#include "aliquot/runtime/kernel.h"
#include "ops/prepare/window.h"

namespace aliquot::internal {

struct RowRange {
  int64_t size() const { return std::max<int64_t>(end - begin, 0); }
  bool operator==(const RowRange&) const = default;

  int64_t begin = 0;
  int64_t end = 0;
};

// The node has been prepared, and has one output of rank 3 or more.
struct BandContext {
  static constexpr int kRowAxis = 2;
  enum class Use : uint8_t { kWhole, kSameRows, kWindow };

  bool has_input(size_t index) const {
    return index < node.inputs.size() && node.inputs[index] != kNoValue;
  }
  const Shape& input(size_t index) const { return graph.values[node.inputs[index]].type->shape; }
  const Shape& output() const { return graph.values[node.outputs[0]].type->shape; }

  // The rows of an input that these rows of the output need. They may reach past its ends.
  RowRange Needs(size_t input, RowRange rows) const;

  RowRange InWholeGrains(RowRange rows) const;  // Of the output. They too may reach past its ends.

  const Graph& graph;
  const Node& node;
  std::vector<Use> uses;  // One for each input.

  // For kWindow: output row y needs the rows from (y × stride - before) / factor to
  // (y × stride + after) / factor, rounded down.
  int64_t stride = 1, factor = 1, before = 0, after = 0;
  // Given such rows, the node makes more than was asked for, from row (first × factor) on.
  bool makes_more = false;
  // It makes its rows in groups of so many, and no band may part a group. The first group begins
  // `grain_shift` rows above the image.
  int64_t grain = 1, grain_shift = 0;
  // It multiplies each pixel by all of input 1, which tells what a row costs.
  bool multiplies = false;
  bool has_channels_last = false;  // Set it before BandSlidingWindow.
  // If not null, adapts a copy of the node to the rows that it is `given`: those that it `needs`,
  // as far as they exist.
  std::function<void(Graph&, Node&, RowRange needs, RowRange given)> fit;
};

}  // namespace aliquot::internal

namespace aliquot::ops {

using internal::BandContext;
using internal::RowRange;

// Rules for OpDef::band. Each returns whether the node can run by bands.
bool BandCoefficientWise(BandContext& at);
bool BandOfFirstInput(BandContext& at);  // Its rows stay as they are.
bool BandOfAllInputs(BandContext& at);
bool BandUnlessAlongRows(
    BandContext& at);                 // Every input, unless the attribute "axis" is the rows'.
bool BandUpsampled(BandContext& at);  // Each row becomes several.
// For an op with the attributes of window.h. `kernel` is as for SlidingWindow, and has an entry
// for each spatial axis unless the attributes give it.
bool BandSlidingWindow(BandContext& at, const Ints& kernel);
bool BandTransposedWindow(BandContext& at, const Ints& kernel);

}  // namespace aliquot::ops
