#include "aliquot/allocator/guard/guard_allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <vector>

#include "aliquot/allocator/status.h"
#include "allocator/guard/fill.h"
#include "allocator/guard/poison.h"

namespace aliquot {
namespace {

using internal::Fill;
using Kind = GuardFault::Kind;
using Faults = std::vector<GuardFault>;

constexpr size_t kMaxRedZoneBytes = size_t{1} << 30;
constexpr size_t kMaxRequest = std::numeric_limits<size_t>::max() / 8;  // Sums cannot overflow.

// One upstream allocation: a red zone, the caller's bytes, a red zone, and perhaps a guard page.
struct Block {
  size_t bytes = 0;
  size_t alignment = 0;
  size_t front = 0;  // The red zones.
  size_t back = 0;
  size_t page = 0;  // Zero without a guard page.
  std::byte* data = nullptr;
  bool released = false;
  std::string origin;

  std::byte* start() const { return data - front; }
  size_t open_bytes() const { return front + bytes + back; }
  size_t held_bytes() const { return open_bytes() + page; }
  size_t held_alignment() const { return std::max(alignment, page); }

  GuardFault Fault(Kind kind, ptrdiff_t begin = 0, ptrdiff_t end = 0) const {
    return {kind, data, bytes, begin, end, origin};
  }
};

Block LayOut(size_t bytes, size_t alignment, const GuardOptions& options) {
  const size_t red_zone = std::min(options.red_zone_bytes, kMaxRedZoneBytes);
  Block block{bytes, alignment, RoundUp(red_zone, alignment), std::max<size_t>(red_zone, 1)};
  if (!options.guard_pages) return block;
  block.page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t rounded = RoundUp(bytes, alignment);
  block.back = rounded - bytes;
  block.front = RoundUp(red_zone + rounded, block.held_alignment()) - rounded;
  return block;
}

void Fence(Fill fill, std::byte* data, size_t bytes) {
  internal::Unpoison(data, bytes);
  internal::Paint(fill, data, bytes);
  internal::Poison(data, bytes);
}

// Reports damage to the bytes that the caller may not write, and mends it so that it counts once.
void Inspect(const Block& block, Faults& faults) {
  const auto inspect = [&](Kind kind, Fill fill, std::byte* data, size_t bytes) {
    if (const auto damage = internal::FindDamage(fill, data, bytes)) {
      faults.push_back(
          block.Fault(kind, data + damage->begin - block.data, data + damage->end - block.data));
      internal::Paint(fill, data, bytes);
    }
    internal::Poison(data, bytes);
  };
  if (block.released && block.page > 0) return;  // It is barred.
  inspect(Kind::kUnderrun, Fill::kRedZone, block.start(), block.front);
  inspect(Kind::kOverrun, Fill::kRedZone, block.data + block.bytes, block.back);
  if (block.released) inspect(Kind::kWriteAfterFree, Fill::kReleased, block.data, block.bytes);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const GuardFault& fault) {
  const std::string block =
      Text("a block of ", fault.bytes, " bytes at ", fault.block,
           fault.origin.empty() ? "" : ", allocated at " + fault.origin + ",");
  const std::string written =
      Text(": bytes [", fault.begin, ", ", fault.end, ") of ", block, " were written");
  switch (fault.kind) {
    case Kind::kOverrun:
      return out << "overrun" << written;
    case Kind::kUnderrun:
      return out << "underrun" << written;
    case Kind::kWriteAfterFree:
      return out << "write after free" << written;
    case Kind::kWriteBetweenSlices:
      return out << "write into padding or a dead slice" << written;
    case Kind::kDoubleFree:
      return out << "double free: " << block << " was already freed";
    case Kind::kForeignFree:
      return out << "foreign free: " << block << " is not a live block of this allocator";
    case Kind::kWrongSize:
      return out << "wrong size: " << block << " was freed with another size or alignment";
    case Kind::kLeak:
      return out << "leak: " << block << " was never freed";
  }
  return out;
}

struct GuardAllocator::State {
  State(Allocator& upstream, GuardOptions options)
      : upstream(upstream), options(std::move(options)) {}

  void GiveBack(const Block& block) {
    if (block.page > 0) mprotect(block.start(), block.held_bytes(), PROT_READ | PROT_WRITE);
    internal::Unpoison(block.start(), block.held_bytes());
    upstream.Deallocate(block.start(), block.held_bytes(), block.held_alignment());
  }

  void Release(void* data, size_t bytes, size_t alignment, Faults& faults) {
    const std::lock_guard lock(mutex);
    const auto found = blocks.find(data);
    if (found == blocks.end()) return faults.push_back({Kind::kForeignFree, data, bytes});
    Block& block = found->second;
    if (block.released) return faults.push_back(block.Fault(Kind::kDoubleFree));
    if (bytes != block.bytes || alignment != block.alignment) {
      faults.push_back(block.Fault(Kind::kWrongSize));
    }
    Inspect(block, faults);
    Fence(Fill::kReleased, block.data, block.bytes);
    if (block.page > 0) mprotect(block.start(), block.open_bytes(), PROT_NONE);
    block.released = true;
    quarantine.push_back(data);
    quarantined_bytes += block.held_bytes();
    stats.live_bytes -= block.bytes;
    ++stats.releases;
  }

