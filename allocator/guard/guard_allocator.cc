#include "aliquot/allocator/guard/guard_allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <limits>
#include <map>
#include <vector>

#include "aliquot/allocator/status.h"
#include "allocator/guard/fill.h"
#include "allocator/guard/inspector.h"
#include "allocator/guard/poison.h"
#include "allocator/system/fork_safe_mutex.h"

namespace aliquot {
namespace {

using internal::Fill;
using Contents = internal::GuardInspector::Contents;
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
  Contents contents = Contents::kUnknown;
  std::string origin;

  bool released() const { return contents == Contents::kFreed; }
  std::byte* start() const { return data - front; }
  size_t open_bytes() const { return front + bytes + back; }
  size_t held_bytes() const { return open_bytes() + page; }
  size_t held_alignment() const { return std::max(alignment, page); }

  GuardFault Fault(Kind kind, ptrdiff_t begin = 0, ptrdiff_t end = 0) const {
    return {kind, data, bytes, begin, end, origin};
  }
};

// Released blocks that are kept from reuse.
struct Quarantine {
  std::deque<const void*> blocks;  // The oldest first.
  size_t bytes = 0;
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
  if (block.released() && block.page > 0) return;  // It is barred.
  inspect(Kind::kUnderrun, Fill::kRedZone, block.start(), block.front);
  inspect(Kind::kOverrun, Fill::kRedZone, block.data + block.bytes, block.back);
  if (block.released()) inspect(Kind::kWriteAfterFree, Fill::kReleased, block.data, block.bytes);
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
    case Kind::kDeviceMemory:
      return out << "refused " << fault.bytes << " bytes: a guard cannot watch a device's memory";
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
    const internal::Lock lock(mutex);
    const auto found = blocks.find(data);
    if (found == blocks.end()) return faults.push_back({Kind::kForeignFree, data, bytes});
    Block& block = found->second;
    if (block.released()) return faults.push_back(block.Fault(Kind::kDoubleFree));
    if (bytes != block.bytes || alignment != block.alignment) {
      faults.push_back(block.Fault(Kind::kWrongSize));
    }
    Inspect(block, faults);
    Fence(Fill::kReleased, block.data, block.bytes);
    if (block.page > 0) mprotect(block.start(), block.open_bytes(), PROT_NONE);
    block.contents = Contents::kFreed;
    const bool is_large =
        options.large_quarantine_bytes > 0 && block.held_bytes() > options.quarantine_bytes;
    Quarantine& quarantine = is_large ? large : ordinary;
    quarantine.blocks.push_back(data);
    quarantine.bytes += block.held_bytes();
    stats.live_bytes -= block.bytes;
    ++stats.releases;
  }

  // The oldest block of a quarantine that is over its limit, or with `all`, of any.
  std::optional<Block> TakeOldest(bool all) {
    const internal::Lock lock(mutex);
    const bool has_ordinary = ordinary.bytes > (all ? 0 : options.quarantine_bytes);
    const bool has_large =
        all ? large.bytes > 0
            : large.blocks.size() > 1 && large.bytes > options.large_quarantine_bytes;
    if (!has_ordinary && !has_large) return std::nullopt;
    Quarantine& quarantine = has_ordinary ? ordinary : large;
    Block block = std::move(blocks.extract(quarantine.blocks.front()).mapped());
    quarantine.blocks.pop_front();
    quarantine.bytes -= block.held_bytes();
    stats.held_bytes -= block.held_bytes();
    return block;
  }

  // Gives those back, and says whether there were any.
  bool Evict(bool all, Faults& faults) {
    for (bool any = false;; any = true) {
      const std::optional<Block> block = TakeOldest(all);
      if (!block) return any;
      Inspect(*block, faults);
      GiveBack(*block);
    }
  }

