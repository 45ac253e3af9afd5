// TensorFlow's Conv2D has no attribute for its groups: the depths of its operands imply them.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// Gives each Conv that has no `group` its own, in a graph whose nodes follow their inputs.
void ImplyGroups(Graph& graph);

}  // namespace aliquot::internal
