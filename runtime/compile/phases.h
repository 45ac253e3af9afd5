// Runs the registered passes.
#pragma once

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

}  // namespace aliquot::internal
