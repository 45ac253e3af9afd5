#include "runtime/state/carrying_model.h"

#include <algorithm>

#include "aliquot/runtime/kernel.h"
#include "runtime/graph/graph_index.h"
#include "runtime/graph/inline_branch.h"
#include "runtime/graph/normalize.h"

namespace aliquot::internal {
namespace {

// The input that chooses the branch, if the graph ends in an If; otherwise -1.
int SwitchOf(const Graph& graph) {
  if (graph.nodes.empty() || !FindOp(graph.nodes.back().op)->chooses_body) return -1;
  const auto input =
      std::ranges::find(graph.inputs, graph.nodes.back().inputs[0], &GraphInput::value);
  return input != graph.inputs.end() ? static_cast<int>(input - graph.inputs.begin()) : -1;
}

absl::StatusOr<Graph> BranchOf(Graph graph, bool condition) {
  InlineBranch(graph, graph.nodes.size() - 1, condition);
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
  return graph;
}

bool ReadsAnyOf(const Graph& graph, const StatePairs& pairs) {
  const GraphIndex index(graph);
  return std::ranges::any_of(graph.inputs, [&](const GraphInput& input) {
    return (!index.readers(input.value).empty() || index.is_output(input.value)) &&
           std::ranges::count(pairs, graph.values[input.value].name,
                              &StatePairs::value_type::second) > 0;
  });
}

// Each plan has a copy of the values, and of an export's, many were folded or merged at load.
void DropUnusedValues(Graph& graph) {
  std::vector<Value> used;
  std::vector<ValueId> new_ids(graph.values.size(), kNoValue);
  const auto renumber = [&](ValueId& id) {
    if (id == kNoValue) return;
    if (new_ids[id] == kNoValue) {
      new_ids[id] = static_cast<ValueId>(used.size());
      used.push_back(std::move(graph.values[id]));
    }
    id = new_ids[id];
  };
  for (GraphInput& input : graph.inputs) renumber(input.value);
  for (Node& node : graph.nodes) {
    for (auto* ids : {&node.inputs, &node.outputs, &node.after})
      std::ranges::for_each(*ids, renumber);
  }
  std::ranges::for_each(graph.outputs, renumber);
  graph.values = std::move(used);
}

absl::Status MakeRunnable(Graph& graph) {
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
  AddDefaultAttributes(graph);
  DropUnusedValues(graph);
  return absl::OkStatus();
}

absl::StatusOr<CarryingModel> MakeCarryingModel(const Graph& whole,
                                                const std::vector<std::string>& names,
                                                const StatePairs& given) {
  StatePairs pairs = given.empty() ? FindPairs(whole, names) : given;
  if (pairs.empty()) {
    return Invalid("no output extends an input or continues one by its name: give the pairs");
  }
  Graph later = whole, first;
  int switch_input = SwitchOf(whole);
  if (switch_input >= 0) {
    ALIQUOT_ASSIGN_OR_RETURN(first, BranchOf(whole, false));
    if (ReadsAnyOf(first, pairs)) switch_input = -1;
  }
  if (switch_input >= 0) {
    ALIQUOT_ASSIGN_OR_RETURN(later, BranchOf(std::move(later), true));
  }
  ALIQUOT_ASSIGN_OR_RETURN(CarryingGraph graph, MakeCarryingGraph(std::move(later), names, pairs));
  ALIQUOT_RETURN_IF_ERROR(MakeRunnable(graph.graph));
  CarryingModel made{std::move(graph), std::move(pairs), given.empty()};
  if (switch_input >= 0) {
    made.switch_input = switch_input;
    made.opening = MakeOpeningGraph(std::move(first), made, names);
    ALIQUOT_RETURN_IF_ERROR(MakeRunnable(made.opening.graph));
  }
  for (int i = 0; i < std::ssize(names); ++i) {
    if (std::ranges::count(made.carries, i, &Carry::output) > 0) continue;
    made.outputs.push_back(i);
    made.output_names.push_back(names[i]);
  }
  return made;
}

}  // namespace

absl::StatusOr<const CarryingModel*> CarryingModels::For(const StatePairs& pairs) {
  const Lock lock(mutex_);
  for (const CarryingModel& made : made_) {
    if (pairs.empty() ? made.by_default : made.pairs == pairs) return &made;
  }
  ALIQUOT_ASSIGN_OR_RETURN(CarryingModel made, MakeCarryingModel(graph_, output_names_, pairs));
  return &made_.emplace_back(std::move(made));
}

}  // namespace aliquot::internal
