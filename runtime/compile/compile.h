// From a settled graph, whose inputs have types, to a program.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "aliquot/runtime/model.h"
#include "runtime/compile/program.h"

namespace aliquot::internal {

// Orders the nodes, decides what they share and plans the arena. Fails with kResourceExhausted if
// the arena is past the memory limit. The search ends at the first plan within `free_bytes`.
absl::StatusOr<std::unique_ptr<Program>> Compile(Graph graph, const ModelOptions& options,
                                                 size_t free_bytes = 0);

// How large an arena may be, for a quicker plan.
struct Allowance {
  size_t uncut_bytes = 0;  // Up to here, nothing is cut.
  size_t free_bytes = 0;   // Up to here, no better offsets are sought.
};

// Decides the sharing and the offsets of a program whose instructions have changed, in the order
// that it has. With `spare_room`, lone tensors get room to grow if the allowance has it. Gives the
// room of each region, or fails with kResourceExhausted if the program would have to be cut.
absl::StatusOr<std::vector<size_t>> PlaceAgain(Program& program, const ModelOptions& options,
                                               const Allowance& allowance, bool spare_room);

// What a graph would need with all sharing on: how a pass judges a rewrite.
struct MemoryProfile {
  std::vector<int> order;           // Indices of the nodes.
  std::vector<int64_t> live_bytes;  // While each of those runs.
  int64_t peak_bytes = 0;
  int64_t arena_bytes = 0;  // Only if `plan` is asked for.
};
absl::StatusOr<MemoryProfile> ProfileMemory(const Graph& graph, int threads, bool plan = false);

// The error for a step that needs more than its limit. `holders` has a size and a name for each
// tensor that is live while `node` runs.
absl::Status PastMemoryLimit(size_t needed, size_t limit, const Node& node,
                             std::vector<std::pair<size_t, std::string>> holders);

}  // namespace aliquot::internal
