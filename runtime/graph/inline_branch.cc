#include "runtime/graph/inline_branch.h"

namespace aliquot::internal {
namespace {

// Brings the values of a body into another graph, each when it is first named.
struct BodyCopier {
  ValueId Map(ValueId id) {
    if (id == kNoValue) return id;
    if (ids[id] == kNoValue) {
      ids[id] = static_cast<ValueId>(graph.values.size());
      graph.values.push_back(body.values[id]);
    }
    return ids[id];
  }

  // Each gets the further control edges `after`.
  void CopyNodes(const std::vector<ValueId>& after = {}) {
    for (Node node : body.nodes) {
      for (auto* list : {&node.inputs, &node.outputs, &node.after}) {
        for (ValueId& id : *list) id = Map(id);
      }
      node.after.insert(node.after.end(), after.begin(), after.end());
      graph.nodes.push_back(std::move(node));
    }
  }

  const Graph& body;
  Graph& graph;
  std::vector<ValueId> ids = std::vector(body.values.size(), kNoValue);
};

}  // namespace

void InlineBranch(Graph& graph, size_t index, bool condition) {
  const Node choice = std::exchange(graph.nodes[index], {});
  const Graph& branch = *choice.bodies[condition ? 0 : 1];
  BodyCopier copier{branch, graph};
  for (size_t i = 0; i < branch.inputs.size(); ++i)
    copier.ids[branch.inputs[i].value] = choice.inputs[i + 1];
  std::vector<Node> copies;  // Of results that no node of the branch can make in their places.
  for (size_t i = 0; i < branch.outputs.size(); ++i) {
    const ValueId result = branch.outputs[i];
    if (choice.outputs[i] == kNoValue) continue;
    if (copier.ids[result] == kNoValue && !branch.values[result].constant) {
      copier.ids[result] = choice.outputs[i];
    } else {
      copies.push_back({"Identity", {copier.Map(result)}, {choice.outputs[i]}, {}, choice.name});
    }
  }
  copier.CopyNodes(choice.after);
  std::ranges::move(copies, std::back_inserter(graph.nodes));
}

void AppendBody(const Graph& body, Graph& graph) {
  BodyCopier copier{body, graph};
  for (size_t i = 0; i < body.inputs.size(); ++i) {
    const GraphInput& input = body.inputs[i];
    if (i == graph.inputs.size()) graph.inputs.emplace_back(input).value = copier.Map(input.value);
    copier.ids[input.value] = graph.inputs[i].value;
  }
  copier.CopyNodes();
  for (const ValueId output : body.outputs) graph.outputs.push_back(copier.Map(output));
}

}  // namespace aliquot::internal
