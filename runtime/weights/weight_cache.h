// Keeps packed graphs in a folder, one file each, and maps their weights read-only.
#pragma once

#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "runtime/weights/graph_image.h"

namespace aliquot::internal {

// Adds something that the passes at load depend on, such as the width of this CPU's vectors. Call
// it before main. `describe` is called for each model that uses a cache.
void RegisterPackingCondition(std::string (*describe)());

struct CacheRequest {
  std::string folder;
  std::string label;     // The file's name starts with it.
  std::string identity;  // Tells this graph from all others, but for what its sources hold.
};

// The graph from the cache. If that has none for these sources, this build and this CPU, `pack`
// makes it, while other processes and threads that want the same wait. Fails only if `pack` does:
// if the folder cannot be written, the graph stays in memory and `warnings` says why.
absl::StatusOr<PackedGraph> PackThroughCache(const CacheRequest& request,
                                             absl::FunctionRef<absl::StatusOr<PackedGraph>()> pack,
                                             std::vector<std::string>& warnings);

}  // namespace aliquot::internal
