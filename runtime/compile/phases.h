// Runs the registered passes.
#pragma once

#include <set>

#include "aliquot/runtime/pass.h"

namespace aliquot::internal {

// Sorts, prunes, checks, infers types and folds constants: what happens between two passes.
absl::Status Settle(Graph& graph, int threads);

// Runs the phase's passes, and leaves the graph settled.
absl::Status RunPhase(Phase phase, Graph& graph, const ModelOptions& options);

// Whether every pass that sees shapes says so.
bool PassesHoldForOtherSizes();

// Those of kLower and kSimplify, in order.
std::string NamesOfLoadPasses();

// In the order in which they run.
std::vector<Pass> AllPasses();

using PassNames = std::set<std::string>;

// While it lives, the calling thread skips all other passes, in nested graphs too. `names` must
// outlive it.
class OnlyPasses {
 public:
  explicit OnlyPasses(const PassNames& names);
  ~OnlyPasses();
  OnlyPasses(const OnlyPasses&) = delete;
  OnlyPasses& operator=(const OnlyPasses&) = delete;

 private:
  const PassNames* const outer_;
};

}  // namespace aliquot::internal
