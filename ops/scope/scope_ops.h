// _ScopedAllocatorConcat and _ScopedAllocatorSplit in the form in which they run: they read only
// the tensors whose values they need, and carry their layout with them.
#pragma once

#include <span>

#include "aliquot/runtime/graph.h"
#include "aliquot/scoped/scoped_allocator.h"

namespace aliquot::ops {

// For a Concat whose inputs are these fields of `layout`, in rising order.
void SetConcatFields(Node& concat, const ScopeLayout& layout, std::span<const int> fields);

// For a Split whose one input is the joined tensor, and whose outputs are these fields.
void SetSplitFields(Node& split, const ScopeLayout& layout, std::span<const int> fields);

}  // namespace aliquot::ops
