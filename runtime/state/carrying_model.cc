#include "runtime/state/carrying_model.h"

#include <algorithm>

#include "runtime/execute/model_state.h"
#include "runtime/graph/normalize.h"

namespace aliquot::internal {

absl::StatusOr<const CarryingModel*> CarryingModels::For(const ModelState& model,
                                                         const StatePairs& given) {
  const Lock lock(mutex_);
  for (const CarryingModel& made : made_) {
    if (given.empty() ? made.by_default : made.pairs == given) return &made;
  }
  StatePairs pairs = given.empty() ? FindPairs(model.graph, model.output_names) : given;
  if (pairs.empty()) {
    return Invalid("no output extends an input or continues one by its name: give the pairs");
  }
  ALIQUOT_ASSIGN_OR_RETURN(CarryingGraph graph,
                           MakeCarryingGraph(model.graph, model.output_names, pairs));
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph.graph));
  AddDefaultAttributes(graph.graph);
  CarryingModel made{std::move(graph), std::move(pairs), given.empty()};
  for (int i = 0; i < std::ssize(model.output_names); ++i) {
    if (std::ranges::count(made.carries, i, &Carry::output) > 0) continue;
    made.outputs.push_back(i);
    made.output_names.push_back(model.output_names[i]);
  }
  return &made_.emplace_back(std::move(made));
}

}  // namespace aliquot::internal
