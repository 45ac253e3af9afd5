// The runtime's way into scopes, whose layouts and backings it decides itself.
#pragma once

#include <span>

#include "aliquot/scoped/scoped_allocator.h"
#include "scoped/storage.h"

namespace aliquot::internal {

// The bytes of a storage from `base` on.
struct Backing {
  StoragePin storage;
  int64_t base = 0;
};

struct PlannedScopes {
  // Fields may share bytes if they are not live together.
  static ScopeLayout Layout(DType dtype, std::vector<ScopeLayout::Field> fields, size_t bytes) {
    return {dtype, std::move(fields), bytes};
  }

  // Adds a scope that owns no bytes: each field takes its range of `backing` only while it is live.
  // AllocateField fails with kFailedPrecondition if a live tensor is in the way.
  static absl::Status AddScope(ScopedAllocatorContainer& container, int64_t scope_id,
                               const ScopeLayout& layout, Backing backing);
};

// Fills `whole` with the parts at their offsets and zeros between them: a join the slow way.
void CopyParts(std::span<const Tensor* const> parts, std::span<const size_t> offsets,
               Tensor& whole);

}  // namespace aliquot::internal
