// Tensors from jemalloc. Link `aliquot-jemalloc`, which also makes jemalloc the program's malloc;
// a library that is loaded into another's process cannot use it.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "aliquot/allocator/abseil.h"
#include "aliquot/allocator/allocator.h"

namespace aliquot {

// An allocator on a jemalloc arena of its own, which is backed by huge pages and keeps freed memory
// until it is trimmed, so that repeated steps cause no page faults. Destroying it gives everything
// back. Fails if jemalloc cannot make another arena.
absl::StatusOr<std::unique_ptr<Allocator>> MakeJemallocAllocator();

}  // namespace aliquot
