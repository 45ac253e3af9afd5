// Shape inference and constant folding.
#pragma once

#include "runtime/graph/context.h"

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
// replaces each node whose inputs are all constant by its outputs, and puts a branch in the place
// of its If once the condition is known. It leaves the graph unsorted. `journal` may be null.
absl::Status InferAndFold(Graph& graph, const Context& context, Journal* journal);

// Whether the node's outputs follow from its inputs, and nothing waits for it.
bool IsPure(const Node& node);

}  // namespace aliquot::internal
