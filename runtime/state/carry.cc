#include "runtime/state/carry.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "aliquot/allocator/status.h"
#include "runtime/state/carried_state.h"
#include "runtime/state/lineage.h"

namespace aliquot::internal {
namespace {

int InputNamed(const Graph& graph, std::string_view name) {
  for (int i = 0; i < std::ssize(graph.inputs); ++i) {
    if (graph.values[graph.inputs[i].value].name == name) return i;
  }
  return -1;
}

// The input that an output continues by the habits of exporters, or -1.
int InputByHabit(const Graph& graph, const std::string& output) {
  constexpr std::pair<std::string_view, std::string_view> kAnywhere[] = {
      {"present", "past_key_values"},
      {"present", "past"},
      {"new_", ""},
      {"new_", "old_"},
      {"next_", ""},
      {"next_", "prev_"},
      {"updated_", ""},
      {"out_", "in_"},
      {"out_", ""},
      {"Y_", "initial_"},
      {"final_", "initial_"}};
  constexpr std::pair<std::string_view, std::string_view> kAtTheEnd[] = {
      {"_out", "_in"}, {"_out", ""}, {"_new", ""}, {"_next", ""}, {"n", "0"}, {"n", ""}, {"N", ""}};
  std::vector<std::string> guesses;
  for (const auto& [from, to] : kAnywhere) {
    if (const size_t at = output.find(from); at != std::string::npos) {
      guesses.push_back(std::string(output).replace(at, from.size(), to));
    }
  }
  for (const auto& [from, to] : kAtTheEnd) {
    if (output.ends_with(from)) {
      guesses.push_back(output.substr(0, output.size() - from.size()).append(to));
    }
  }
  for (const std::string& guess : guesses) {
    if (const int input = InputNamed(graph, guess); input >= 0) return input;
  }
  return -1;
}

// Feeds an input in another order of its axes, and returns the value that is then fed.
ValueId StoreInOrder(Graph& graph, GraphInput& input, const Ints& order) {
  const ValueId declared = input.value;
  const std::string name = graph.values[declared].name;
  graph.values[declared].name = name + "#declared";
  input.value = graph.AddValue(name);
  input.shape = Reordered(*input.shape, order);
  input.dim_names = Reordered(input.dim_names, order);
  graph.nodes.push_back({"Transpose",
                         {input.value},
                         {declared},
                         {{"perm", InverseOrder(order)}},
                         name + "#declared"});
  return input.value;
}

int AddOutput(Graph& graph, ValueId value) {
  graph.outputs.push_back(value);
  return static_cast<int>(graph.outputs.size()) - 1;
}

// The input becomes one with no elements, which stands for the past.
void StoreAsPast(Graph& graph, const Carry& carry) {
  GraphInput& input = graph.inputs[carry.input];
  const ValueId stored = StoreInOrder(graph, input, carry.order);
  const std::string name = graph.values[stored].name;
  graph.values[stored].name += "#joined";
  input.value = graph.AddValue(name);
  graph.nodes.push_back(
      {kReadPastOp, {input.value}, {stored}, {{kPartAttribute, carry.input}}, name + "#joined"});
}

// What the nodes between the joins and `value` make of the new rows alone.
ValueId NewRowsIn(ValueId value, const Lineage& lineage, const GraphIndex& index, Graph& graph,
                  std::map<ValueId, ValueId>& made) {
  if (made.contains(value)) return made[value];
  const int at = index.producer(value);
  Node node = graph.nodes[at];
  if (lineage.windows.contains(at)) return NewRowsIn(node.inputs[0], lineage, index, graph, made);
  if (lineage.joins.contains(at)) {
    node.inputs.erase(node.inputs.begin());
    if (node.inputs.size() == 1) return node.inputs[0];
  } else {
    for (ValueId& input :
         std::span(node.inputs).first(node.op == "Concat" ? node.inputs.size() : 1)) {
      input = NewRowsIn(input, lineage, index, graph, made);
    }
  }
  node.name += "#rows";
  for (ValueId& output : node.outputs) {
    if (output != kNoValue)
      output = made[output] = graph.AddValue(graph.values[output].name + "#rows");
  }
  graph.nodes.push_back(std::move(node));
  return made[value];
}

void OutputNewRows(Graph& graph, const Lineage& lineage, const GraphIndex& index,
                   const std::string& name, Carry& carry) {
  StoreAsPast(graph, carry);
  const ValueId whole = graph.outputs[carry.output];
  if (!lineage.windows.empty()) {
    carry.shape_output = AddOutput(graph, graph.AddNode("Shape", {whole}, {}, name + "#shape"));
    carry.least_window = lineage.least_window;
  }
  for (const int join : lineage.joins) {
    Node& extend = graph.nodes[join];
    if (extend.op == "Concat") continue;
    // It is a Concat as long as the sequences keep in step, which the state checks.
    carry.starts_output = AddOutput(graph, extend.inputs[2]);
    extend.op = "Concat";
    extend.inputs.resize(2);
    extend.attributes = {{"axis", 2}};
  }
  std::map<ValueId, ValueId> made;
  const ValueId rows = NewRowsIn(whole, lineage, index, graph, made);
  graph.outputs[carry.output] =
      graph.AddNode("Transpose", {rows}, {{"perm", carry.order}}, name + "#new");
}

Ints OrderOfPast(const Graph& graph, const Lineage& lineage) {
  Ints order(graph.inputs[lineage.input].shape->size());
  std::iota(order.begin(), order.end(), 0);
  for (const int axis : {BatchAxis(graph, lineage.input, lineage.axis), lineage.axis}) {
    std::ranges::stable_partition(order, [&](int64_t each) { return each == axis; });
  }
  return order;
}

void OutputUpdated(Graph& graph, const Lineage& lineage, Carry& carry) {
  if (carry.order.empty()) return;
  const ValueId stored = StoreInOrder(graph, graph.inputs[carry.input], carry.order);
  Node& transpose = graph.nodes[lineage.first_node];
  transpose.op = "Identity";
  transpose.inputs = {stored};
  transpose.attributes = {};
  graph.outputs[carry.output] = lineage.updated;
}

}  // namespace

int BatchAxis(const Graph& graph, int input, int positions) {
  const GraphInput& part = graph.inputs[input];
  if (!part.shape) return -1;
  std::vector<int> free_axes;
  for (int axis = 0; axis < part.shape->rank(); ++axis) {
    if (axis != positions && (*part.shape)[axis] == kAnyDim) free_axes.push_back(axis);
  }
  if (free_axes.size() == 1) return free_axes[0];
  for (const int axis : free_axes) {
    const auto starts_with_it = [&](const GraphInput& other) {
      return &other != &part && !other.dim_names.empty() && !other.dim_names[0].empty() &&
             axis < std::ssize(part.dim_names) && other.dim_names[0] == part.dim_names[axis];
    };
    if (axis == 0 || std::ranges::any_of(graph.inputs, starts_with_it)) return axis;
  }
  return -1;
}

Ints InverseOrder(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

StatePairs FindPairs(const Graph& graph, const std::vector<std::string>& output_names) {
  LineageTracer tracer(graph);
  StatePairs pairs;
  std::set<int> taken;
  for (const bool by_name : {true, false}) {
    for (size_t i = 0; i < output_names.size(); ++i) {
      if (pairs.contains(output_names[i])) continue;
      const int input =
          by_name ? InputByHabit(graph, output_names[i]) : tracer.Trace(graph.outputs[i]).input;
      if (input < 0 || !taken.insert(input).second) continue;
      pairs[output_names[i]] = graph.values[graph.inputs[input].value].name;
    }
  }
  return pairs;
}

absl::StatusOr<CarryingGraph> MakeCarryingGraph(Graph graph,
                                                const std::vector<std::string>& output_names,
                                                const StatePairs& pairs) {
  std::vector<Carry> carries;
  std::vector<Lineage> lineages;
  LineageTracer tracer(graph);
  for (const auto& [output, input] : pairs) {
    const auto found = std::ranges::find(output_names, output);
    if (found == output_names.end()) return Invalid("the model has no output '", output, "'");
    Carry carry{.input = InputNamed(graph, input),
                .output = static_cast<int>(found - output_names.begin())};
    if (carry.input < 0) return Invalid("the model has no input '", input, "'");
    if (std::ranges::count(carries, carry.input, &Carry::input) > 0) {
      return Invalid("two outputs are carried to the input '", input, "'");
    }
    Lineage& lineage = lineages.emplace_back(tracer.Trace(graph.outputs[carry.output]));
    if (lineage.input >= 0 && lineage.input != carry.input) {
      // A delay line hands one part on to another, but nothing hands on a cache that it extends.
      const std::string& other = graph.values[graph.inputs[lineage.input].value].name;
      if (lineage.kind != Carry::kKept &&
          std::ranges::count(pairs, other, &StatePairs::value_type::second) > 0) {
        return Invalid("the output '", output, "' continues the input '", other, "', not '", input,
                       "'");
      }
      lineage = {};
    }
    carry.kind = lineage.kind;
    carry.order = carry.kind == Carry::kGrows ? OrderOfPast(graph, lineage) : lineage.order;
    carries.push_back(std::move(carry));
  }
  for (size_t i = 0; i < carries.size(); ++i) {
    Carry& carry = carries[i];
    if (carry.kind == Carry::kGrows) {
      OutputNewRows(graph, lineages[i], tracer.index(), output_names[carry.output], carry);
    } else if (carry.kind == Carry::kUpdated) {
      OutputUpdated(graph, lineages[i], carry);
    } else if (carry.kind == Carry::kKept) {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor nothing, Tensor::Allocate(DType::kBool, {0}));
      graph.outputs[carry.output] =
          graph.AddConstant(std::move(nothing), output_names[carry.output]);
    }
  }
  return CarryingGraph{std::move(graph), std::move(carries)};
}

CarryingGraph MakeOpeningGraph(Graph graph, const CarryingGraph& later,
                               const std::vector<std::string>& output_names) {
  std::vector<Carry> carries;
  carries.reserve(later.carries.size());
  for (const Carry& carry : later.carries) {
    carries.push_back({carry.kind == Carry::kGrows ? Carry::kGrows : Carry::kReplaced, carry.input,
                       carry.output, carry.order});
    if (carry.order.empty()) continue;
    ValueId& output = graph.outputs[carry.output];
    output = graph.AddNode("Transpose", {output}, {{"perm", carry.order}},
                           output_names[carry.output] + "#new");
  }
  return {std::move(graph), std::move(carries)};
}

}  // namespace aliquot::internal
