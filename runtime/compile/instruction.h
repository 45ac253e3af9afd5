// From a prepared node to an instruction that shares nothing yet.
#pragma once

#include "runtime/compile/program.h"
#include "runtime/graph/prepare.h"

namespace aliquot::internal {

// Its operands have no slots, its tensors no homes, and each declared forward is refused as
// kNotPlanned. It points into `graph`.
Instruction MakeInstruction(const Graph& graph, const Node& node, PreparedNode prepared);

}  // namespace aliquot::internal
