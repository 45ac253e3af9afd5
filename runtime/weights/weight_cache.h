// Keeps packed graphs in a folder, one file each, and maps their weights read-only.
#pragma once

#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "aliquot/runtime/model.h"
#include "runtime/weights/graph_image.h"

namespace aliquot::internal {

// Adds something that the passes at load depend on, such as the width of this CPU's vectors. Call
// it before main. `describe` is called for each model that uses a cache.
void RegisterPackingCondition(std::string (*describe)());

// The graph from `options.cache_dir`. `identity` is a hash of all that it is made from, but for
// this build and the packing conditions. If the folder has no such graph, `pack` makes it, while
// other processes and threads that want the same wait. If it cannot be cached, as when `identity`
// is an error, it stays in memory and `warnings` says why; with a window of weights, that is a
// failure.
absl::StatusOr<PackedGraph> PackThroughCache(const ModelOptions& options,
                                             const absl::StatusOr<uint64_t>& identity,
                                             absl::FunctionRef<absl::StatusOr<PackedGraph>()> pack,
                                             std::vector<std::string>& warnings);

}  // namespace aliquot::internal
