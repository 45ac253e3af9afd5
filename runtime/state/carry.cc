#include "runtime/state/carry.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "aliquot/allocator/status.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::internal {
namespace {

// How an output follows from an input.
struct Lineage {
  Carry::Kind kind = Carry::kReplaced;
  int input = -1;
  int axis = 0;                // Along which it grows.
  bool windowed = false;       // Whether rows are dropped from its front.
  std::vector<ValueId> rows;   // What is added.
  ValueId starts = kNoValue;   // As Carry::starts_output.
  Ints order;                  // In which it is updated.
  ValueId updated = kNoValue;  // In that order.
  int first_node = -1;         // That reads the input's elements.
};

class LineageTracer {
 public:
  explicit LineageTracer(const Graph& graph) : graph_(graph), index_(graph) {}

  Lineage Trace(ValueId output) const {
    const Tensor& constant = graph_.values[BeforeIdentities(output)].constant;
    if (InputAt(output) >= 0 || (constant && constant.elements() == 0)) {
      return {Carry::kKept, InputAt(output)};
    }
    if (std::optional<Lineage> grows = TraceGrowth(output)) return *std::move(grows);
    return TraceUpdate(output).value_or(Lineage());
  }

 private:
  ValueId BeforeIdentities(ValueId value) const {
    while (index_.producer(value) >= 0 && graph_.nodes[index_.producer(value)].op == "Identity") {
      value = graph_.nodes[index_.producer(value)].inputs[0];
    }
    return value;
  }

  const Node* Maker(ValueId value, std::initializer_list<std::string_view> ops) const {
    const int at = index_.producer(BeforeIdentities(value));
    return at >= 0 && std::ranges::count(ops, graph_.nodes[at].op) > 0 ? &graph_.nodes[at]
                                                                       : nullptr;
  }

  int InputAt(ValueId value) const {
    const auto found =
        std::ranges::find(graph_.inputs, BeforeIdentities(value), &GraphInput::value);
    return found != graph_.inputs.end() && found->shape
               ? static_cast<int>(found - graph_.inputs.begin())
               : -1;
  }

  std::optional<int64_t> LoneInt(const Node& node, size_t input, int64_t if_absent) const {
    if (input >= node.inputs.size() || node.inputs[input] == kNoValue) return if_absent;
    const auto values = graph_.values[node.inputs[input]].constant.values<int64_t>();
    return values.size() == 1 ? std::optional(values[0]) : std::nullopt;
  }

  // Steps back over Slices that run to the end of one axis, and notes those axes.
  ValueId BeforeWindows(ValueId value, Ints& axes) const {
    while (const Node* slice = Maker(value, {"Slice"})) {
      const std::optional<int64_t> axis = LoneInt(*slice, 3, 0);
      if (!axis || LoneInt(*slice, 4, 1) != 1 ||
          LoneInt(*slice, 2, 0) < std::numeric_limits<int32_t>::max()) {
        break;
      }
      axes.push_back(*axis);
      value = slice->inputs[0];
    }
    return value;
  }

  std::optional<Lineage> TraceGrowth(ValueId output) const {
    const Node* cast = Maker(output, {"Cast"});
    if (cast != nullptr) output = cast->inputs[0];
    Ints axes;
    const Node* join = Maker(BeforeWindows(output, axes), {"Concat", "_ExtendCache"});
    if (join == nullptr || join->inputs.size() < 2) return std::nullopt;
    Lineage lineage{Carry::kGrows, InputAt(BeforeWindows(join->inputs[0], axes))};
    if (lineage.input < 0) return std::nullopt;
    const auto dtype = static_cast<int64_t>(graph_.inputs[lineage.input].dtype);
    if (cast != nullptr && cast->attributes.Get<int64_t>("to") != dtype) return std::nullopt;
    lineage.windowed = !axes.empty();
    if (join->op == "Concat") {
      lineage.rows.assign(join->inputs.begin() + 1, join->inputs.end());
    } else {
      lineage.rows = {join->inputs[1]};
      lineage.starts = join->inputs[2];
      lineage.first_node = static_cast<int>(join - graph_.nodes.data());
    }
    axes.push_back(join->op == "Concat" ? join->attributes.Get<int64_t>("axis") : 2);
    const Shape& shape = *graph_.inputs[lineage.input].shape;
    for (int64_t& axis : axes) axis += axis < 0 ? shape.rank() : 0;
    if (axes[0] < 0 || axes[0] >= shape.rank() || shape[axes[0]] != kAnyDim ||
        std::ranges::count(axes, axes[0]) != std::ssize(axes)) {
      return std::nullopt;
    }
    lineage.axis = static_cast<int>(axes[0]);
    return lineage;
  }

  // The one node that reads the elements of a value that is no output; -1 if there is not just one.
  int OnlyReader(ValueId value) const {
    std::vector<int> readers = index_.readers(value);
    std::erase_if(readers, [&](int node) { return graph_.nodes[node].op == "Shape"; });
    return readers.size() == 1 && !index_.is_output(value) ? readers[0] : -1;
  }

