#include "allocator/arena/arena_core.h"

#include <algorithm>
#include <cstring>
#include <ctime>
#include <new>
#include <thread>
#include <tuple>

#include "allocator/arena/size_map.h"
#include "allocator/guard/poison.h"
#include "allocator/system/pages.h"

namespace aliquot::internal {
namespace {

// It has no destructor, so it may be read after those of the thread have run.
constinit thread_local bool thread_caches_ended = false;

AddressRange BlockRange(const void* block, size_t rounded_bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(block);
  return {begin, begin + rounded_bytes};
}

// Clears a block, but for a part that is known to be clear.
void ClearAround(AddressRange block, AddressRange clear) {
  if (clear.empty()) clear = {block.end, block.end};
  std::memset(block.data(), 0, clear.begin - block.begin);
  std::memset(reinterpret_cast<void*>(clear.end), 0, block.end - clear.end);
  Reveal(block.data(), block.size());
}

std::chrono::nanoseconds CpuTime(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// If malloc has no memory for the arena's own records, addresses or idle pages are lost, which is
// better than failing to free a block. The caller holds whatever lock `function` requires.
template <typename Function>
void DespiteBadAlloc(Function function) ABSL_NO_THREAD_SAFETY_ANALYSIS try {
  function();
} catch (const std::bad_alloc&) {
  return;
}

}  // namespace

// This thread's caches, which go back to their arenas when it ends.
class ArenaCore::CacheOwner {
 public:
  ~CacheOwner() {
    thread_caches_ended = true;
    for (const Entry& entry : entries_) {
      const std::shared_ptr<ArenaCore> core = entry.core.lock();
      if (core != nullptr && entry.cache != nullptr) core->RemoveCache(entry.cache);
    }
  }

  ThreadCache* For(ArenaCore& core) {
    for (Entry& entry : entries_) {
      if (entry.arena != &core || entry.core.expired()) continue;
      // Another thread may have ended since it was refused.
      if (entry.cache == nullptr && ++entry.calls_without == 0) entry.cache = core.AddCache();
      return entry.cache;
    }
    std::erase_if(entries_, [](const Entry& entry) { return entry.core.expired(); });
    entries_.push_back({&core, core.weak_from_this(), core.AddCache()});
    return entries_.back().cache;
  }

