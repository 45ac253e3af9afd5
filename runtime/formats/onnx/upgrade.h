// Rewrites the nodes of older ONNX opsets, so that kernels know only the newest form of each op.
#pragma once

#include <absl/status/status.h>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

inline constexpr int kNewestOpset = 29;

// Adds `node` of ONNX's own domain to the graph, with any nodes and constants that its newest form
// needs. An old attribute that has no counterpart stays on the node, and so is refused at load.
absl::Status AddUpgraded(Graph& graph, Node node, int opset);

}  // namespace aliquot::internal
