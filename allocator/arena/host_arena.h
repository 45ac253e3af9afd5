// A frugal arena with the malloc family, for hosts that do not pass a block's size back.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "allocator/arena/arena_core.h"
#include "allocator/arena/size_map.h"

namespace aliquot::internal {

// Thread-safe. A block that is asked for at kTinyAlignment or less may have no more than that.
class HostArena final : public Allocator {
 public:
  explicit HostArena(const ArenaSettings& settings)
      : core_(std::make_shared<ArenaCore>(settings)) {}

  // Carries a wish through the adaptors over a HostArena, to the requests that this thread makes
  // of it meanwhile.
  class WishScope {
   public:
    explicit WishScope(Wish wish);
    ~WishScope();
    WishScope(const WishScope&) = delete;
    WishScope& operator=(const WishScope&) = delete;
  };

  void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override {
    core_->Deallocate(block, bytes, alignment);
  }
  AllocatorStats Stats() const override { return core_->Stats(); }
  size_t Trim() override { return core_->Trim(); }
  void RestartStats() { core_->RestartStats(); }
  [[nodiscard]] bool Charge(size_t bytes) { return core_->Charge(bytes); }
  void Discharge(size_t bytes) { core_->Discharge(bytes); }

  // The rest are for arenas that are `in_size_map`, and take no lock for most small blocks.
  // `alignment` is at most kAlignment. Null if there is no memory.
  void* Malloc(size_t bytes, size_t alignment, Wish wish) {
    return Malloc(*core_, bytes, alignment, wish);
  }

  // The common cases of Malloc and Free, which call nothing. They may always fail.
  void* MallocCached(size_t bytes, size_t alignment) {
    void* block = bytes > 0 ? core_->AllocateCached(bytes, alignment) : nullptr;
    if (block != nullptr) SizeMap::At(block).Set(block, bytes, alignment);
    return block;
  }
  static bool FreeCached(void* block) {
    const SizeMap::Leaf* leaf = SizeMap::Find(block);
    return leaf != nullptr &&
           leaf->arena()->DeallocateCached(block, leaf->Get(block), leaf->alignment());
  }

  // Whether the address lies among the blocks of such an arena.
  static bool Owns(const void* block) { return SizeMap::Find(block) != nullptr; }

  // Frees a block from Malloc. False for a foreign pointer, which is left alone.
  static bool Free(void* block);

  // The contents of a block from Malloc in one of the new size, from the same arena. Null, with the
  // block left as it was, if there is no memory.
  static void* Reallocate(void* block, size_t bytes);

 private:
  static void* Malloc(ArenaCore& core, size_t bytes, size_t alignment, Wish wish);

  const std::shared_ptr<ArenaCore> core_;
};

}  // namespace aliquot::internal
