// The places at which inference stops, because a shape depends on values.
#pragma once

#include <vector>

#include "runtime/graph/context.h"

namespace aliquot::internal {

struct OpenEnds {
  // Small inputs whose contents would let inference go on, by their index among the graph's.
  std::vector<size_t> inputs;
  // Values that have to be computed before it can: small ones that a node waits for, and the
  // outputs of nodes that tell their shapes only by running.
  std::vector<ValueId> values;
};

// Of a settled graph, whose inputs have types.
OpenEnds FindOpenEnds(const Graph& graph, const Context& context);

}  // namespace aliquot::internal
