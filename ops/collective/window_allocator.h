// Hands out one rank's part of the shared window.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <span>

#include "aliquot/allocator/allocator.h"

namespace aliquot::internal {

// Best fit within `window`, which is aligned to a page and outlives it. What does not fit comes
// from the default allocator. The bookkeeping lies outside the window, where no other rank can
// reach it.
class WindowAllocator final : public Allocator {
 public:
  explicit WindowAllocator(std::span<std::byte> window);

  void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override;
  AllocatorStats Stats() const override;  // Of the window alone.
  size_t Trim() override;

  // Where the bytes lie in the window, or -1 if they do not.
  int64_t OffsetOf(const void* data) const;

 private:
  using Gaps = std::map<size_t, size_t>;  // Offset and size.

  void AddGap(size_t offset, size_t bytes);
  Gaps::iterator RemoveGap(Gaps::iterator gap);

  const std::span<std::byte> window_;
  mutable std::mutex mutex_;
  Gaps gaps_;
  std::set<std::pair<size_t, size_t>> gaps_by_size_;
  AllocatorStats stats_;  // What is held is everything below the highest byte handed out.
};

}  // namespace aliquot::internal
