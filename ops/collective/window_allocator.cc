#include "ops/collective/window_allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace aliquot::internal {
namespace {

size_t BlockBytes(size_t bytes) { return RoundUp(std::max<size_t>(bytes, 1), kAlignment); }

}  // namespace

WindowAllocator::WindowAllocator(std::span<std::byte> window) : window_(window) {
  AddGap(0, window.size());
}

void WindowAllocator::AddGap(size_t offset, size_t bytes) {
  if (bytes == 0) return;
  gaps_.emplace(offset, bytes);
  gaps_by_size_.emplace(bytes, offset);
}

WindowAllocator::Gaps::iterator WindowAllocator::RemoveGap(Gaps::iterator gap) {
  gaps_by_size_.erase({gap->second, gap->first});
  return gaps_.erase(gap);
}

int64_t WindowAllocator::OffsetOf(const void* data) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(window_.data());
  return offset < window_.size() ? static_cast<int64_t>(offset) : -1;
}

void* WindowAllocator::Allocate(size_t bytes, size_t alignment) {
  if (bytes <= window_.size() && alignment <= window_.size()) {
    const size_t size = BlockBytes(bytes);
    const size_t slack = std::max(alignment, kAlignment) - kAlignment;
    const std::lock_guard lock(mutex_);
    const auto fit = gaps_by_size_.lower_bound({size + slack, 0});
    if (fit != gaps_by_size_.end()) {
      const auto [gap_bytes, gap_offset] = *fit;
      const auto base = reinterpret_cast<uintptr_t>(window_.data());
      const size_t offset = RoundUp<uintptr_t>(base + gap_offset, alignment) - base;
      RemoveGap(gaps_.find(gap_offset));
      AddGap(gap_offset, offset - gap_offset);
      AddGap(offset + size, gap_offset + gap_bytes - offset - size);
      ++stats_.allocations;
      stats_.live_bytes += bytes;
      stats_.held_bytes = std::max(stats_.held_bytes, offset + size);
      stats_.peak_live_bytes = std::max(stats_.peak_live_bytes, stats_.live_bytes);
      stats_.peak_held_bytes = std::max(stats_.peak_held_bytes, stats_.held_bytes);
      return window_.data() + offset;
    }
  }
  return DefaultAllocator().Allocate(bytes, alignment);
}

void WindowAllocator::Deallocate(void* block, size_t bytes, size_t alignment) {
  if (OffsetOf(block) < 0) return DefaultAllocator().Deallocate(block, bytes, alignment);
  size_t begin = OffsetOf(block);
  size_t end = begin + BlockBytes(bytes);
  const std::lock_guard lock(mutex_);
  auto next = gaps_.lower_bound(end);
  if (next != gaps_.end() && next->first == end) {
    end += next->second;
    next = RemoveGap(next);
  }
  if (next != gaps_.begin()) {
    if (const auto before = std::prev(next); before->first + before->second == begin) {
      begin = before->first;
      RemoveGap(before);
    }
  }
  AddGap(begin, end - begin);
  ++stats_.releases;
  stats_.live_bytes -= bytes;
}

AllocatorStats WindowAllocator::Stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

// Gives back the pages above the last live block.
size_t WindowAllocator::Trim() {
  const std::lock_guard lock(mutex_);
  if (gaps_.empty()) return 0;
  const auto [offset, bytes] = *gaps_.rbegin();
  const size_t keep = RoundUp<size_t>(offset, sysconf(_SC_PAGESIZE));
  if (offset + bytes != window_.size() || keep >= stats_.held_bytes ||
      madvise(window_.data() + keep, stats_.held_bytes - keep, MADV_REMOVE) != 0) {
    return 0;
  }
  return std::exchange(stats_.held_bytes, keep) - keep;
}

}  // namespace aliquot::internal
