// Takes the bodies of If, Loop and Scan through the passes that run at load.
#include <algorithm>

#include <absl/functional/function_ref.h>

#include "ops/passes/type_table.h"
#include "runtime/compile/phases.h"
#include "runtime/graph/graph_index.h"
#include "runtime/graph/inline_branch.h"
#include "runtime/graph/normalize.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops::control {
namespace {

bool HasBodies(const Node& node) {
  return node.op == "If" || node.op == "Loop" || node.op == "Scan";
}

bool NestsDeeperThan(const Graph& graph, int levels) {
  for (const Node& node : graph.nodes) {
    for (const auto& body : node.bodies) {
      if (body && (levels == 0 || NestsDeeperThan(*body, levels - 1))) return true;
    }
  }
  return false;
}

// Everything after this may count on the bodies fitting the node.
absl::Status CheckBodies(const Node& node) {
  const bool is_if = node.op == "If";
  const size_t wanted = is_if ? 2 : 1;
  if (node.bodies.size() != wanted || std::ranges::count(node.bodies, nullptr) > 0) {
    return Invalid("it needs ", is_if ? "two branches" : "a body");
  }
  const int64_t given = std::ssize(node.inputs) - (is_if ? 1 : 0);
  const int64_t captured = node.attributes.Get<int64_t>("captured");
  if (captured < 0 || captured > given - (node.op == "Loop" ? 2 : 0))
    return Invalid("it has too few inputs");
  for (const auto& body : node.bodies) {
    if (std::ssize(body->inputs) != given) {
      return Invalid("its body has ", std::ssize(body->inputs) - captured, " inputs, but is given ",
                     given - captured);
    }
    if (is_if && body->outputs.size() != node.outputs.size()) {
      return Invalid("it has ", node.outputs.size(), " outputs, but a branch has ",
                     body->outputs.size());
    }
  }
  return absl::OkStatus();
}

// Leaves a Scan that goes along first axes, where a row is a run of bytes.
absl::Status MoveScannedAxes(Graph& graph, size_t index) {
  Node node = graph.nodes[index];
  const Ints inputs = node.attributes.Get<Ints>("scan_input_axes");
  const Ints outputs = node.attributes.Get<Ints>("scan_output_axes");
  const int64_t first_input =
      std::ssize(node.inputs) - node.attributes.Get<int64_t>("captured") - std::ssize(inputs);
  const int64_t first_output = std::ssize(node.bodies[0]->outputs) - std::ssize(outputs);
  if (first_input < 0 || first_output < 0) return Invalid("it has more axes than scanned tensors");
  for (size_t i = 0; i < inputs.size(); ++i) {
    ValueId& input = node.inputs[first_input + i];
    if (inputs[i] != 0)
      input = graph.AddNode("_MoveAxis", {input}, {{"from", inputs[i]}}, Text(node.name, "#in", i));
  }
  for (size_t i = 0; i < outputs.size() && first_output + i < node.outputs.size(); ++i) {
    ValueId& output = node.outputs[first_output + i];
    if (outputs[i] == 0 || output == kNoValue) continue;
    const std::string name = Text(node.name, "#out", i);
    const ValueId moved = std::exchange(output, graph.AddValue(name));
    graph.nodes.push_back({"_MoveAxis", {output}, {moved}, {{"to", outputs[i]}}, name});
  }
  node.attributes.Erase("scan_input_axes");
  node.attributes.Erase("scan_output_axes");
  graph.nodes[index] = std::move(node);
  return absl::OkStatus();
}

// Makes one graph of a node's bodies, so that a weight which both branches use is folded and packed
// once. The constants that they captured become its own, with any Transpose that was due on them.
absl::Status JoinBodies(const Graph& graph, const internal::GraphIndex& index, Node& node) {
  Graph joined;
  for (const auto& shared : node.bodies) {
    Graph body = *shared;
    ALIQUOT_RETURN_IF_ERROR(internal::SortAndPrune(body));
    internal::AppendBody(body, joined);
  }
  const int64_t own = std::ssize(node.inputs) - node.attributes.Get<int64_t>("captured");
  for (int64_t i = std::ssize(node.inputs) - 1; i >= own; --i) {
    if (node.inputs[i] == kNoValue) continue;
    const int producer = index.producer(node.inputs[i]);
    const Node* maker = producer >= 0 ? &graph.nodes[producer] : nullptr;
    const bool transposed = maker != nullptr && maker->op == "Transpose" &&
                            maker->inputs.size() == 1 && maker->after.empty();
    const ValueId source = transposed ? maker->inputs[0] : node.inputs[i];
    if (source == kNoValue || !graph.values[source].constant) continue;
    const auto input = joined.inputs.end() - (std::ssize(node.inputs) - i);
    if (transposed) {
      const ValueId weight = joined.AddConstant(graph.values[source].constant);
      joined.nodes.push_back({maker->op, {weight}, {input->value}, maker->attributes, maker->name});
    } else {
      joined.values[input->value].constant = graph.values[source].constant;
    }
    joined.inputs.erase(input);
    node.inputs.erase(node.inputs.begin() + i);
  }
  for (Value& value : joined.values) {
    value.type.reset();
    if (value.constant) value.type = TensorType{value.constant.dtype(), value.constant.shape()};
  }
  node.attributes.Set("captured", std::ssize(node.inputs) - own);
  node.bodies = {std::make_shared<const Graph>(std::move(joined))};
  return absl::OkStatus();
}

absl::Status PartBodies(const Graph& joined, Node& node) {
  const int64_t count = node.op == "If" ? 2 : 1;
  const int64_t outputs = std::ssize(joined.outputs) / count;
  for (int64_t i = 0; i < count; ++i) {
    Graph pruned = joined, body;
    pruned.outputs.assign(joined.outputs.begin() + i * outputs,
                          joined.outputs.begin() + (i + 1) * outputs);
    ALIQUOT_RETURN_IF_ERROR(internal::SortAndPrune(pruned));
    internal::AppendBody(pruned, body);
    node.bodies.push_back(std::make_shared<const Graph>(std::move(body)));
  }
  return absl::OkStatus();
}

// Calls `change` on the joined bodies of each node. By then the graph has let go of the constants
// that only they use, so that each can go as soon as it is folded.
absl::Status ChangeBodies(Graph& graph, absl::FunctionRef<absl::Status(Node&, Graph&)> change) {
  const internal::GraphIndex index(graph);
  for (Node& node : graph.nodes) {
    if (!HasBodies(node)) continue;
    ALIQUOT_RETURN_IF_ERROR(internal::AtNode(JoinBodies(graph, index, node), node));
  }
  ALIQUOT_RETURN_IF_ERROR(internal::SortAndPrune(graph));
  for (Node& node : graph.nodes) {
    if (!HasBodies(node)) continue;
    Graph joined = *node.bodies[0];
    node.bodies.clear();
    ALIQUOT_RETURN_IF_ERROR(internal::AtNode(change(node, joined), node));
    ALIQUOT_RETURN_IF_ERROR(internal::AtNode(PartBodies(joined, node), node));
  }
  return absl::OkStatus();
}

// So the outermost graph holds them all, and those that several nodes share are merged.
void CaptureWeights(Graph& graph, Node& node, Graph& body) {
  constexpr size_t kLeastWeightBytes = 4096;
  int64_t captured = node.attributes.Get<int64_t>("captured");
  for (ValueId id = 0; id < std::ssize(body.values); ++id) {
    Value& value = body.values[id];
    if (value.constant.bytes() < kLeastWeightBytes) continue;
    body.inputs.push_back({id, value.constant.dtype()});
    node.inputs.push_back(graph.AddConstant(std::move(value.constant), value.name));
    graph.values.back().type = value.type;
    ++captured;
  }
  node.attributes.Set("captured", captured);
}

}  // namespace