  Block* BlockAt(const void* address) ALIQUOT_REQUIRES(mutex) {
    const auto after = blocks.upper_bound(address);
    if (after == blocks.begin()) return nullptr;
    Block& block = std::prev(after)->second;
    return address < block.data + block.bytes ? &block : nullptr;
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
  std::atomic<Fill> fresh_fill = Fill::kFresh;

  internal::ForkSafeMutex mutex;
  std::map<const void*, Block> blocks ALIQUOT_GUARDED_BY(mutex);
  Quarantine ordinary ALIQUOT_GUARDED_BY(mutex);
  Quarantine large ALIQUOT_GUARDED_BY(mutex);
  AllocatorStats stats ALIQUOT_GUARDED_BY(mutex);
};

GuardAllocator::GuardAllocator(Allocator& upstream, GuardOptions options)
    : state_(std::make_unique<State>(upstream, std::move(options))) {}

GuardAllocator::~GuardAllocator() {
  Faults faults;
  for (const auto& [data, block] : state_->blocks) {
    Inspect(block, faults);
    if (!block.released() && state_->options.report_leaks)
      faults.push_back(block.Fault(Kind::kLeak));
    state_->GiveBack(block);
  }
  state_->Report(faults);
}

void* GuardAllocator::Allocate(size_t bytes, size_t alignment) {
  State& state = *state_;
  Block block;
  void* start = nullptr;
  if (device_access() != nullptr) {
    state.Report({{Kind::kDeviceMemory, nullptr, bytes}});
  } else if (bytes <= kMaxRequest && alignment <= kMaxRequest) {
    block = LayOut(bytes, alignment, state.options);
    if (state.options.origin) block.origin = state.options.origin();
    start = state.upstream.Allocate(block.held_bytes(), block.held_alignment());
    // The quarantine must not be why a program runs out of memory.
    Faults faults;
    if (start == nullptr && state.Evict(/*all=*/true, faults)) {
      start = state.upstream.Allocate(block.held_bytes(), block.held_alignment());
    }
    state.Report(faults);
  }
  if (start == nullptr) {
    const internal::Lock lock(state.mutex);
    ++state.stats.failures;
    return nullptr;
  }
  std::byte* const data = block.data = static_cast<std::byte*>(start) + block.front;
  Fence(Fill::kRedZone, block.start(), block.front);
  Fence(Fill::kRedZone, data + bytes, block.back);
  internal::Paint(state.fresh_fill, data, bytes);
  internal::Unpoison(data, bytes);
  if (block.page > 0) mprotect(block.start() + block.open_bytes(), block.page, PROT_NONE);

  const internal::Lock lock(state.mutex);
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
  state_->Evict(/*all=*/false, faults);
  state_->Report(faults);
}

AllocatorStats GuardAllocator::Stats() const {
  const internal::Lock lock(state_->mutex);
  return state_->stats;
}

size_t GuardAllocator::Trim() {
  internal::GuardInspector(*this).EmptyQuarantine();
  return state_->upstream.Trim();
}

DeviceAccess* GuardAllocator::device_access() const { return state_->upstream.device_access(); }

size_t GuardAllocator::Verify() {
  Faults faults;
  {
    const internal::Lock lock(state_->mutex);
    for (const auto& [data, block] : state_->blocks) Inspect(block, faults);
  }
  return state_->Report(faults);
}

size_t GuardAllocator::fault_count() const { return state_->fault_count; }

void GuardAllocator::ReportWriteBetweenSlices(const void* block, size_t begin, size_t end) {
  Faults faults;
  {
    const internal::Lock lock(state_->mutex);
    faults = {state_->blocks.at(block).Fault(
        Kind::kWriteBetweenSlices, static_cast<ptrdiff_t>(begin), static_cast<ptrdiff_t>(end))};
  }
  state_->Report(faults);
}

namespace internal {

std::optional<GuardInspector::Found> GuardInspector::Find(const void* address) const {
  const Lock lock(state_.mutex);
  const Block* block = state_.BlockAt(address);
  if (block == nullptr) return std::nullopt;
  return Found{block->data, block->bytes, block->contents};
}

std::string GuardInspector::OriginOf(const void* address) const {
  const Lock lock(state_.mutex);
  const Block* block = state_.BlockAt(address);
  return block == nullptr ? "" : block->origin;
}

void GuardInspector::Mark(const void* address, Contents contents) const {
  const Lock lock(state_.mutex);
  Block* block = state_.BlockAt(address);
  if (block != nullptr && !block->released()) block->contents = contents;
}

void GuardInspector::Verify(const void* address) const {
  Faults faults;
  {
    const Lock lock(state_.mutex);
    if (const Block* block = state_.BlockAt(address)) Inspect(*block, faults);
  }
  state_.Report(faults);
}

void GuardInspector::EmptyQuarantine() const {
  Faults faults;
  state_.Evict(/*all=*/true, faults);
  state_.Report(faults);
}

Fill GuardInspector::fresh_fill() const { return state_.fresh_fill; }

void GuardInspector::SetFreshFill(Fill fill) const { state_.fresh_fill = fill; }

}  // namespace internal

}  // namespace aliquot
