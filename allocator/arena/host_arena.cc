#include "allocator/arena/host_arena.h"

#include <cstring>

namespace aliquot::internal {
namespace {

constinit thread_local Wish current_wish = Wish::kNone;

}  // namespace

HostArena::WishScope::WishScope(Wish wish) { current_wish = wish; }
HostArena::WishScope::~WishScope() { current_wish = Wish::kNone; }

void* HostArena::Allocate(size_t bytes, size_t alignment) {
  return core_->Allocate(bytes, alignment, current_wish);
}

void* HostArena::Malloc(ArenaCore& core, size_t bytes, size_t alignment, Wish wish) {
  bytes = std::max<size_t>(bytes, 1);
  void* block = core.Allocate(bytes, alignment, wish);
  if (block != nullptr) SizeMap::At(block).Set(block, bytes, alignment);
  return block;
}

bool HostArena::Free(void* block) {
  const SizeMap::Leaf* leaf = SizeMap::Find(block);
  if (leaf == nullptr) return false;
  leaf->arena()->Deallocate(block, leaf->Get(block), leaf->alignment());
  return true;
}

void* HostArena::Reallocate(void* block, size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  const SizeMap::Leaf& leaf = SizeMap::At(block);
  const size_t old_bytes = leaf.Get(block);
  if (leaf.arena()->Resize(block, old_bytes, bytes, leaf.alignment())) {
    leaf.Set(block, bytes, leaf.alignment());
    return block;
  }
  auto* moved = static_cast<char*>(Malloc(*leaf.arena(), bytes, leaf.alignment(), Wish::kNone));
  if (moved == nullptr) return nullptr;
  // malloc moves a large block's pages. We copy, but let each part go as soon as it is copied.
  constexpr size_t kPartBytes = 2 * kHugePageBytes;
  const auto begin = reinterpret_cast<uintptr_t>(block);
  const AddressRange kept{begin, begin + std::min(old_bytes, bytes)};
  for (uintptr_t next = begin & -kPartBytes; next < kept.end; next += kPartBytes) {
    const AddressRange part = kept.Within({next, next + kPartBytes});
    std::memcpy(moved + (part.begin - begin), part.data(), part.size());
    if (part.size() == kPartBytes) PurgePages(part.data(), part.size());
  }
  Free(block);
  return moved;
}

}  // namespace aliquot::internal
