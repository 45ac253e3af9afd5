#include "aliquot/allocator/arena.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <new>
#include <vector>

#include "allocator/arena/best_fit.h"
#include "allocator/guard/poison.h"
#include "allocator/system/fork_safe_mutex.h"
#include "allocator/system/pages.h"

namespace aliquot {
namespace internal {
namespace {

// Small blocks have pages of their own, where they do not keep large holes from merging.
constexpr size_t kSmallBytes = size_t{32} << 10;

bool IsSmall(size_t bytes, size_t alignment) {
  return bytes <= kSmallBytes && alignment <= kAlignment;
}

// Small blocks come in classes: 64 bytes apart up to 4 KiB, and 512 from there on.
constexpr size_t kFineBytes = 4096;
constexpr size_t kCoarseStep = 512;
constexpr size_t kFineClasses = kFineBytes / kAlignment;

constexpr size_t ClassOf(size_t bytes) {
  if (bytes <= kFineBytes) return (std::max<size_t>(bytes, 1) - 1) / kAlignment;
  return kFineClasses + (bytes - kFineBytes - 1) / kCoarseStep;
}

constexpr size_t BytesOfClass(size_t index) {
  if (index < kFineClasses) return (index + 1) * kAlignment;
  return kFineBytes + (index + 1 - kFineClasses) * kCoarseStep;
}

// How many free blocks of a class a thread may keep.
constexpr size_t kMaxDepth = 32;
constexpr size_t DepthOf(size_t bytes) { return std::clamp<size_t>(65536 / bytes, 3, kMaxDepth); }

size_t Rounded(size_t bytes) {
  return bytes <= kSmallBytes ? BytesOfClass(ClassOf(bytes)) : RoundUp(bytes, kAlignment);
}

Range RangeOf(const void* block, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(block);
  return {begin, begin + Rounded(bytes)};
}

// A number that one thread changes and any may read.
class Tally {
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

// One thread's free small blocks of one arena, and what it has done since it last took the lock.
struct ThreadCache {
  struct Bin {
    uint32_t count = 0;
    uint32_t depth = 0;
    std::array<void*, kMaxDepth> blocks;
  };

  ThreadCache() {
    for (size_t i = 0; i < bins.size(); ++i) bins[i].depth = DepthOf(BytesOfClass(i));
  }

  Bin& BinFor(size_t bytes) { return bins[ClassOf(bytes)]; }

  // Null if there is no block of this class.
  void* Pop(size_t bytes) {
    Bin& bin = BinFor(bytes);
    if (bin.count == 0) return nullptr;
    allocations.Add(1);
    const int64_t now = live.Add(static_cast<int64_t>(bytes));
    if (now > peak.get()) peak.set(now);
    return bin.blocks[--bin.count];
  }

  // False if there is no room.
  bool Push(void* block, size_t bytes) {
    Bin& bin = BinFor(bytes);
    if (bin.count == bin.depth) return false;
    bin.blocks[bin.count++] = block;
    releases.Add(1);
    live.Add(-static_cast<int64_t>(bytes));
    return true;
  }

  Tally allocations, releases, live, peak;
  std::array<Bin, ClassOf(kSmallBytes) + 1> bins;
};

}  // namespace

// What the threads share, under one lock. `cache` is the calling thread's, or null if it has none.
class ArenaCore {
 public:
  explicit ArenaCore(size_t limit) : pages_(limit) {}

  // Unlike its address, this is never that of a later arena.
  uint64_t id() const { return id_; }

  [[gnu::noinline]] void* Allocate(size_t bytes, size_t alignment, ThreadCache* cache) {
    const std::lock_guard lock(mutex_);
    Settle(cache);
    const bool refills = cache != nullptr && IsSmall(bytes, alignment);
    const Range taken = Take(bytes, alignment, refills ? cache->BinFor(bytes).depth / 2 : 1, cache);
    if (taken.empty()) {
      ++failures_;
      return nullptr;
    }
    for (uintptr_t spare = taken.end - Rounded(bytes); spare > taken.begin;
         spare -= Rounded(bytes)) {
      ThreadCache::Bin& bin = cache->BinFor(bytes);
      bin.blocks[bin.count++] = reinterpret_cast<void*>(spare);
    }
    ++allocations_;
    AddLive(static_cast<int64_t>(bytes));
    return taken.data();
  }

  [[gnu::noinline]] void Deallocate(void* block, size_t bytes, size_t alignment,
                                    ThreadCache* cache) {
    const std::lock_guard lock(mutex_);
    Settle(cache);
    const bool small = IsSmall(bytes, alignment);
    Give(small ? small_ : large_, RangeOf(block, bytes));
    if (small && cache != nullptr) Shed(*cache, bytes, cache->BinFor(bytes).depth / 2);
    ++releases_;
    AddLive(-static_cast<int64_t>(bytes));
  }

