// Shape inference and constant folding.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// The most by which folding may grow a graph's constants.
inline constexpr size_t kMaxFoldedBytes = size_t{2} << 30;

// Gives a type to each value of a sorted and checked graph whose type follows from what is known,
// and replaces each node whose inputs are all constant by its outputs.
absl::Status InferAndFold(Graph& graph, int threads);

}  // namespace aliquot::internal
