// What inference did to a graph for one set of shapes, so that it can be done again for another,
// and all that the passes read of those shapes.
#pragma once

#include <deque>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "runtime/compile/size_facts.h"

namespace aliquot::internal {

struct Journal {
  // A node that gave values their types or their contents, as it was then. Passes may have removed
  // it since. The values keep their ids, so the entries can run in order on the final graph's.
  struct Entry {
    Node node;
    bool folded = false;
  };

  void Record(const Graph& graph, const Node& node, bool folded) {
    entries.push_back({node, folded});
    for (const ValueId value : node.inputs) Keep(graph, value);
  }
  // Holds on to the value's contents, if it has any, which pruning would drop.
  void Keep(const Graph& graph, ValueId value) {
    if (value != kNoValue && graph.values[value].constant) {
      constants.try_emplace(value, graph.values[value].constant);
    }
  }
  // Notes that a decision rests on all of a constant.
  void Pin(const Graph& graph, ValueId value) {
    Keep(graph, value);
    pinned.push_back(value);
  }

  std::deque<Entry> entries;
  absl::flat_hash_map<ValueId, Tensor> constants;
  std::vector<ValueId> pinned;
  SizeFacts facts;
  bool pins_all = false;  // A pass had the whole graph in view, and changed it.
};

}  // namespace aliquot::internal
