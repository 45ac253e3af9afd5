// Puts one branch of an If in its place.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// The node at `index` is an If whose bodies fit it. It is left with no outputs, and the graph needs
// SortAndPrune.
void InlineBranch(Graph& graph, size_t index, bool condition);

}  // namespace aliquot::internal
