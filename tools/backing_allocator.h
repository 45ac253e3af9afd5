#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "aliquot/allocator/allocator.h"

namespace aliquot::tools {

// What the command's models allocate from: a new jemalloc arena, or null in a build without
// jemalloc, which leaves them their default. Fails if jemalloc cannot make another arena.
absl::StatusOr<std::unique_ptr<Allocator>> MakeBackingAllocator();

}  // namespace aliquot::tools
