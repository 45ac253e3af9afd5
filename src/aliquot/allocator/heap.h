// The malloc family over an Allocator, for hosts that do not pass a block's size back.
#pragma once

#include <cstddef>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "aliquot/allocator/arena.h"
#include "aliquot/allocator/fork_safe_mutex.h"

namespace aliquot::internal {

// Keeps the sizes in a table, by which it also knows a foreign pointer. Thread-safe, and survives
// fork. The allocator must outlive it; blocks that are left when it is destroyed are freed.
class Heap {
 public:
  explicit Heap(Allocator& allocator)
      : allocator_(allocator), arena_(dynamic_cast<Arena*>(&allocator)) {}
  ~Heap();

  // Null if the allocator refuses.
  void* Allocate(size_t bytes, size_t alignment = kAlignment);

  // The contents of one of its blocks in a block of the new size. Null, with the block left as it
  // was, if the allocator refuses or the pointer is foreign.
  void* Reallocate(void* block, size_t bytes);

  // The size of the block that was freed, or nothing for a foreign pointer, which is left alone.
  std::optional<size_t> Free(void* block);

 private:
  struct Request {
    size_t bytes;
    size_t alignment;
  };

  Allocator& allocator_;
  Arena* arena_;  // The allocator, if it is one that can resize in place.
  ForkSafeMutex mutex_;
  absl::flat_hash_map<void*, Request> blocks_;
};

}  // namespace aliquot::internal
