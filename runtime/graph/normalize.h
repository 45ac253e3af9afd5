// Brings a graph into the form that passes and the compiler rely on.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

inline constexpr size_t kMaxNodes = 2'000'000;
inline constexpr int kMaxNesting = 16;  // Of bodies within bodies.

// Checks the wiring, drops the nodes and constants that lead to no output, and puts each node after
// those it needs. An order that is valid already is kept; a node that comes too late moves to just
// before the first that needs it. Fails on a cycle, and past kMaxNodes.
absl::Status SortAndPrune(Graph& graph);

// Numbers anew the values that a pruned graph still uses, in their order, and drops the rest.
void DropUnusedValues(Graph& graph);

// Gives the nodes of registered ops their default attributes.
void AddDefaultAttributes(Graph& graph);

// Checks each node against its op's declaration. Names all the unknown ops at once.
absl::Status CheckNodes(const Graph& graph);

}  // namespace aliquot::internal
