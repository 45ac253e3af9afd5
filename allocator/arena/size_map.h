// From a block's address to its arena and size, with no lock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "allocator/arena/address_ranges.h"
#include "allocator/arena/size_classes.h"
#include "allocator/system/pages.h"

namespace aliquot::internal {

class ArenaCore;

// One for the process: a radix tree with a leaf for each 2 MiB page in which a block starts. A page
// has blocks of one space only, so its sizes are an array with an entry for each place where such a
// block could start. Whoever has a block may read and write its entry, on any thread.
class SizeMap {
 public:
  class alignas(32) Leaf {
   public:
    ArenaCore* arena() const { return arena_.load(std::memory_order_relaxed); }
    size_t alignment() const { return space_ == Space::kTiny ? kTinyAlignment : kAlignment; }

    size_t Get(const void* block) const {
      return Visit(block, space_, [](const auto& entry) { return size_t{entry} + 1; });
    }

    // `bytes` is not 0. Threads may share a line of entries, so one that is right is left alone.
    void Set(const void* block, size_t bytes, size_t alignment) const {
      Visit(block, SpaceOf(bytes, alignment), [bytes](auto& entry) {
        if (entry != bytes - 1) entry = bytes - 1;
        return bytes;
      });
    }

   private:
    friend class SizeMap;

    template <typename Function>
    size_t Visit(const void* block, Space space, Function function) const {
      const size_t offset = reinterpret_cast<uintptr_t>(block) % kHugePageBytes;
      if (space == Space::kSmall) {
        return function(static_cast<uint16_t*>(entries_)[offset / kAlignment]);
      }
      if (space == Space::kTiny) {
        return function(static_cast<uint8_t*>(entries_)[offset / kTinyAlignment]);
      }
      return function(static_cast<uint64_t*>(entries_)[offset / kSmallBytes]);
    }

    std::atomic<ArenaCore*> arena_;
    void* entries_;
    Space space_;
  };

  // Null for an address outside every adopted page.
  static Leaf* Find(const void* address) {
    const uintptr_t page = reinterpret_cast<uintptr_t>(address) / kHugePageBytes;
    if (page / kFanOut >= root.size()) return nullptr;
    Leaf* leaves = root[page / kFanOut].load(std::memory_order_acquire);
    if (leaves == nullptr || leaves[page % kFanOut].arena() == nullptr) return nullptr;
    return &leaves[page % kFanOut];
  }

  // For an address in an adopted page.
  static Leaf& At(const void* address) {
    const uintptr_t page = reinterpret_cast<uintptr_t>(address) / kHugePageBytes;
    return root[page / kFanOut].load(std::memory_order_relaxed)[page % kFanOut];
  }

  // These two need the lock of the arena whose pages they are. False if there is no memory.
  [[nodiscard]] static bool Adopt(uintptr_t address, ArenaCore& arena, Space space);
  static void Forget(AddressRange pages);

 private:
  static constexpr size_t kFanOut = 8192;

  // For addresses of 48 bits.
  [[gnu::visibility("hidden")]] static constinit std::array<std::atomic<Leaf*>, 2 * kFanOut> root;
};

}  // namespace aliquot::internal
