#include "aliquot/allocator/arena.h"

#include <algorithm>

#include "allocator/arena/arena_core.h"

namespace aliquot {

Arena::Arena(const ArenaOptions& options)
    : core_(std::make_shared<internal::ArenaCore>(
          internal::ArenaSettings{.limit = options.limit, .frugal = options.frugal})) {}

Arena::~Arena() = default;

void* Arena::Allocate(size_t bytes, size_t alignment) {
  alignment = std::max(alignment, kAlignment);
  void* block = core_->AllocateCached(bytes, alignment);
  return block != nullptr ? block : core_->Allocate(bytes, alignment);
}

void Arena::Deallocate(void* block, size_t bytes, size_t alignment) {
  alignment = std::max(alignment, kAlignment);
  if (!core_->DeallocateCached(block, bytes, alignment)) core_->Deallocate(block, bytes, alignment);
}

bool Arena::Resize(void* block, size_t bytes, size_t new_bytes, size_t alignment) {
  return core_->Resize(block, bytes, new_bytes, std::max(alignment, kAlignment));
}

AllocatorStats Arena::Stats() const { return core_->Stats(); }

size_t Arena::Trim() { return core_->Trim(); }

bool Arena::Owns(const void* address) const { return core_->Owns(address); }

}  // namespace aliquot
