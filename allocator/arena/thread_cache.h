// One thread's free tiny and small blocks of one arena.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "allocator/arena/size_classes.h"

namespace aliquot::internal {

// A number that one thread changes and any may read.
class OneWriterCounter {
 public:
  int64_t get() const { return value_.load(std::memory_order_relaxed); }
  void set(int64_t value) { value_.store(value, std::memory_order_relaxed); }
  int64_t Add(int64_t change) {
    const int64_t sum = get() + change;
    set(sum);
    return sum;
  }

 private:
  std::atomic<int64_t> value_ = 0;
};

// Only its own thread changes it. The counters are of what that has done since it last took the
// arena's lock.
struct alignas(kAlignment) ThreadCache {
  static constexpr size_t kMaxDepth = 30;  // So that a bin takes 256 bytes.
  // Every cache has one share of room. It may borrow more from its arena, which has only so many to
  // lend, so that a pool of idle threads holds little.
  static constexpr int64_t kShareBytes = int64_t{128} << 10;
  static constexpr int kMaxBorrowedShares = 15;
  static constexpr int kSharesToLend = 48;

  struct Bin {
    uint32_t count = 0;
    uint32_t depth = 0;
    size_t block_bytes = 0;
    std::array<void*, kMaxDepth> blocks;
  };

  ThreadCache() {
    for (size_t i = 0; i < bins.size(); ++i) {
      bins[i].block_bytes = BytesOfSizeClass(i);
      bins[i].depth = std::clamp<size_t>(kSmallBytes / BytesOfSizeClass(i), 3, kMaxDepth);
    }
  }

  Bin& BinFor(size_t bytes, size_t alignment) { return bins[SizeClassOf(bytes, alignment)]; }

  void Put(Bin& bin, void* block) {
    room -= bin.block_bytes;
    bin.blocks[bin.count++] = block;
  }

  void* Take(Bin& bin) {
    room += bin.block_bytes;
    return bin.blocks[--bin.count];
  }

  // Null if there is no block of this class.
  void* Allocate(size_t bytes, size_t alignment) {
    Bin& bin = BinFor(bytes, alignment);
    if (bin.count == 0) return nullptr;
    allocations.Add(1);
    const int64_t now = live.Add(static_cast<int64_t>(bytes));
    if (now > peak.get()) peak.set(now);
    return Take(bin);
  }

  // False if there is no room.
  bool Deallocate(void* block, size_t bytes, size_t alignment) {
    Bin& bin = BinFor(bytes, alignment);
    if (bin.count == bin.depth || room <= 0) return false;
    Put(bin, block);
    releases.Add(1);
    live.Add(-static_cast<int64_t>(bytes));
    return true;
  }

  OneWriterCounter allocations, releases, live, peak;
  int64_t room = kShareBytes;  // For more blocks, in bytes.
  int borrowed_shares = 0;
  std::array<Bin, kSizeClasses> bins;
};

}  // namespace aliquot::internal
