// What the states of one model share.
#pragma once

#include <list>

#include "allocator/system/fork_safe_mutex.h"
#include "runtime/state/carry.h"

namespace aliquot::internal {

// For one set of pairs. Immutable.
struct CarryingModel : CarryingGraph {
  StatePairs pairs;
  bool by_default = false;   // Whether they are the ones that FindPairs gives.
  std::vector<int> outputs;  // Those that are not carried.
  std::vector<std::string> output_names;
  // A merged decoder is an If on this input, which is otherwise -1. The graph above is then its
  // branch for true, and `opening` the other, which reads no past.
  int switch_input = -1;
  CarryingGraph opening;
};

// Thread-safe. They stay as long as the model, whose plans refer to their graphs.
class CarryingModels {
 public:
  // Both must outlive it.
  CarryingModels(const Graph& graph, const std::vector<std::string>& output_names)
      : graph_(graph), output_names_(output_names) {}

  // With no pairs, the one for the default pairs.
  absl::StatusOr<const CarryingModel*> For(const StatePairs& pairs);

 private:
  const Graph& graph_;
  const std::vector<std::string>& output_names_;
  ForkSafeMutex mutex_;
  std::list<CarryingModel> made_ ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace aliquot::internal
