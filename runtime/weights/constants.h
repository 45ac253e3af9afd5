// The tensors that a graph holds: constants, fallbacks and attributes, in its bodies too.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// Such a one is a shape, a bias or the like, and no weight to speak of.
inline bool IsSmallConstant(const Tensor& tensor) { return tensor.bytes() <= 4096; }

// As the nodes read them, with repeats; then all, for those that no node reads. None is null.
std::vector<const Tensor*> ConstantsInOrderOfUse(const Graph& graph);

// The memory that they keep allocated. A block counts once and whole, whatever views it has.
size_t ConstantBytes(const Graph& graph);

// Whether the host cannot touch one of them.
bool HasConstantOnDevice(const Graph& graph);

// Moves them into memory from `allocator`, without holding any twice. If that runs out, some have
// moved and all are whole.
absl::Status MoveConstants(Graph& graph, Allocator& allocator);
// The same for just those that lie in the file of a Spill, to DefaultAllocator.
absl::Status MoveSpilledConstants(Graph& graph);

}  // namespace aliquot::internal
