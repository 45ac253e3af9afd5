// What `Arena` and `HostArena` are made of: a cache for each thread, over best fit in three spaces,
// over one pool of pages.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "aliquot/allocator/allocator.h"
#include "allocator/arena/best_fit.h"
#include "allocator/arena/decay.h"
#include "allocator/arena/malloc_trimmer.h"
#include "allocator/arena/thread_cache.h"
#include "allocator/arena/write_forecast.h"
#include "allocator/system/fork_safe_mutex.h"
#include "allocator/system/ticker.h"

namespace aliquot::internal {

struct ArenaSettings {
  size_t limit = std::numeric_limits<size_t>::max();
  bool frugal = false;  // As in ArenaOptions.
  bool huge_pages = true;
  bool all_blocks_are_written = false;  // So a frugal arena need not look into them.
  bool in_size_map = false;

  auto operator<=>(const ArenaSettings&) const = default;
};

// What a caller asks of a new block, beyond its size.
enum class Wish : uint8_t {
  kNone,
  kZeros,
  kHugePages,  // Even if it is not known that the block will be written.
};

// Thread-safe, and owned by a shared_ptr. Its methods are as Arena's, but alignments are kept as
// they are given.
class ArenaCore : public std::enable_shared_from_this<ArenaCore> {
 public:
  explicit ArenaCore(const ArenaSettings& settings);
  ~ArenaCore();

  void* Allocate(size_t bytes, size_t alignment, Wish wish = Wish::kNone);
  void Deallocate(void* block, size_t bytes, size_t alignment);

  // The common cases of those two, which call nothing. They may always fail.
  void* AllocateCached(size_t bytes, size_t alignment) {
    const Slot& slot = ThisThreadsSlot();
    if (!slot.IsThisThreads() || SpaceOf(bytes, alignment) == Space::kLarge) return nullptr;
    return slot.cache->Allocate(bytes, alignment);
  }
  bool DeallocateCached(void* block, size_t bytes, size_t alignment) {
    const Slot& slot = ThisThreadsSlot();
    return slot.IsThisThreads() && SpaceOf(bytes, alignment) != Space::kLarge &&
           slot.cache->Deallocate(block, bytes, alignment);
  }

  bool Resize(void* block, size_t bytes, size_t new_bytes, size_t alignment);
  AllocatorStats Stats();
  size_t Trim();
  bool Owns(const void* address);

  // Counts pages that the caller has mapped as a live block, unless that would pass the limit.
  [[nodiscard]] bool Charge(size_t bytes);
  void Discharge(size_t bytes);

  // Counts from here on, as if the live blocks were all that it had ever given out.
  void RestartStats();

 private:
  class CacheOwner;

  // A short cut to a thread's cache, since `thread_local` costs a call in a loaded library. A
  // thread whose slot another has taken goes the long way.
  struct Slot {
    std::atomic<void*> thread = nullptr;
    ThreadCache* cache = nullptr;  // Only that thread touches it.

    bool IsThisThreads() const {
      return thread.load(std::memory_order_relaxed) == __builtin_thread_pointer();
    }
  };
  static constexpr int kSlotBits = 8;
  Slot& ThisThreadsSlot() {
    const auto thread = reinterpret_cast<uintptr_t>(__builtin_thread_pointer());
    return slots_[thread * 0x9e37'79b9'7f4a'7c15 >> (64 - kSlotBits)];
  }

  // The calling thread's, or null if it has none.
  ThreadCache* Cache();
  ThreadCache* AddCache();
  void RemoveCache(ThreadCache* cache);

  void* AllocateShared(size_t bytes, size_t alignment, Wish wish, ThreadCache* cache);
  void DeallocateShared(void* block, size_t bytes, size_t alignment, ThreadCache* cache);

  BestFit& Addresses(Space space) ALIQUOT_REQUIRES(mutex_) {
    return spaces_[static_cast<size_t>(space)];
  }
  BestFit::Placement Take(size_t bytes, size_t alignment, Wish wish, size_t count,
                          ThreadCache* cache) ALIQUOT_REQUIRES(mutex_);
  BestFit::Placement Place(Space space, size_t bytes, size_t alignment, Wish wish, size_t count)
      ALIQUOT_REQUIRES(mutex_);
  void Give(Space space, AddressRange range) ALIQUOT_REQUIRES(mutex_);
  void GiveLarge(AddressRange range) ALIQUOT_REQUIRES(mutex_);
  void Shed(ThreadCache& cache, size_t size_class, size_t keep) ALIQUOT_REQUIRES(mutex_);
  void Enlarge(ThreadCache& cache) ALIQUOT_REQUIRES(mutex_);
  void Drain(ThreadCache* cache) ALIQUOT_REQUIRES(mutex_);
  void MergeCounters(ThreadCache* cache) ALIQUOT_REQUIRES(mutex_);
  void AddLive(int64_t change) ALIQUOT_REQUIRES(mutex_);

  size_t Release(size_t bytes) ALIQUOT_REQUIRES(mutex_);
  void Decommit() ALIQUOT_REQUIRES(mutex_);
  void ReleaseAddresses() ALIQUOT_REQUIRES(mutex_);

  // The scavenger is a thread that runs while a frugal arena has idle memory.
  void WakeScavenger() ALIQUOT_REQUIRES(mutex_);
  std::optional<std::chrono::nanoseconds> Scavenge();
  void StopScavenger();
  void BeforeFork();
  void InForkedChild() ABSL_NO_THREAD_SAFETY_ANALYSIS;

  std::array<Slot, 1 << kSlotBits> slots_;
  const ArenaSettings settings_;
  const bool forecasts_;

  // Off the lines of `slots_`, which every call reads.
  alignas(kAlignment) PagePool pages_ ALIQUOT_GUARDED_BY(mutex_);
  std::array<BestFit, 3> spaces_ ALIQUOT_GUARDED_BY(mutex_);
  WriteForecast forecast_ ALIQUOT_GUARDED_BY(mutex_);
  Decay decay_ ALIQUOT_GUARDED_BY(mutex_);
  std::unique_ptr<Ticker> scavenger_ ALIQUOT_GUARDED_BY(mutex_);
  bool scavenging_ ALIQUOT_GUARDED_BY(mutex_) = false;
  std::vector<std::unique_ptr<ThreadCache>> caches_ ALIQUOT_GUARDED_BY(mutex_);
  int spare_shares_ ALIQUOT_GUARDED_BY(mutex_) = ThreadCache::kSharesToLend;
  int64_t live_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  int64_t peak_live_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t allocations_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t releases_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t failures_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  MallocTrimmer malloc_trimmer_;
  ForkSafeMutex mutex_;
};

}  // namespace aliquot::internal