  bool Resize(void* block, size_t bytes, size_t new_bytes, size_t alignment, ThreadCache* cache) {
    const bool small = IsSmall(bytes, alignment);
    if (new_bytes > kMaxBlockBytes || small != IsSmall(new_bytes, alignment)) return false;
    const uintptr_t end = RangeOf(block, bytes).end;
    const uintptr_t new_end = RangeOf(block, new_bytes).end;
    const std::lock_guard lock(mutex_);
    Settle(cache);
    BestFit& space = small ? small_ : large_;
    try {
      if (new_end > end && !space.TakeAt({end, new_end})) return false;
    } catch (const std::bad_alloc&) {
      return false;
    }
    if (new_bytes > bytes) Unpoison(static_cast<char*>(block) + bytes, new_bytes - bytes);
    if (new_bytes < bytes) Poison(static_cast<char*>(block) + new_bytes, bytes - new_bytes);
    if (new_end < end) Give(space, {new_end, end});
    AddLive(static_cast<int64_t>(new_bytes - bytes));
    return true;
  }

  AllocatorStats Stats() {
    const std::lock_guard lock(mutex_);
    int64_t live = live_;
    AllocatorStats stats{.held_bytes = pages_.held_bytes(),
                         .peak_held_bytes = pages_.peak_held_bytes(),
                         .allocations = allocations_,
                         .releases = releases_,
                         .failures = failures_};
    for (const auto& cache : caches_) {
      stats.releases += cache->releases.get();
      stats.allocations += cache->allocations.get();
      live += cache->live.get();
      peak_live_ = std::max(peak_live_, live_ + cache->peak.get());
    }
    peak_live_ = std::max(peak_live_, live);
    stats.live_bytes = std::min<size_t>(std::max<int64_t>(live, 0), stats.held_bytes);
    stats.peak_live_bytes = std::min<size_t>(peak_live_, stats.peak_held_bytes);
    return stats;
  }

  size_t Trim(ThreadCache* cache) {
    const std::lock_guard lock(mutex_);
    Drain(cache);
    const size_t bytes = pages_.Trim();
    if (AddressSpaceIsLimited()) ReleaseAddresses();
    return bytes;
  }

  bool Owns(uintptr_t address) {
    const std::lock_guard lock(mutex_);
    return large_.Owns(address) || small_.Owns(address);
  }

  // None under a low limit, of which idle threads would keep too much from the others.
  ThreadCache* AddCache() {
    if (pages_.page_bytes() < kHugePageBytes) return nullptr;
    const std::lock_guard lock(mutex_);
    return caches_.emplace_back(std::make_unique<ThreadCache>()).get();
  }

  void RemoveCache(ThreadCache* cache) {
    const std::lock_guard lock(mutex_);
    Settle(cache);
    Drain(cache);
    std::erase_if(caches_, [cache](const auto& owned) { return owned.get() == cache; });
  }

 private:
  Range Take(size_t bytes, size_t alignment, size_t count, ThreadCache* cache) {
    if (bytes > std::min(kMaxBlockBytes, pages_.limit()) || alignment > kMaxBlockBytes) return {};
    BestFit& space = IsSmall(bytes, alignment) ? small_ : large_;
    try {
      const Range taken = space.Take(Rounded(bytes), alignment, count);
      if (!taken.empty()) return taken;
      // Give up all that can be spared, which also lets the block start on a page of its own.
      Drain(cache);
      ReleaseAddresses();
      return space.Take(Rounded(bytes), alignment);
    } catch (const std::bad_alloc&) {
      return {};
    }
  }

  // Without memory to record them in, freed addresses are lost, which is better than failing.
  static void Give(BestFit& space, Range range) try {
    space.Give(range);
  } catch (const std::bad_alloc&) {
    return;
  }

  void ReleaseAddresses() try {
    small_.ReleaseAddresses();
    large_.ReleaseAddresses();
  } catch (const std::bad_alloc&) {
    return;
  }

  // Gives back all but `keep` of the cached blocks of one size, neighbours at one go.
  void Shed(ThreadCache& cache, size_t bytes, size_t keep) {
    ThreadCache::Bin& bin = cache.BinFor(bytes);
    while (bin.count > keep) {
      Range run = RangeOf(bin.blocks[--bin.count], bytes);
      for (; bin.count > keep; --bin.count) {
        const Range next = RangeOf(bin.blocks[bin.count - 1], bytes);
        if (next.begin != run.end && next.end != run.begin) break;
        run = {std::min(run.begin, next.begin), std::max(run.end, next.end)};
      }
      Give(small_, run);
    }
  }

