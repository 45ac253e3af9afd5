// Which nodes can run piece by piece, by what their ops declare.
//
// A tensor is always cut along its leading axis, the first that is longer than 1, since those
// pieces are runs of bytes: its samples, or at batch 1 its channels, heads or rows.
#pragma once

#include <optional>
#include <vector>

#include "ops/prepare/cuts.h"

namespace aliquot::ops::cut {

// Any share of the outputs follows from the same share of the inputs that are cut.
struct Rule {
  std::vector<int> input_axes;  // kWhole for an input that every piece reads.
  int64_t units = 0;            // It divides the size of every axis that is cut.
  // Each piece goes over all the weights, which pays only for enough rows. 0 if that is no matter.
  int64_t weighted_rows = 0;
  bool reshapes = false;     // A piece is a Reshape to its share of the output's shape.
  bool accumulates = false;  // The output is not cut: each piece adds to the one before it.
};

// Whether all its values have types and bytes, and it has no control edge: what any cut needs.
bool HasSizes(const Graph& graph, const Node& node);

// Absent unless every piece is provably independent of the others.
std::optional<Rule> RuleFor(const Graph& graph, const Node& node);

// For a node that can sum over pieces of its first input, as a convolution over its channels.
std::optional<Rule> AccumulatingRuleFor(const Graph& graph, const Node& node);

}  // namespace aliquot::ops::cut
