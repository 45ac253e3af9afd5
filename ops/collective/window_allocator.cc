#include "ops/collective/window_allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace aliquot::internal {
namespace {

size_t BlockBytes(size_t bytes) { return RoundUp(std::max<size_t>(bytes, 1), kAlignment); }

AddressRange AddressesOf(const void* data, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  return {begin, begin + bytes};
}

}  // namespace

WindowAllocator::WindowAllocator(std::span<std::byte> window) : window_(window) {
  if (!window.empty()) free_.Add(AddressesOf(window.data(), window.size()));
}

int64_t WindowAllocator::OffsetOf(const void* data) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(window_.data());
  return offset < window_.size() ? static_cast<int64_t>(offset) : -1;
}

void* WindowAllocator::Allocate(size_t bytes, size_t alignment) {
  if (bytes <= window_.size() && alignment <= window_.size()) {
    const size_t size = BlockBytes(bytes);
    const Lock lock(mutex_);
    if (const AddressRange fit = free_.BestFit(size, std::max(alignment, kAlignment));
        !fit.empty()) {
      free_.Remove(AddressesOf(fit.data(), size));
      const auto offset = static_cast<size_t>(OffsetOf(fit.data()));
      ++stats_.allocations;
      stats_.live_bytes += bytes;
      stats_.held_bytes = std::max(stats_.held_bytes, offset + size);
      stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes);
      stats_.peak_held_bytes = std::max(stats_.peak_held_bytes, stats_.held_bytes);
      return fit.data();
    }
  }
  return DefaultAllocator().Allocate(bytes, alignment);
}

void WindowAllocator::Deallocate(void* block, size_t bytes, size_t alignment) {
  if (OffsetOf(block) < 0) return DefaultAllocator().Deallocate(block, bytes, alignment);
  const Lock lock(mutex_);
  free_.Add(AddressesOf(block, BlockBytes(bytes)));
  ++stats_.releases;
  stats_.live_bytes -= bytes;
}

AllocatorStats WindowAllocator::Stats() const {
  const Lock lock(mutex_);
  return stats_;
}

// Gives back the pages above the last live block.
size_t WindowAllocator::Trim() {
  const Lock lock(mutex_);
  const AddressRange top = free_.Find(AddressesOf(window_.data(), window_.size()).end - 1);
  if (top.empty()) return 0;
  const size_t keep = RoundUp<size_t>(OffsetOf(top.data()), sysconf(_SC_PAGESIZE));
  if (keep >= stats_.held_bytes ||
      madvise(window_.data() + keep, stats_.held_bytes - keep, MADV_REMOVE) != 0) {
    return 0;
  }
  return std::exchange(stats_.held_bytes, keep) - keep;
}

}  // namespace aliquot::internal
