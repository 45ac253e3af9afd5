// Hands out one rank's part of the shared window.
#pragma once

#include <span>

#include "aliquot/allocator/allocator.h"
#include "allocator/arena/address_ranges.h"
#include "allocator/system/mutex.h"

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
  const std::span<std::byte> window_;
  mutable Mutex mutex_;
  AddressRanges free_ ALIQUOT_GUARDED_BY(mutex_);
  // What is held is everything below the highest byte handed out.
  AllocatorStats stats_ ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace aliquot::internal