  // Scatters, perhaps between a Transpose and its inverse, which are all that see the old elements.
  std::optional<Lineage> TraceUpdate(ValueId output) const {
    const Node* back = Maker(output, {"Transpose"});
    Lineage lineage{.kind = Carry::kUpdated, .updated = back != nullptr ? back->inputs[0] : output};
    ValueId value = lineage.updated;
    while (const Node* scatter = Maker(value, {"ScatterND", "TensorScatter", "_ExtendCache"})) {
      value = scatter->inputs[0];
      lineage.first_node = OnlyReader(value);
      if (lineage.first_node < 0 || BeforeIdentities(value) != value) return std::nullopt;
    }
    if (lineage.first_node < 0) return std::nullopt;
    if (back != nullptr) {
      const Node* forth = Maker(value, {"Transpose"});
      if (forth == nullptr) return std::nullopt;
      value = forth->inputs[0];
      lineage.order = forth->attributes.Get<Ints>("perm");
      lineage.first_node = BeforeIdentities(value) == value ? OnlyReader(value) : -1;
    }
    lineage.input = InputAt(value);
    if (lineage.input < 0 || lineage.first_node < 0) return std::nullopt;
    if (back == nullptr) return lineage;
    Ints axes(graph_.inputs[lineage.input].shape->size());
    std::iota(axes.begin(), axes.end(), 0);
    const bool undone = !axes.empty() && std::ranges::is_permutation(lineage.order, axes) &&
                        InverseOrder(lineage.order) == back->attributes.Get<Ints>("perm");
    return undone ? std::optional(lineage) : std::nullopt;
  }

  const Graph& graph_;
  const GraphIndex index_;
};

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

void OutputNewRows(Graph& graph, const Lineage& lineage, const std::string& name, Carry& carry) {
  GraphInput& input = graph.inputs[carry.input];
  carry.order.resize(input.shape->size());
  std::iota(carry.order.begin(), carry.order.end(), 0);
  std::rotate(carry.order.begin(), carry.order.begin() + lineage.axis,
              carry.order.begin() + lineage.axis + 1);
  StoreInOrder(graph, input, carry.order);
  if (lineage.windowed) {
    carry.shape_output = AddOutput(
        graph, graph.AddNode("Shape", {graph.outputs[carry.output]}, {}, name + "#shape"));
  }
  if (lineage.starts != kNoValue) {
    // It is a Concat as long as the sequences keep in step, which the state checks.
    Node& extend = graph.nodes[lineage.first_node];
    extend.op = "Concat";
    extend.inputs.resize(2);
    extend.attributes = {{"axis", lineage.axis}};
    carry.starts_output = AddOutput(graph, lineage.starts);
  }
  const ValueId rows =
      lineage.rows.size() == 1
          ? lineage.rows[0]
          : graph.AddNode("Concat", lineage.rows, {{"axis", lineage.axis}}, name + "#rows");
  graph.outputs[carry.output] =
      graph.AddNode("Transpose", {rows}, {{"perm", carry.order}}, name + "#new");
}

void OutputUpdated(Graph& graph, const Lineage& lineage, Carry& carry) {
  carry.order = lineage.order;
  if (carry.order.empty()) return;
  const ValueId stored = StoreInOrder(graph, graph.inputs[carry.input], carry.order);
  Node& transpose = graph.nodes[lineage.first_node];
  transpose.op = "Identity";
  transpose.inputs = {stored};
  transpose.attributes = {};
  graph.outputs[carry.output] = lineage.updated;
}

}  // namespace

Ints InverseOrder(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  return inverse;
}

StatePairs FindPairs(const Graph& graph, const std::vector<std::string>& output_names) {
  const LineageTracer tracer(graph);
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
  const LineageTracer tracer(graph);
  for (const auto& [output, input] : pairs) {
    const auto found = std::ranges::find(output_names, output);
    if (found == output_names.end()) return Invalid("the model has no output '", output, "'");
    Carry carry{.input = InputNamed(graph, input),
                .output = static_cast<int>(found - output_names.begin())};
    if (carry.input < 0) return Invalid("the model has no input '", input, "'");
    if (std::ranges::count(carries, carry.input, &Carry::input) > 0) {
      return Invalid("two outputs are carried to the input '", input, "'");
    }
    const Lineage& lineage = lineages.emplace_back(tracer.Trace(graph.outputs[carry.output]));
    if (lineage.input >= 0 && lineage.input != carry.input) {
      return Invalid("the output '", output, "' continues the input '",
                     graph.values[graph.inputs[lineage.input].value].name, "', not '", input, "'");
    }
    carry.kind = lineage.kind;
    carries.push_back(std::move(carry));
  }
  for (size_t i = 0; i < carries.size(); ++i) {
    Carry& carry = carries[i];
    if (carry.kind == Carry::kGrows) {
      OutputNewRows(graph, lineages[i], output_names[carry.output], carry);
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
    StoreInOrder(graph, graph.inputs[carry.input], carry.order);
    ValueId& output = graph.outputs[carry.output];
    output = graph.AddNode("Transpose", {output}, {{"perm", carry.order}},
                           output_names[carry.output] + "#new");
  }
  return {std::move(graph), std::move(carries)};
}

}  // namespace aliquot::internal
