#include "aliquot/allocator/heap.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace aliquot::internal {

Heap::~Heap() {
  for (const auto& [block, request] : blocks_) {
    allocator_.Deallocate(block, request.bytes, request.alignment);
  }
}

void* Heap::Allocate(size_t bytes, size_t alignment) {
  void* block = nullptr;
  try {
    block = allocator_.Allocate(bytes, alignment);
    if (block == nullptr) return nullptr;
    const std::lock_guard lock(mutex_);
    blocks_.try_emplace(block, Request{bytes, alignment});
    return block;
  } catch (const std::bad_alloc&) {
    if (block != nullptr) allocator_.Deallocate(block, bytes, alignment);
    return nullptr;
  }
}

void* Heap::Reallocate(void* block, size_t bytes) {
  std::unique_lock lock(mutex_);
  const auto found = blocks_.find(block);
  if (found == blocks_.end()) return nullptr;
  const Request old = found->second;
  lock.unlock();

  if (arena_ != nullptr && arena_->Resize(block, old.bytes, bytes, old.alignment)) {
    lock.lock();
    blocks_.at(block).bytes = bytes;
    return block;
  }
  void* moved = Allocate(bytes, old.alignment);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, block, std::min(old.bytes, bytes));
  Free(block);
  return moved;
}

std::optional<size_t> Heap::Free(void* block) {
  std::unique_lock lock(mutex_);
  const auto found = blocks_.find(block);
  if (found == blocks_.end()) return std::nullopt;
  const Request request = found->second;
  blocks_.erase(found);
  lock.unlock();
  allocator_.Deallocate(block, request.bytes, request.alignment);
  return request.bytes;
}

}  // namespace aliquot::internal
