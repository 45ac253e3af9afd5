// What `Arena` and `HostArena` are made of: a cache for each thread, over best fit in three spaces,
// over one pool of pages.
#pragma once

#include <array>
#include <chrono>
#include <cstring>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "aliquot/allocator/allocator.h"
#include "allocator/arena/best_fit.h"
#include "allocator/arena/decay.h"
#include "allocator/arena/thread_cache.h"
#include "allocator/arena/write_forecast.h"
#include "allocator/guard/poison.h"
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

// The cache that this thread used last. It has no destructor, so reading it needs no guard.
struct CurrentCache {
  uint64_t arena = 0;
  ThreadCache* cache = nullptr;
  bool thread_ended = false;
};
[[gnu::visibility("hidden")]] extern constinit thread_local CurrentCache current_cache;

// Thread-safe, and owned by a shared_ptr. Its methods are as Arena's, but alignments are kept as
// they are given.
class ArenaCore : public std::enable_shared_from_this<ArenaCore> {
 public:
  explicit ArenaCore(const ArenaSettings& settings);
  ~ArenaCore();

  void* Allocate(size_t bytes, size_t alignment, Wish wish = Wish::kNone) {
    ThreadCache* cache = Cache();
    void* block = cache != nullptr && SpaceOf(bytes, alignment) != Space::kLarge
                      ? cache->Allocate(bytes, alignment)
                      : nullptr;
    if (block == nullptr) return AllocateShared(bytes, alignment, wish, cache);
    Unpoison(block, bytes);
    return wish == Wish::kZeros ? std::memset(block, 0, bytes) : block;
  }

  void Deallocate(void* block, size_t bytes, size_t alignment) {
    Poison(block, bytes);
    ThreadCache* cache = Cache();
    if (cache == nullptr || SpaceOf(bytes, alignment) == Space::kLarge ||
        !cache->Deallocate(block, bytes, alignment)) {
      DeallocateShared(block, bytes, alignment, cache);
    }
  }

  bool Resize(void* block, size_t bytes, size_t new_bytes, size_t alignment);
  AllocatorStats Stats();
  size_t Trim();
  bool Owns(const void* address);

  // Counts from here on, as if the live blocks were all that it had ever given out.
  void RestartStats();

 private:
  class CacheOwner;

  // The calling thread's, or null if it has none.
  ThreadCache* Cache() { return current_cache.arena == id_ ? current_cache.cache : SwitchCache(); }
  ThreadCache* SwitchCache();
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

  const uint64_t id_;  // Unlike its address, this is never that of a later arena.
  const ArenaSettings settings_;
  const bool forecasts_;

  // Off the line of `id_`, which every call reads.
  alignas(kAlignment) PagePool pages_ ALIQUOT_GUARDED_BY(mutex_);
  std::array<BestFit, 3> spaces_ ALIQUOT_GUARDED_BY(mutex_);
  WriteForecast forecast_ ALIQUOT_GUARDED_BY(mutex_);
  Decay decay_ ALIQUOT_GUARDED_BY(mutex_);
  std::unique_ptr<Ticker> scavenger_ ALIQUOT_GUARDED_BY(mutex_);
  bool scavenging_ ALIQUOT_GUARDED_BY(mutex_) = false;
  std::vector<std::unique_ptr<ThreadCache>> caches_ ALIQUOT_GUARDED_BY(mutex_);
  int64_t live_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  int64_t peak_live_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t allocations_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t releases_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t failures_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  ForkSafeMutex mutex_;
};

}  // namespace aliquot::internal
