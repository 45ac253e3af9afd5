// Takes the bodies of If, Loop and Scan through the passes that run at load, and puts a branch in
// the place of its If once the condition is known.
#include <algorithm>

#include "ops/passes/type_table.h"
#include "runtime/compile/phases.h"
#include "runtime/execute/body.h"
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

// Takes the bodies out of the node. The constants that it captured are now theirs.
std::vector<Graph> TakeBodiesWithConstants(const Graph& graph, Node& node) {
  std::vector<Graph> bodies;
  for (const auto& body : std::exchange(node.bodies, {})) bodies.push_back(*body);
  const int64_t own = std::ssize(node.inputs) - node.attributes.Get<int64_t>("captured");
  for (int64_t i = std::ssize(node.inputs) - 1; i >= own; --i) {
    if (node.inputs[i] == kNoValue || !graph.values[node.inputs[i]].constant) continue;
    for (Graph& body : bodies) {
      const size_t input = body.inputs.size() - (node.inputs.size() - i);
      internal::BindInput(body, input, graph.values[node.inputs[i]].constant);
      body.inputs.erase(body.inputs.begin() + static_cast<ptrdiff_t>(input));
    }
    node.inputs.erase(node.inputs.begin() + i);
  }
  node.attributes.Set("captured", std::ssize(node.inputs) - own);
  return bodies;
}

// A body is told its weights and the types of its inputs, on which the lowerings depend.
absl::Status LowerBodiesOf(Graph& graph, size_t index, const TypeTable& types,
                           const ModelOptions& options) {
  Node& node = graph.nodes[index];
  ALIQUOT_RETURN_IF_ERROR(CheckBodies(node));
  for (auto& shared : node.bodies) {
    Graph body = *shared;
    ALIQUOT_RETURN_IF_ERROR(internal::SortAndPrune(body));
    shared = std::make_shared<const Graph>(std::move(body));
  }
  for (Graph& body : TakeBodiesWithConstants(graph, node)) {
    for (size_t i = 0; i < body.inputs.size(); ++i) {
      body.inputs[i].dtype = types.OfBodyInput(node, body, i).value_or(kUnknownType);
    }
    for (Value& value : body.values) {
      value.type.reset();
      if (value.constant) value.type = TensorType{value.constant.dtype(), value.constant.shape()};
    }
    ALIQUOT_RETURN_IF_ERROR(internal::RunPhase(Phase::kLower, body, options));
    node.bodies.push_back(std::make_shared<const Graph>(std::move(body)));
  }
  return node.op == "Scan" ? MoveScannedAxes(graph, index) : absl::OkStatus();
}

// Captured constants go into the bodies, to be folded and packed there. The weights then come out
// again, so that the outermost graph holds them all, and those that bodies share are merged.
absl::Status SimplifyBodiesOf(Graph& graph, Node& node, const ModelOptions& options) {
  constexpr size_t kLeastWeightBytes = 4096;
  std::vector<Graph> bodies = TakeBodiesWithConstants(graph, node);
  const int64_t own = std::ssize(node.inputs) - node.attributes.Get<int64_t>("captured");
  for (Graph& body : bodies) {
    ALIQUOT_RETURN_IF_ERROR(internal::Settle(body, options.threads));
    ALIQUOT_RETURN_IF_ERROR(internal::RunPhase(Phase::kSimplify, body, options));
  }
  for (Graph& body : bodies) {
    for (ValueId id = 0; id < std::ssize(body.values); ++id) {
      Value& value = body.values[id];
      if (value.constant.bytes() < kLeastWeightBytes) continue;
      node.inputs.push_back(graph.AddConstant(std::move(value.constant), value.name));
      const TensorType type = *(graph.values[node.inputs.back()].type = value.type);
      for (Graph& each : bodies)
        each.inputs.push_back({&each == &body ? id : each.AddValue(""), type.dtype});
    }
  }
  node.attributes.Set("captured", std::ssize(node.inputs) - own);
  for (Graph& body : bodies) node.bodies.push_back(std::make_shared<const Graph>(std::move(body)));
  return absl::OkStatus();
}

}  // namespace

absl::Status LowerBodies(Graph& graph, const ModelOptions& options) {
  if (NestsDeeperThan(graph, internal::kMaxNesting)) {
    return Invalid("bodies are nested past the limit of ", internal::kMaxNesting, " levels");
  }
  if (std::ranges::none_of(graph.nodes, HasBodies)) return absl::OkStatus();
  const TypeTable types(graph);
  for (size_t index = 0, count = graph.nodes.size(); index < count; ++index) {
    if (!HasBodies(graph.nodes[index])) continue;
    const absl::Status status = LowerBodiesOf(graph, index, types, options);
    ALIQUOT_RETURN_IF_ERROR(internal::AtNode(status, graph.nodes[index]));
  }
  return absl::OkStatus();
}

absl::Status SimplifyBodies(Graph& graph, const ModelOptions& options) {
  for (Node& node : graph.nodes) {
    if (HasBodies(node))
      ALIQUOT_RETURN_IF_ERROR(internal::AtNode(SimplifyBodiesOf(graph, node, options), node));
  }
  return absl::OkStatus();
}

absl::Status InlineDecidedBranches(Graph& graph, const ModelOptions& options) {
  // A branch may give the shapes that decide the next If.
  for (bool found = true; found;) {
    found = false;
    for (size_t index = 0, count = graph.nodes.size(); index < count; ++index) {
      if (graph.nodes[index].op != "If") continue;
      const std::span<const bool> condition =
          std::as_const(graph.values[graph.nodes[index].inputs[0]].constant).values<bool>();
      if (condition.size() != 1) continue;
      internal::InlineBranch(graph, index, condition[0]);
      found = true;
    }
    if (found) ALIQUOT_RETURN_IF_ERROR(internal::Settle(graph, options.threads));
  }
  return absl::OkStatus();
}

}  // namespace aliquot::ops::control
