// How outputs are carried to the inputs of the next step, and the graph that a State runs for that.
#pragma once

#include "aliquot/runtime/state.h"

namespace aliquot::internal {

struct Carry {
  enum Kind : uint8_t {
    kGrows,     // The output is the end of the input with new rows after it, and is only those.
    kUpdated,   // The output is the input with some elements changed, and is written over it.
    kKept,      // The output is the input or an empty placeholder, and is left empty.
    kReplaced,  // Nothing is known of the output.
  };

  Kind kind = kReplaced;
  int input = -1;
  int output = -1;
  // The declared axes in the order in which they are stored; empty if that is their own. A cache
  // that grows has its rows first, and then its batch.
  Ints order;
  // Further outputs of a cache that grows, or -1: the shape that it has after a window has dropped
  // rows, and the row at which each sequence asks for its new ones to go.
  int shape_output = -1;
  int starts_output = -1;
  int64_t least_window = 0;  // While it has fewer rows than this, none has been dropped.
};

struct CarryingGraph {
  Graph graph;  // With the model's inputs and outputs in their places, and then further outputs.
  std::vector<Carry> carries;
};

// The pairs that State::Create takes by default, of a simplified graph.
StatePairs FindPairs(const Graph& graph, const std::vector<std::string>& output_names);

// Where a stored form differs from the declared one, a kReadPastOp and a Transpose restore that for
// the nodes that read it. Attention reads through them, and the Concat, so that none runs; any
// other reader gets a copy, as it would without a state. Fails on a pair that is plainly wrong.
absl::StatusOr<CarryingGraph> MakeCarryingGraph(Graph graph,
                                                const std::vector<std::string>& output_names,
                                                const StatePairs& pairs);

// For a graph that reads none of the state, and gives it to the steps of `later` in their form.
CarryingGraph MakeOpeningGraph(Graph graph, const CarryingGraph& later,
                               const std::vector<std::string>& output_names);

// The axis of an input, other than `positions`, that the declared shapes show to be the batch: the
// one named as another input's first, or else a free one that is the first or the only one. -1 if
// they do not tell.
int BatchAxis(const Graph& graph, int input, int positions);

Ints InverseOrder(const Ints& order);

// The axes of a shape, or their names, as a Transpose by `order` leaves them.
template <typename Axes>
Axes Reordered(const Axes& axes, const Ints& order) {
  Axes reordered = axes;
  if (axes.size() != order.size()) return reordered;
  for (size_t i = 0; i < order.size(); ++i) reordered[i] = axes[order[i]];
  return reordered;
}

}  // namespace aliquot::internal
