#include "runtime/graph/normalize.h"

#include <algorithm>
#include <set>

#include "runtime/graph/depth_first.h"
#include "runtime/graph/missing_ops.h"
#include "runtime/graph/prepare.h"

namespace aliquot::internal {
namespace {

constexpr int kNobody = -1;  // Producers that are not nodes.
constexpr int kGiven = -2;

absl::StatusOr<std::vector<int>> FindProducers(const Graph& graph) {
  std::vector<int> producers(graph.values.size(), kNobody);
  const auto check = [&](ValueId value) {
    if (value >= 0 && value < std::ssize(producers)) return absl::OkStatus();
    return Invalid("the graph has no value ", value);
  };
  const auto produce = [&](ValueId value, int producer) -> absl::Status {
    ALIQUOT_RETURN_IF_ERROR(check(value));
    if (std::exchange(producers[value], producer) == kNobody) return absl::OkStatus();
    return Invalid("'", graph.values[value].name, "' is defined twice");
  };
  for (size_t value = 0; value < producers.size(); ++value) {
    if (graph.values[value].constant) producers[value] = kGiven;
  }
  for (const GraphInput& input : graph.inputs)
    ALIQUOT_RETURN_IF_ERROR(produce(input.value, kGiven));
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    absl::Status status;
    for (const ValueId value : node.outputs) {
      if (value != kNoValue) status.Update(produce(value, index));
    }
    for (const ValueId value : node.inputs) {
      if (value != kNoValue) status.Update(check(value));
    }
    for (const ValueId value : node.after) status.Update(check(value));
    ALIQUOT_RETURN_IF_ERROR(AtNode(status, node));
  }
  for (const ValueId value : graph.outputs) ALIQUOT_RETURN_IF_ERROR(check(value));
  return producers;
}

// A node's inputs and then its control edges, as one list.
size_t CountNeeds(const Node& node) { return node.inputs.size() + node.after.size(); }
ValueId Need(const Node& node, size_t index) {
  return index < node.inputs.size() ? node.inputs[index] : node.after[index - node.inputs.size()];
}

// Lists the `roots` and the nodes that they need, each after its needs.
absl::StatusOr<std::vector<int>> NeedsFirst(const Graph& graph, const std::vector<int>& producers,
                                            const std::vector<int>& roots) {
  const auto name = [&](int node, size_t i) {
    return graph.values[Need(graph.nodes[node], i)].name;
  };
  return DepthFirst(
      graph.nodes.size(), roots, [&](int node) { return CountNeeds(graph.nodes[node]); },
      [&](int node, size_t i) -> absl::StatusOr<int> {
        const ValueId value = Need(graph.nodes[node], i);
        if (value == kNoValue) return kGiven;
        if (producers[value] != kNobody) return producers[value];
        return AtNode(Invalid("nothing produces '", name(node, i), "'"), graph.nodes[node]);
      },
      [&](int node, size_t i) {
        return AtNode(Invalid("the graph has a cycle through '", name(node, i), "'"),
                      graph.nodes[node]);
      });
}

void DropUnreadConstants(Graph& graph) {
  std::vector<bool> read(graph.values.size());
  for (Node& node : graph.nodes) {
    std::erase_if(node.after, [&](ValueId value) { return bool(graph.values[value].constant); });
    for (const ValueId value : node.inputs) {
      if (value != kNoValue) read[value] = true;
    }
  }
  for (const ValueId value : graph.outputs) read[value] = true;
  for (size_t value = 0; value < read.size(); ++value) {
    if (!read[value]) graph.values[value].constant.Reset();
  }
}

absl::Status CheckArity(const char* what, size_t count, Arity arity) {
  if (std::cmp_greater_equal(count, arity.min) && std::cmp_less_equal(count, arity.max)) {
    return absl::OkStatus();
  }
  const std::string range = arity.max == arity.min    ? ""
                            : arity.max == kUnbounded ? " or more"
                                                      : Text(" to ", arity.max);
  return Invalid("it has ", count, " ", what, ", where the op takes ", arity.min, range);
}

absl::Status CheckNode(const Node& node, const OpDef& op) {
  ALIQUOT_RETURN_IF_ERROR(CheckArity("inputs", node.inputs.size(), op.inputs));
  ALIQUOT_RETURN_IF_ERROR(CheckArity("outputs", node.outputs.size(), op.outputs));
  const size_t required = op.inputs.max == kUnbounded ? node.inputs.size() : op.inputs.min;
  for (size_t i = 0; i < required; ++i) {
    if (node.inputs[i] == kNoValue) return Invalid("input ", i, " is missing");
  }
  for (const std::string& name : op.required_attributes) {
    if (node.attributes.Find(name) == nullptr)
      return Invalid("it needs the attribute '", name, "'");
  }
  constexpr const char* kKinds[] = {
      "an integer",       "a float",          "a string", "a list of integers",
      "a list of floats", "a list of shapes", "a tensor"};
  for (const auto& [name, value] : node.attributes) {
    const Attribute* declared = op.attributes.Find(name);
    if (declared == nullptr && name.starts_with('_')) continue;
    if (declared == nullptr) return Unsupported("the attribute '", name, "' is not supported");
    if (declared->index() != value.index()) {
      return Invalid("the attribute '", name, "' is ", kKinds[value.index()], ", not ",
                     kKinds[declared->index()]);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SortAndPrune(Graph& graph) {
  if (graph.nodes.size() > kMaxNodes) {
    return Invalid("the graph has ", graph.nodes.size(), " nodes, past the limit of ", kMaxNodes);
  }
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<int> producers, FindProducers(graph));
  std::vector<int> roots;
  for (const ValueId output : graph.outputs) {
    if (producers[output] == kNobody) {
      return Invalid("nothing produces the output '", graph.values[output].name, "'");
    }
    if (producers[output] != kGiven) roots.push_back(producers[output]);
  }
  ALIQUOT_ASSIGN_OR_RETURN(std::vector<int> needed, NeedsFirst(graph, producers, roots));
  std::ranges::sort(needed);
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<int> order, NeedsFirst(graph, producers, needed));

  if (order.size() != graph.nodes.size() || order != needed) {
    std::vector<Node> nodes;
    nodes.reserve(order.size());
    for (const int index : order) nodes.push_back(std::move(graph.nodes[index]));
    graph.nodes = std::move(nodes);
  }
  DropUnreadConstants(graph);
  return absl::OkStatus();
}

void DropUnusedValues(Graph& graph) {
  const auto for_each_use = [&](const auto& visit) {
    for (Node& node : graph.nodes) {
      for (auto* values : {&node.inputs, &node.outputs, &node.after}) {
        for (ValueId& value : *values) {
          if (value != kNoValue) visit(value);
        }
      }
    }
    for (GraphInput& input : graph.inputs) visit(input.value);
    std::ranges::for_each(graph.outputs, visit);
  };
  std::vector<ValueId> renamed(graph.values.size(), kNoValue);
  for_each_use([&](ValueId value) { renamed[value] = 0; });
  std::vector<Value> used;
  used.reserve(std::ranges::count(renamed, 0));
  for (size_t value = 0; value < renamed.size(); ++value) {
    if (renamed[value] == kNoValue) continue;
    renamed[value] = static_cast<ValueId>(used.size());
    used.push_back(std::move(graph.values[value]));
  }
  for_each_use([&](ValueId& value) { value = renamed[value]; });
  graph.values = std::move(used);
}

void AddDefaultAttributes(Graph& graph) {
  for (Node& node : graph.nodes) {
    const OpDef* op = FindOp(node.op);
    if (op == nullptr) continue;
    for (const auto& [name, fallback] : op->attributes) {
      const Attribute* given = node.attributes.Find(name);
      if (given == nullptr && std::ranges::count(op->required_attributes, name) == 0) {
        node.attributes.Set(name, fallback);
      } else if (const auto* whole = std::get_if<int64_t>(given);
                 whole != nullptr && std::holds_alternative<float>(fallback)) {
        node.attributes.Set(name, static_cast<float>(*whole));
      }
    }
  }
}

absl::Status CheckNodes(const Graph& graph) {
  std::set<std::string> unknown;
  absl::Status first_fault;
  for (const Node& node : graph.nodes) {
    if (const OpDef* op = FindOp(node.op)) {
      if (first_fault.ok()) first_fault = AtNode(CheckNode(node, *op), node);
    } else {
      unknown.insert(node.op);
    }
  }
  ALIQUOT_RETURN_IF_ERROR(RefuseOps(unknown));
  return first_fault;
}

}  // namespace aliquot::internal