  void Drain(ThreadCache* cache) {
    if (cache == nullptr) return;
    for (size_t i = 0; i < cache->bins.size(); ++i) Shed(*cache, BytesOfClass(i), 0);
  }

  // Moves the cache's counts to the arena's.
  void Settle(ThreadCache* cache) {
    if (cache == nullptr) return;
    allocations_ += cache->allocations.get();
    releases_ += cache->releases.get();
    peak_live_ = std::max(peak_live_, live_ + cache->peak.get());
    live_ += cache->live.get();
    for (Tally* tally : {&cache->allocations, &cache->releases, &cache->live, &cache->peak}) {
      tally->set(0);
    }
  }

  void AddLive(int64_t change) {
    live_ += change;
    peak_live_ = std::max(peak_live_, live_);
  }

  static inline std::atomic<uint64_t> last_id = 0;

  const uint64_t id_ = ++last_id;
  alignas(kAlignment) ForkSafeMutex mutex_;  // Off the line of `id_`, which every call reads.
  PagePool pages_;
  BestFit small_{pages_, size_t{256} << 20};
  BestFit large_{pages_, size_t{16} << 30};
  std::vector<std::unique_ptr<ThreadCache>> caches_;
  int64_t live_ = 0;
  int64_t peak_live_ = 0;
  uint64_t allocations_ = 0;
  uint64_t releases_ = 0;
  uint64_t failures_ = 0;
};

namespace {

// The cache that this thread used last. It has no destructor, so reading it needs no guard.
struct CurrentCache {
  uint64_t arena = 0;
  ThreadCache* cache = nullptr;
  bool thread_ended = false;
};
constinit thread_local CurrentCache current;

// This thread's caches, which go back to their arenas when it ends.
class ThreadCaches {
 public:
  ~ThreadCaches() {
    current = {.thread_ended = true};
    for (const Entry& entry : entries_) {
      if (const auto core = entry.core.lock()) core->RemoveCache(entry.cache);
    }
  }

  ThreadCache* For(const std::shared_ptr<ArenaCore>& core) {
    for (const Entry& entry : entries_) {
      if (entry.arena == core->id()) return entry.cache;
    }
    std::erase_if(entries_, [](const Entry& entry) { return entry.core.expired(); });
    entries_.push_back({core->id(), core, core->AddCache()});
    return entries_.back().cache;
  }

 private:
  struct Entry {
    uint64_t arena;
    std::weak_ptr<ArenaCore> core;
    ThreadCache* cache;
  };
  std::vector<Entry> entries_;
};

[[gnu::noinline]] ThreadCache* SwitchCache(const std::shared_ptr<ArenaCore>& core) try {
  if (current.thread_ended) return nullptr;
  thread_local ThreadCaches caches;
  current = {core->id(), caches.For(core)};
  return current.cache;
} catch (const std::bad_alloc&) {
  return nullptr;
}

ThreadCache* CacheFor(const std::shared_ptr<ArenaCore>& core) {
  return current.arena == core->id() ? current.cache : SwitchCache(core);
}

}  // namespace
}  // namespace internal

Arena::Arena(const ArenaOptions& options)
    : core_(std::make_shared<internal::ArenaCore>(options.limit)) {}

Arena::~Arena() = default;

void* Arena::Allocate(size_t bytes, size_t alignment) {
  internal::ThreadCache* cache = internal::CacheFor(core_);
  void* block =
      cache != nullptr && internal::IsSmall(bytes, alignment) ? cache->Pop(bytes) : nullptr;
  if (block == nullptr) block = core_->Allocate(bytes, alignment, cache);
  if (block != nullptr) internal::Unpoison(block, bytes);
  return block;
}

void Arena::Deallocate(void* block, size_t bytes, size_t alignment) {
  internal::Poison(block, bytes);
  internal::ThreadCache* cache = internal::CacheFor(core_);
  if (cache != nullptr && internal::IsSmall(bytes, alignment) && cache->Push(block, bytes)) return;
  core_->Deallocate(block, bytes, alignment, cache);
}

bool Arena::Resize(void* block, size_t bytes, size_t new_bytes, size_t alignment) {
  return core_->Resize(block, bytes, new_bytes, alignment, internal::CacheFor(core_));
}

AllocatorStats Arena::Stats() const { return core_->Stats(); }

size_t Arena::Trim() { return core_->Trim(internal::CacheFor(core_)); }

bool Arena::Owns(const void* address) const {
  return core_->Owns(reinterpret_cast<uintptr_t>(address));
}

}  // namespace aliquot
