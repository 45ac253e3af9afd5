// Rewrites a set of nodes to run piece by piece, between Splits and Concats that copy nothing.
#pragma once

#include <map>
#include <span>

#include "ops/passes/cut/rules.h"

namespace aliquot::ops::cut {

// Any set of nodes gives the right result. It saves memory where a value is both made and read
// inside the set, since that value then never exists whole.
struct Cut {
  std::map<int, Rule> nodes;  // By index in the graph.
  int64_t units = 0;          // It divides the units of every rule.
  int64_t pieces = 0;         // At most `units`.
};

// The attribute in which one node of each cut describes it for people.
inline constexpr const char* kDescription = "_cut";

// Makes the piece of a node whose rule is `reshapes`.
void ReshapeTo(Graph& graph, Node& node, const Shape& shape);

// The cuts share no node. The result is yet to be settled.
Graph Apply(const Graph& graph, std::span<const Cut> cuts);

}  // namespace aliquot::ops::cut