absl::Status LowerBodies(internal::PassInput& input) {
  Graph& graph = input.graph();
  if (NestsDeeperThan(graph, internal::kMaxNesting)) {
    return Invalid("bodies are nested past the limit of ", internal::kMaxNesting, " levels");
  }
  if (std::ranges::none_of(graph.nodes, HasBodies)) return absl::OkStatus();
  for (const Node& node : graph.nodes) {
    if (HasBodies(node)) ALIQUOT_RETURN_IF_ERROR(internal::AtNode(CheckBodies(node), node));
  }
  // The lowerings depend on the types of a body's inputs.
  const TypeTable types(graph);
  ALIQUOT_RETURN_IF_ERROR(ChangeBodies(graph, [&](Node& node, Graph& body) {
    for (size_t i = 0; i < body.inputs.size(); ++i) {
      body.inputs[i].dtype = types.OfBodyInput(node, body, i).value_or(kUnknownType);
    }
    return internal::RunPhase(Phase::kLower, body, input.context());
  }));
  for (size_t index = 0, count = graph.nodes.size(); index < count; ++index) {
    if (graph.nodes[index].op != "Scan") continue;
    const absl::Status status = MoveScannedAxes(graph, index);
    ALIQUOT_RETURN_IF_ERROR(internal::AtNode(status, graph.nodes[index]));
  }
  return absl::OkStatus();
}

absl::Status SimplifyBodies(internal::PassInput& input) {
  Graph& graph = input.graph();
  if (std::ranges::none_of(graph.nodes, HasBodies)) return absl::OkStatus();
  return ChangeBodies(graph, [&](Node& node, Graph& body) -> absl::Status {
    ALIQUOT_RETURN_IF_ERROR(internal::Settle(body, input.context()));
    ALIQUOT_RETURN_IF_ERROR(internal::RunPhase(Phase::kSimplify, body, input.context()));
    CaptureWeights(graph, node, body);
    return absl::OkStatus();
  });
}

}  // namespace aliquot::ops::control
