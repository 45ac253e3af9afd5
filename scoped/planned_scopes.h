// How the executor speaks to a ScopedAllocatorContainer. Its plan has chosen the layouts and the
// backings, and has checked that the parts fit.
#pragma once

#include <span>

#include <absl/functional/function_ref.h>

#include "aliquot/scoped/scoped_allocator.h"
#include "scoped/storage.h"

namespace aliquot::internal {

// The bytes of a storage from `base` on. A scope on it owns none of them: each field takes its
// range only while it is live, and AllocateField fails with kFailedPrecondition if a live tensor is
// in the way.
struct Backing {
  StoragePin storage;
  int64_t base = 0;
};

// What Concat makes: the parts at their offsets, which rise, and zeros between them.
struct Whole {
  std::span<const Tensor* const> parts;
  std::span<const size_t> offsets;
  DType dtype;
  const Shape& shape;
};

// What Split makes: the bytes of `whole` from `offset` on.
struct Part {
  const Tensor& whole;
  size_t offset;
  const Shape& shape;
};

// Where the result of either goes if it cannot be a view, or may not.
struct OrElse {
  bool may_share;
  absl::FunctionRef<absl::StatusOr<Tensor>()> allocate;
  bool copied = false;  // Set if it came to that.
};

}  // namespace aliquot::internal
