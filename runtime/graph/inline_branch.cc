#include "runtime/graph/inline_branch.h"

#include <algorithm>

namespace aliquot::internal {

void InlineBranch(Graph& graph, size_t index, bool condition) {
  const Node choice = graph.nodes[index];
  const Graph& branch = *choice.bodies[condition ? 0 : 1];
  graph.nodes[index].outputs.clear();
  std::vector<ValueId> outer(branch.values.size(), kNoValue);
  for (size_t i = 0; i < branch.inputs.size(); ++i)
    outer[branch.inputs[i].value] = choice.inputs[i + 1];
  const auto map = [&](ValueId id) {
    if (id == kNoValue) return id;
    if (outer[id] == kNoValue) {
      outer[id] = static_cast<ValueId>(graph.values.size());
      graph.values.push_back(branch.values[id]);
    }
    return outer[id];
  };
  for (size_t i = 0; i < branch.outputs.size(); ++i) {
    const ValueId result = branch.outputs[i];
    if (choice.outputs[i] == kNoValue) continue;
    if (outer[result] == kNoValue && !branch.values[result].constant) {
      outer[result] = choice.outputs[i];
    } else {
      graph.nodes.push_back({"Identity", {map(result)}, {choice.outputs[i]}, {}, choice.name});
    }
  }
  for (Node node : branch.nodes) {
    for (auto* ids : {&node.inputs, &node.outputs, &node.after})
      std::ranges::transform(*ids, ids->begin(), map);
    node.after.insert(node.after.end(), choice.after.begin(), choice.after.end());
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace aliquot::internal
