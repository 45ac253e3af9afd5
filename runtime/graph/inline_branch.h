// Puts the nodes of a body into another graph, as one branch of an If in its place.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// The node at `index` is an If whose bodies fit it. It is left with no outputs, and the graph needs
// SortAndPrune.
void InlineBranch(Graph& graph, size_t index, bool condition);

// Adds a body's nodes and outputs to `graph`, and of its inputs those that `graph` lacks so far.
void AppendBody(const Graph& body, Graph& graph);

}  // namespace aliquot::internal
