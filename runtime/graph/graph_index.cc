#include "runtime/graph/graph_index.h"

namespace aliquot::internal {

GraphIndex::GraphIndex(const Graph& graph)
    : producers_(graph.values.size(), -1),
      readers_(graph.values.size()),
      is_output_(graph.values.size()),
      is_awaited_(graph.values.size()) {
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    for (const ValueId value : node.inputs) {
      if (value != kNoValue) readers_[value].push_back(index);
    }
    for (const ValueId value : node.outputs) {
      if (value != kNoValue) producers_[value] = index;
    }
    for (const ValueId value : node.after) is_awaited_[value] = true;
  }
  for (const ValueId value : graph.outputs) is_output_[value] = true;
}

int GraphIndex::sole_reader(ValueId value) const {
  if (!Knows(value) || is_output_[value] || is_awaited_[value]) return -1;
  return readers_[value].size() == 1 ? readers_[value][0] : -1;
}

}  // namespace aliquot::internal
