// The order in which to run nodes that need one another, without recursion.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {

// Lists the `roots` and all that they need, each after its needs. `count_needs(node)` says how many
// a node has. `need(node, i)` gives one as a StatusOr<int>: a node below `nodes`, or a negative
// number for none. `cycle(node, i)` gives the error for a need that leads back to the node.
template <typename CountNeeds, typename Need, typename Cycle>
absl::StatusOr<std::vector<int>> DepthFirst(size_t nodes, std::span<const int> roots,
                                            CountNeeds count_needs, Need need, Cycle cycle) {
  enum Visit : uint8_t { kUnseen, kOpen, kDone };
  std::vector<Visit> visits(nodes, kUnseen);
  std::vector<int> order;
  std::vector<std::pair<int, size_t>> stack;  // A node, and the next of its needs.
  for (const int root : roots) {
    if (root >= 0 && visits[root] == kUnseen) stack.emplace_back(root, 0);
    while (!stack.empty()) {
      const int node = stack.back().first;
      const size_t next = stack.back().second++;
      visits[node] = kOpen;
      if (next == count_needs(node)) {
        visits[node] = kDone;
        order.push_back(node);
        stack.pop_back();
        continue;
      }
      ALIQUOT_ASSIGN_OR_RETURN(const int needed, need(node, next));
      if (needed < 0 || visits[needed] == kDone) continue;
      if (visits[needed] == kOpen) return cycle(node, next);
      stack.emplace_back(needed, 0);
    }
  }
  return order;
}

}  // namespace aliquot::internal
