// The tensors that a graph holds: constants, fallbacks and attributes, in its bodies too.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// The memory that they keep allocated. A block counts once and whole, whatever views it has.
size_t ConstantBytes(const Graph& graph);

// Whether the host cannot touch one of them.
bool HasConstantOnDevice(const Graph& graph);

// Moves them into memory from `allocator`, without holding any twice. If that runs out, some have
// moved and all are whole.
absl::Status MoveConstants(Graph& graph, Allocator& allocator);

}  // namespace aliquot::internal
