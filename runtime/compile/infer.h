// Shape inference and constant folding.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

struct Journal;
struct PreparedNode;

// The most by which folding may grow a graph's constants.
inline constexpr size_t kMaxFoldedBytes = size_t{2} << 30;
// Once the inputs have types, what folds belongs to one plan of many. Larger results than this are
// left for the step to compute, in the arena.
inline constexpr size_t kMaxBytesFoldedForPlan = 4096;
bool IsSmallEnoughForPlan(const PreparedNode& prepared);

// An attribute of a node that is being folded: its first input is large, and nothing will read it
// again, so the kernel may give its pages back.
inline constexpr char kSpentNote[] = "_spent";

// Gives a type to each value of a sorted and checked graph whose type follows from what is known,
// and replaces each node whose inputs are all constant by its outputs. `journal` may be null.
absl::Status InferAndFold(Graph& graph, int threads, Journal* journal = nullptr);

}  // namespace aliquot::internal
