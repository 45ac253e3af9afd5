// Orders in which a graph's nodes could run.
#pragma once

#include <vector>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// Distinct valid orders of a settled graph, as indices of its nodes: first its own, then depth
// first from the outputs, then always the ready node that frees the most. In each, a node that
// needs no other runs as late as it can, and nodes with side effects keep their order.
std::vector<std::vector<int>> CandidateOrders(const Graph& graph);

}  // namespace aliquot::internal