  // Gives back the oldest released blocks until at most `keep` bytes of them are left.
  size_t Evict(size_t keep, Faults& faults) {
    for (size_t evicted = 0;;) {
      std::unique_lock lock(mutex);
      if (quarantined_bytes <= keep) return evicted;
      const Block block = std::move(blocks.extract(quarantine.front()).mapped());
      quarantine.pop_front();
      quarantined_bytes -= block.held_bytes();
      stats.held_bytes -= block.held_bytes();
      lock.unlock();
      Inspect(block, faults);
      GiveBack(block);
      evicted += block.held_bytes();
    }
  }

  size_t Report(const Faults& faults) {
    for (const GuardFault& fault : faults) {
      ++fault_count;
      if (options.on_fault) {
        options.on_fault(fault);
      } else {
        std::fputs(Text("aliquot: ", fault, '\n').c_str(), stderr);
      }
    }
    return faults.size();
  }

  Allocator& upstream;
  const GuardOptions options;
  std::atomic<size_t> fault_count = 0;

  std::mutex mutex;  // Guards what follows.
  std::map<const void*, Block> blocks;
  std::deque<const void*> quarantine;  // The oldest first.
  size_t quarantined_bytes = 0;
  AllocatorStats stats;
};

GuardAllocator::GuardAllocator(Allocator& upstream, GuardOptions options)
    : state_(std::make_unique<State>(upstream, std::move(options))) {}

GuardAllocator::~GuardAllocator() {
  Faults faults;
  for (const auto& [data, block] : state_->blocks) {
    Inspect(block, faults);
    if (!block.released && state_->options.report_leaks) faults.push_back(block.Fault(Kind::kLeak));
    state_->GiveBack(block);
  }
  state_->Report(faults);
}

void* GuardAllocator::Allocate(size_t bytes, size_t alignment) {
  State& state = *state_;
  Block block;
  void* start = nullptr;
  if (bytes <= kMaxRequest && alignment <= kMaxRequest) {
    block = LayOut(bytes, alignment, state.options);
    if (state.options.origin) block.origin = state.options.origin();
    start = state.upstream.Allocate(block.held_bytes(), block.held_alignment());
    // The quarantine must not be why a program runs out of memory.
    Faults faults;
    if (start == nullptr && state.Evict(0, faults) > 0) {
      start = state.upstream.Allocate(block.held_bytes(), block.held_alignment());
    }
    state.Report(faults);
  }
  if (start == nullptr) {
    const std::lock_guard lock(state.mutex);
    ++state.stats.failures;
    return nullptr;
  }
  std::byte* const data = block.data = static_cast<std::byte*>(start) + block.front;
  Fence(Fill::kRedZone, block.start(), block.front);
  Fence(Fill::kRedZone, data + bytes, block.back);
  internal::Paint(Fill::kFresh, data, bytes);
  internal::Unpoison(data, bytes);
  if (block.page > 0) mprotect(block.start() + block.open_bytes(), block.page, PROT_NONE);

  const std::lock_guard lock(state.mutex);
  AllocatorStats& stats = state.stats;
  ++stats.allocations;
  stats.peak_live_bytes = std::max(stats.peak_live_bytes, stats.live_bytes += bytes);
  stats.peak_held_bytes = std::max(stats.peak_held_bytes, stats.held_bytes += block.held_bytes());
  state.blocks.emplace(data, std::move(block));
  return data;
}

void GuardAllocator::Deallocate(void* block, size_t bytes, size_t alignment) {
  Faults faults;
  state_->Release(block, bytes, alignment, faults);
  state_->Evict(state_->options.quarantine_bytes, faults);
  state_->Report(faults);
}

AllocatorStats GuardAllocator::Stats() const {
  const std::lock_guard lock(state_->mutex);
  return state_->stats;
}

size_t GuardAllocator::Trim() {
  Faults faults;
  state_->Evict(0, faults);
  state_->Report(faults);
  return state_->upstream.Trim();
}

size_t GuardAllocator::Verify() {
  Faults faults;
  {
    const std::lock_guard lock(state_->mutex);
    for (const auto& [data, block] : state_->blocks) Inspect(block, faults);
  }
  return state_->Report(faults);
}

size_t GuardAllocator::fault_count() const { return state_->fault_count; }

void GuardAllocator::ReportWriteBetweenSlices(const void* block, size_t begin, size_t end) {
  std::unique_lock lock(state_->mutex);
  const Faults faults = {state_->blocks.at(block).Fault(
      Kind::kWriteBetweenSlices, static_cast<ptrdiff_t>(begin), static_cast<ptrdiff_t>(end))};
  lock.unlock();
  state_->Report(faults);
}

}  // namespace aliquot
