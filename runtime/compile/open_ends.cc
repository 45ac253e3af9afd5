#include "runtime/compile/open_ends.h"

#include <algorithm>

#include "runtime/compile/feed_form.h"
#include "runtime/compile/infer.h"
#include "runtime/graph/graph_index.h"
#include "runtime/graph/prepare.h"

namespace aliquot::internal {
namespace {

bool IsSmallEnoughToBind(const Value& value) {
  return value.type && value.type->shape.elements() <= kMaxBoundElements;
}

// For each value, whether it would fold if the small inputs were constants.
std::vector<bool> FollowFromSmallInputs(const Graph& graph) {
  std::vector<bool> follows(graph.values.size());
  for (const GraphInput& input : graph.inputs) {
    follows[input.value] = IsSmallEnoughToBind(graph.values[input.value]);
  }
  const auto is_known = [&](ValueId id) {
    return id == kNoValue || follows[id] || graph.values[id].constant;
  };
  for (const Node& node : graph.nodes) {
    if (!std::ranges::all_of(node.inputs, is_known) || !IsPure(node)) continue;
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) follows[output] = IsSmallEnoughToBind(graph.values[output]);
    }
  }
  return follows;
}

// The input that a node waits for, and those like it, as a Slice's ends are like its starts.
std::vector<ValueId> AwaitedBy(const Graph& graph, const Node& node, int first) {
  std::vector<ValueId> awaited = {node.inputs[first]};
  for (size_t i = first + 1; node.bodies.empty() && i < node.inputs.size(); ++i) {
    const ValueId value = node.inputs[i];
    if (value != kNoValue && !graph.values[value].constant &&
        graph.values[value].type == graph.values[awaited[0]].type) {
      awaited.push_back(value);
    }
  }
  return awaited;
}

}  // namespace

OpenEnds FindOpenEnds(const Graph& graph, const Context& context) {
  const auto is_typed = [&](ValueId id) { return id == kNoValue || graph.values[id].type; };
  const auto is_open = [&](const Node& node) {
    return !std::ranges::all_of(node.outputs, is_typed) &&
           std::ranges::all_of(node.inputs, is_typed);
  };
  OpenEnds ends;
  if (std::ranges::none_of(graph.nodes, is_open)) return ends;

  const GraphIndex index(graph);
  const std::vector<bool> follows = FollowFromSmallInputs(graph);
  std::vector<bool> wanted(graph.values.size());
  for (const Node& node : graph.nodes) {
    if (!is_open(node)) continue;
    const absl::StatusOr<PreparedNode> prepared = PreparedNode::Make(graph, node, context);
    const int awaited = prepared.ok() ? prepared->awaited : -1;
    if (awaited >= 0 && IsSmallEnoughToBind(graph.values[node.inputs[awaited]])) {
      for (const ValueId value : AwaitedBy(graph, node, awaited)) {
        follows[value] ? void(wanted[value] = true) : ends.values.push_back(value);
      }
    } else {
      std::ranges::copy_if(node.outputs, std::back_inserter(ends.values), [&](ValueId value) {
        return !is_typed(value) && !index.readers(value).empty();
      });
    }
  }
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_wanted = [&](ValueId id) { return id != kNoValue && wanted[id]; };
    if (std::ranges::none_of(node->outputs, is_wanted)) continue;
    for (const ValueId value : node->inputs) {
      if (value != kNoValue) wanted[value] = true;
    }
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    if (wanted[graph.inputs[i].value]) ends.inputs.push_back(i);
  }
  return ends;
}

}  // namespace aliquot::internal
