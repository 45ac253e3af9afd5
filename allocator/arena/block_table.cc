#include "allocator/arena/block_table.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "aliquot/allocator/arena.h"

namespace aliquot::internal {

void* BlockTable::Allocate(Allocator& allocator, size_t bytes, size_t alignment) {
  void* block = nullptr;
  try {
    block = allocator.Allocate(bytes, alignment);
    if (block == nullptr) return nullptr;
    const Lock lock(mutex_);
    blocks_.try_emplace(block, Request{&allocator, bytes, alignment});
    return block;
  } catch (const std::bad_alloc&) {
    if (block != nullptr) allocator.Deallocate(block, bytes, alignment);
    return nullptr;
  }
}

void* BlockTable::Reallocate(void* block, size_t bytes) {
  Request old{};
  {
    const Lock lock(mutex_);
    const auto found = blocks_.find(block);
    if (found == blocks_.end()) return nullptr;
    old = found->second;
  }
  auto* arena = dynamic_cast<Arena*>(old.allocator);
  if (arena != nullptr && arena->Resize(block, old.bytes, bytes, old.alignment)) {
    const Lock lock(mutex_);
    blocks_.at(block).bytes = bytes;
    return block;
  }
  void* moved = Allocate(*old.allocator, bytes, old.alignment);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, block, std::min(old.bytes, bytes));
  Free(block);
  return moved;
}

bool BlockTable::Free(void* block) {
  Request request{};
  {
    const Lock lock(mutex_);
    const auto found = blocks_.find(block);
    if (found == blocks_.end()) return false;
    request = found->second;
    blocks_.erase(found);
  }
  request.allocator->Deallocate(block, request.bytes, request.alignment);
  return true;
}

bool BlockTable::Owns(void* block) {
  const Lock lock(mutex_);
  return blocks_.contains(block);
}

}  // namespace aliquot::internal
