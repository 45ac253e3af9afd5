// Room between the fields of a scope, for a guard or a memory tool to watch.
#pragma once

#include "aliquot/scoped/scoped_allocator.h"

namespace aliquot {

// The same fields, each aligned to kAlignment and followed by at least `bytes` of padding. It is
// for scopes whose fields are never joined: a joined tensor's offsets are part of its value, so
// such a scope keeps its layout. Fails if the size overflows.
absl::StatusOr<ScopeLayout> WithRedZones(const ScopeLayout& layout, size_t bytes = kAlignment);

}  // namespace aliquot
