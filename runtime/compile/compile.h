// From a settled graph, whose inputs have types, to a program.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/compile/program.h"
#include "runtime/graph/context.h"

namespace aliquot::internal {

// Orders the nodes, decides what they share and plans the arena, which may be past any limit. The
// search ends at the first plan within `free_bytes`.
absl::StatusOr<std::unique_ptr<Program>> Compile(Graph graph, const Context& context,
                                                 size_t free_bytes = 0);

// How large an arena may be, for a quicker plan.
struct Allowance {
  size_t uncut_bytes = 0;  // Up to here, nothing is cut.
  size_t free_bytes = 0;   // Up to here, no better offsets are sought.
};

// Decides the sharing and the offsets of a program whose instructions have changed, in the order
// that it has. Lone tensors get room to grow if the allowance has it. Gives the
// room of each region, or fails with kResourceExhausted if the program would have to be cut.
absl::StatusOr<std::vector<size_t>> PlaceAgain(Program& program, const ModelOptions& options,
                                               const Allowance& allowance);

// What a graph would need with all sharing on: how a pass judges a rewrite.
struct MemoryProfile {
  std::vector<int> order;           // Indices of the nodes.
  std::vector<int64_t> live_bytes;  // While each of those runs.
  int64_t peak_bytes = 0;
  int64_t arena_bytes = 0;  // Only if `plan` is asked for.
};
absl::StatusOr<MemoryProfile> ProfileMemory(const Graph& graph, const Context& context,
                                            bool plan = false);

// For a refusal. `holders` has a size and a name for each tensor that is live while `node` runs.
std::string DescribePeak(const Node& node, std::vector<std::pair<size_t, std::string>> holders);

}  // namespace aliquot::internal
