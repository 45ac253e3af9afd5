#include "allocator/arena/heap.h"

#include <algorithm>
#include <cstring>
#include <new>

#include "aliquot/allocator/arena.h"

namespace aliquot::internal {

void* Heap::Allocate(Allocator& allocator, size_t bytes, size_t alignment) {
  void* block = nullptr;
  try {
    block = allocator.Allocate(bytes, alignment);
    if (block == nullptr) return nullptr;
    const std::lock_guard lock(mutex_);
    blocks_.try_emplace(block, Request{&allocator, bytes, alignment});
    return block;
  } catch (const std::bad_alloc&) {
    if (block != nullptr) allocator.Deallocate(block, bytes, alignment);
    return nullptr;
  }
}

void* Heap::Reallocate(void* block, size_t bytes) {
  std::unique_lock lock(mutex_);
  const auto found = blocks_.find(block);
  if (found == blocks_.end()) return nullptr;
  const Request old = found->second;
  lock.unlock();

  auto* arena = dynamic_cast<Arena*>(old.allocator);
  if (arena != nullptr && arena->Resize(block, old.bytes, bytes, old.alignment)) {
    lock.lock();
    blocks_.at(block).bytes = bytes;
    return block;
  }
  void* moved = Allocate(*old.allocator, bytes, old.alignment);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, block, std::min(old.bytes, bytes));
  Free(block);
  return moved;
}

bool Heap::Free(void* block) {
  std::unique_lock lock(mutex_);
  const auto found = blocks_.find(block);
  if (found == blocks_.end()) return false;
  const Request request = found->second;
  blocks_.erase(found);
  lock.unlock();
  request.allocator->Deallocate(block, request.bytes, request.alignment);
  return true;
}

bool Heap::Owns(void* block) {
  const std::lock_guard lock(mutex_);
  return blocks_.contains(block);
}

}  // namespace aliquot::internal
