// The malloc family over any allocator, for callers that do not pass a block's size back.
#pragma once

#include <cstddef>

#include <absl/container/flat_hash_map.h>

#include "aliquot/allocator/allocator.h"
#include "allocator/system/fork_safe_mutex.h"

namespace aliquot::internal {

// Keeps the sizes in a table, under one lock, by which it knows every pointer that is not a live
// block. Thread-safe, and survives fork. An allocator must outlive the blocks that came from it.
class BlockTable {
 public:
  // Null if the allocator refuses.
  void* Allocate(Allocator& allocator, size_t bytes, size_t alignment = kAlignment);

  // The contents of one of its blocks in a block of the new size from the same allocator. Null,
  // with the block left as it was, if that refuses or the pointer is foreign.
  void* Reallocate(void* block, size_t bytes);

  // False for a foreign pointer, which is left alone.
  bool Free(void* block);

  bool Owns(void* block);

 private:
  struct Request {
    Allocator* allocator;
    size_t bytes;
    size_t alignment;
  };

  ForkSafeMutex mutex_;
  absl::flat_hash_map<void*, Request> blocks_ ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace aliquot::internal