 private:
  struct Entry {
    const ArenaCore* arena;
    std::weak_ptr<ArenaCore> core;
    ThreadCache* cache;
    uint8_t calls_without = 0;  // It wraps round.
  };
  std::vector<Entry> entries_;
};

ArenaCore::ArenaCore(const ArenaSettings& settings)
    : settings_(settings),
      // A memory tool would take the forecast's look into a block for a misuse.
      forecasts_(settings.frugal && !settings.all_blocks_are_written && !kMemoryToolIsWatching),
      pages_(settings.limit, settings.frugal, settings.huge_pages),
      spaces_{BestFit(pages_, size_t{64} << 20), BestFit(pages_, size_t{256} << 20),
              BestFit(pages_, size_t{16} << 30)},
      decay_(pages_),
      mutex_({.before = [this] { BeforeFork(); }, .in_child = [this] { InForkedChild(); }}) {}

ArenaCore::~ArenaCore() {
  StopScavenger();
  if (!settings_.in_size_map) return;
  for (const BestFit& space : spaces_) {
    for (const auto& [end, begin] : space.mapped().begins()) SizeMap::Forget({begin, end});
  }
}

ThreadCache* ArenaCore::Cache() try {
  if (const Slot& slot = ThisThreadsSlot(); slot.IsThisThreads()) return slot.cache;
  if (thread_caches_ended) return nullptr;
  thread_local CacheOwner owner;
  return owner.For(*this);
} catch (const std::bad_alloc&) {
  return nullptr;
}

ThreadCache* ArenaCore::AddCache() {
  if (settings_.limit < kLeastRoomyLimit) return nullptr;
  // Each may keep 180 KiB, which would add up in a program with hundreds of waiting threads.
  static const size_t most_caches = std::max(48U, 2 * std::thread::hardware_concurrency());
  const Lock lock(mutex_);
  if (settings_.frugal && caches_.size() >= most_caches) return nullptr;
  ThreadCache* cache = caches_.emplace_back(std::make_unique<ThreadCache>()).get();
  // The short cut tells a memory tool nothing.
  if (Slot& slot = ThisThreadsSlot(); slot.thread == nullptr && !kMemoryToolIsWatching) {
    slot.cache = cache;
    slot.thread = __builtin_thread_pointer();
  }
  return cache;
}

void ArenaCore::RemoveCache(ThreadCache* cache) {
  const Lock lock(mutex_);
  if (Slot& slot = ThisThreadsSlot(); slot.IsThisThreads()) slot.thread = nullptr;
  MergeCounters(cache);
  Drain(cache);
  spare_shares_ += cache->borrowed_shares;
  std::erase_if(caches_, [cache](const auto& owned) { return owned.get() == cache; });
  WakeScavenger();
}

void* ArenaCore::Allocate(size_t bytes, size_t alignment, Wish wish) {
  ThreadCache* cache = Cache();
  void* block = cache != nullptr && SpaceOf(bytes, alignment) != Space::kLarge
                    ? cache->Allocate(bytes, alignment)
                    : nullptr;
  if (block == nullptr) return AllocateShared(bytes, alignment, wish, cache);
  Unpoison(block, bytes);
  return wish == Wish::kZeros ? std::memset(block, 0, bytes) : block;
}

void ArenaCore::Deallocate(void* block, size_t bytes, size_t alignment) {
  Poison(block, bytes);
  ThreadCache* cache = Cache();
  if (cache == nullptr || SpaceOf(bytes, alignment) == Space::kLarge ||
      !cache->Deallocate(block, bytes, alignment)) {
    DeallocateShared(block, bytes, alignment, cache);
  }
}

void* ArenaCore::AllocateShared(size_t bytes, size_t alignment, Wish wish, ThreadCache* cache) {
  ThreadCache::Bin* bin = nullptr;
  if (cache != nullptr && cache->room > 0 && SpaceOf(bytes, alignment) != Space::kLarge) {
    bin = &cache->BinFor(bytes, alignment);
  }
  AddressRange block, clear;
  size_t growth = 0;
  {
    const Lock lock(mutex_);
    MergeCounters(cache);
    const size_t held = pages_.held_bytes();
    const auto [taken, zeroed] =
        Take(bytes, alignment, wish, bin != nullptr ? bin->depth / 2 : 1, cache);
    if (taken.empty()) {
      ++failures_;
      return nullptr;
    }
    if (bin != nullptr) {
      for (uintptr_t spare = taken.end - bin->block_bytes; spare > taken.begin;
           spare -= bin->block_bytes) {
        cache->Put(*bin, reinterpret_cast<void*>(spare));
      }
      Enlarge(*cache);
    }
    ++allocations_;
    AddLive(static_cast<int64_t>(bytes));
    block = {taken.begin, taken.begin + bytes};
    if (zeroed) clear = block.Inner(pages_.unit_bytes());
    growth = pages_.held_bytes() - std::min(held, pages_.held_bytes());
  }
  if (settings_.frugal && growth > 0) malloc_trimmer_.NoteGrowth(growth);
  Unpoison(block.data(), bytes);
  if (wish == Wish::kZeros) ClearAround(block, clear);
  return block.data();
}

void ArenaCore::DeallocateShared(void* block, size_t bytes, size_t alignment, ThreadCache* cache) {
  const Lock lock(mutex_);
  MergeCounters(cache);
  const AddressRange range = BlockRange(block, RoundedSize(bytes, alignment));
  if (const Space space = SpaceOf(bytes, alignment); space == Space::kLarge) {
    GiveLarge(range);
  } else {
    Give(space, range);
    if (cache != nullptr) {
      Enlarge(*cache);
      Shed(*cache, SizeClassOf(bytes, alignment), cache->BinFor(bytes, alignment).depth / 2);
      if (cache->room <= 0) Drain(cache);
    }
  }
  ++releases_;
  AddLive(-static_cast<int64_t>(bytes));
  WakeScavenger();
}

bool ArenaCore::Resize(void* block, size_t bytes, size_t new_bytes, size_t alignment) {
  const Space space = SpaceOf(bytes, alignment);
  if (new_bytes > kMaxBlockBytes || space != SpaceOf(new_bytes, alignment)) return false;
  const AddressRange range = BlockRange(block, RoundedSize(bytes, alignment));
  const uintptr_t new_end = range.begin + RoundedSize(new_bytes, alignment);
  ThreadCache* cache = Cache();
  const Lock lock(mutex_);
  MergeCounters(cache);
  if (new_end > range.end) {
    try {
      const Residency residency = settings_.frugal ? Residency::kAsFound : Residency::kResident;
      if (!Addresses(space).TakeAt({range.end, new_end}, residency)) return false;
    } catch (const std::bad_alloc&) {
      return false;
    }
    decay_.NoteUse(new_end - range.end);
  }
  forecast_.Forget(range.begin);
  if (new_bytes > bytes) Unpoison(static_cast<char*>(block) + bytes, new_bytes - bytes);
  if (new_bytes < bytes) Poison(static_cast<char*>(block) + new_bytes, bytes - new_bytes);
  if (new_end < range.end) Give(space, {new_end, range.end});
  AddLive(static_cast<int64_t>(new_bytes - bytes));
  WakeScavenger();
  return true;
}

bool ArenaCore::Charge(size_t bytes) {
  const Lock lock(mutex_);
  const bool fits = pages_.Charge(bytes);
  ++(fits ? allocations_ : failures_);
  if (fits) AddLive(static_cast<int64_t>(bytes));
  return fits;
}

void ArenaCore::Discharge(size_t bytes) {
  const Lock lock(mutex_);
  pages_.Discharge(bytes);
  ++releases_;
  AddLive(-static_cast<int64_t>(bytes));
}

AllocatorStats ArenaCore::Stats() {
  const Lock lock(mutex_);
  int64_t live = live_;
  AllocatorStats stats{.held_bytes = pages_.held_bytes() + pages_.charged_bytes(),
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

void ArenaCore::RestartStats() {
  ThreadCache* own = Cache();
  const Lock lock(mutex_);
  MergeCounters(own);
  uint64_t released = releases_;
  for (const auto& cache : caches_) released += cache->releases.get();
  allocations_ -= released;
  releases_ -= released;
  failures_ = 0;
  peak_live_ = 0;
  pages_.ResetPeak();
}

size_t ArenaCore::Trim() {
  ThreadCache* cache = Cache();
  const Lock lock(mutex_);
  Drain(cache);
  const size_t bytes = Release(SIZE_MAX);
  Decommit();
  if (AddressSpaceIsLimited()) ReleaseAddresses();
  return bytes;
}

bool ArenaCore::Owns(const void* address) {
  const Lock lock(mutex_);
  return std::ranges::any_of(spaces_, [address](const BestFit& space) {
    return !space.mapped().Find(reinterpret_cast<uintptr_t>(address)).empty();
  });
}

BestFit::Placement ArenaCore::Take(size_t bytes, size_t alignment, Wish wish, size_t count,
                                   ThreadCache* cache) {
  if (bytes > std::min(kMaxBlockBytes, pages_.limit()) || alignment > kMaxBlockBytes) return {};
  const Space space = SpaceOf(bytes, alignment);
  bytes = RoundedSize(bytes, alignment);
  BestFit::Placement placed = Place(space, bytes, alignment, wish, count);
  if (placed.range.empty()) {
    // Give up all that can be spared, and try again, at last on units of the block's own.
    Drain(cache);
    ReleaseAddresses();
    placed = Place(space, bytes, alignment, wish, 1);
    if (placed.range.empty()) {
      placed = Place(space, bytes, std::max(alignment, pages_.unit_bytes()), wish, 1);
    }
    if (placed.range.empty()) ReleaseAddresses();
  }
  return placed;
}

BestFit::Placement ArenaCore::Place(Space space, size_t bytes, size_t alignment, Wish wish,
                                    size_t count) {
  const bool large = bytes > kSmallBytes;
  const bool zeros = wish == Wish::kZeros;
  const bool could_be_resident = pages_.idle_bytes() >= bytes / 2;
  Residency residency = settings_.frugal && !large ? Residency::kAsFound : Residency::kResident;
  BestFit::Placement placed;
  try {
    if (forecasts_ && large && !could_be_resident && bytes >= 4 * kHugePageBytes)
      forecast_.Foreclose();
    if (forecasts_ && large && !forecast_.Trusts(bytes, zeros)) {
      residency = wish == Wish::kHugePages ? Residency::kUntouchedHuge : Residency::kUntouched;
    }
    placed = Addresses(space).Take(bytes, alignment, count, residency);
    if (placed.range.empty()) return {};
    decay_.NoteUse(placed.range.size());
    const AddressRange starts{placed.range.begin, placed.range.end - bytes};
    if (settings_.in_size_map &&
        !(SizeMap::Adopt(starts.begin, *this, space) && SizeMap::Adopt(starts.end, *this, space))) {
      throw std::bad_alloc();
    }
    if (forecasts_ && large) {
      if (residency == Residency::kResident) {
        forecast_.NoteTrusted(placed.range, zeros);
      } else {
        forecast_.NoteDenied(placed.range, zeros, could_be_resident);
      }
    }
    return placed;
  } catch (const std::bad_alloc&) {
    if (!placed.range.empty()) Give(space, placed.range);
    return {};
  }
}

void ArenaCore::Give(Space space, AddressRange range) {
  DespiteBadAlloc([&]() ALIQUOT_REQUIRES(mutex_) { Addresses(space).Give(range); });
}

void ArenaCore::GiveLarge(AddressRange range) {
  const bool worth_keeping = !forecasts_ || forecast_.Retire(range.begin);
  Give(Space::kLarge, range);
  if (worth_keeping) return;
  // So idle memory is resident, and the system stops charging for a vast block at once.
  DespiteBadAlloc([&]()
                      ALIQUOT_REQUIRES(mutex_) { pages_.Drop(range.Inner(pages_.unit_bytes())); });
  if (range.size() >= 16 * kHugePageBytes) Decommit();
}

// Gives back all but `keep` of the cached blocks of one class, neighbours at one go.
void ArenaCore::Shed(ThreadCache& cache, size_t size_class, size_t keep) {
  ThreadCache::Bin& bin = cache.bins[size_class];
  while (bin.count > keep) {
    AddressRange run = BlockRange(cache.Take(bin), bin.block_bytes);
    for (; bin.count > keep; cache.Take(bin)) {
      const AddressRange next = BlockRange(bin.blocks[bin.count - 1], bin.block_bytes);
      if (next.begin != run.end && next.end != run.begin) break;
      run = {std::min(run.begin, next.begin), std::max(run.end, next.end)};
    }
    Give(size_class < kTinyClasses ? Space::kTiny : Space::kSmall, run);
  }
}

// Lends a full cache more room, if there is any to spare.
void ArenaCore::Enlarge(ThreadCache& cache) {
  if (cache.room > 0 || spare_shares_ == 0 ||
      cache.borrowed_shares == ThreadCache::kMaxBorrowedShares) {
    return;
  }
  --spare_shares_;
  ++cache.borrowed_shares;
  cache.room += ThreadCache::kShareBytes;
}

void ArenaCore::Drain(ThreadCache* cache) {
  if (cache == nullptr) return;
  for (size_t i = 0; i < kSizeClasses; ++i) Shed(*cache, i, 0);
}

void ArenaCore::MergeCounters(ThreadCache* cache) {
  if (cache == nullptr) return;
  allocations_ += cache->allocations.get();
  releases_ += cache->releases.get();
  peak_live_ = std::max(peak_live_, live_ + cache->peak.get());
  live_ += cache->live.get();
  for (OneWriterCounter* counter :
       {&cache->allocations, &cache->releases, &cache->live, &cache->peak}) {
    counter->set(0);
  }
}

void ArenaCore::AddLive(int64_t change) {
  live_ += change;
  peak_live_ = std::max(peak_live_, live_);
}

size_t ArenaCore::Release(size_t bytes) {
  const size_t before = pages_.held_bytes();
  DespiteBadAlloc([&]() ALIQUOT_REQUIRES(mutex_) { pages_.Release(bytes); });
  return before - pages_.held_bytes();
}

void ArenaCore::Decommit() {
  DespiteBadAlloc([&]() ALIQUOT_REQUIRES(mutex_) {
    for (const AddressRange run : pages_.Decommit()) SizeMap::Forget(run);
  });
}

void ArenaCore::ReleaseAddresses() {
  Release(SIZE_MAX);
  DespiteBadAlloc([&]() ALIQUOT_REQUIRES(mutex_) {
    for (const AddressRange run : pages_.Decommit()) SizeMap::Forget(run);
    for (BestFit& space : spaces_) space.ReleaseAddresses();
  });
}

void ArenaCore::WakeScavenger() {
  if (!settings_.frugal || scavenging_ || pages_.idle_bytes() < Decay::kLeastIdleBytes) return;
  decay_.Wake(Decay::Clock::now());
  scavenger_ = Ticker::Start([this] { return Scavenge(); });
  scavenging_ = scavenger_ != nullptr;
  // With nobody to release it later, little may be kept.
  if (!scavenging_ && pages_.idle_bytes() > 2 * pages_.slack_bytes()) {
    Release(pages_.idle_bytes() - pages_.slack_bytes());
    Decommit();
  }
}

std::optional<std::chrono::nanoseconds> ArenaCore::Scavenge() {
  const size_t resident = ProcessResidentBytes();
  const auto work = CpuTime(CLOCK_PROCESS_CPUTIME_ID) - CpuTime(CLOCK_THREAD_CPUTIME_ID);
  size_t surplus = 0;
  {
    const Lock lock(mutex_);
    DespiteBadAlloc([&]() ALIQUOT_REQUIRES(mutex_) {
      surplus = decay_.Surplus(Decay::Clock::now(), resident, work);
    });
  }
  // A little at a time, so that other threads get the lock.
  const bool releases = surplus > 0;
  while (surplus > 0) {
    const Lock lock(mutex_);
    const size_t released = Release(std::min(surplus, 8 * kHugePageBytes));
    surplus = released > 0 ? surplus - std::min(surplus, released) : 0;
  }
  const Lock lock(mutex_);
  if (releases) Decommit();
  if (!decay_.may_sleep() || pages_.idle_bytes() >= Decay::kLeastIdleBytes) return decay_.period();
  scavenging_ = false;
  return std::nullopt;
}

void ArenaCore::StopScavenger() {
  std::unique_ptr<Ticker> scavenger;
  {
    const Lock lock(mutex_);
    scavenger = std::move(scavenger_);
  }
  scavenger.reset();
  const Lock lock(mutex_);
  if (scavenger_ == nullptr) scavenging_ = false;
}

// Idle pages would fault in both processes anyway. With none left, neither needs a scavenger until
// it frees something, and Python sees no thread to warn of.
void ArenaCore::BeforeFork() {
  if (!settings_.frugal) return;
  StopScavenger();
  const Lock lock(mutex_);
  Release(SIZE_MAX);
  Decommit();
}

void ArenaCore::InForkedChild() {
  // Another thread may have started one since, which was not forked and cannot be joined.
  std::ignore = scavenger_.release();
  scavenging_ = false;
  // New threads will have the addresses of those that were not forked.
  for (Slot& slot : slots_) {
    if (!slot.IsThisThreads()) slot.thread = nullptr;
  }
}

}  // namespace aliquot::internal
