// Reads a TensorFlow GraphDef.
//
//   Graph graph = *ImportGraphDef("step.pbtxt", {.feeds = {"x:0"}, .fetches = {"loss:0"}});
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/runtime/graph.h"

namespace aliquot {

// Tensors are named "node" or "node:index".
struct GraphDefOptions {
  // Tensors that the caller gives. Each becomes an input with exactly this name, and what would
  // have produced it is left out. Other placeholders become inputs with their nodes' names.
  std::vector<std::string> feeds;
  // The outputs, in order. If there are none: those of the nodes on which no other depends.
  std::vector<std::string> fetches;
};

// The file is text if its name ends in .pbtxt, and binary otherwise; either way it is below 2 GiB.
// Only the nodes that the fetches need are read, and all their unknown ops are named at once.
// Thread-safe.
absl::StatusOr<Graph> ImportGraphDef(const std::string& path, const GraphDefOptions& options = {});

}  // namespace aliquot
