// Online best fit with coalescing, over address space that grows as needed.
#pragma once

#include <cstddef>

#include "allocator/arena/page_pool.h"
#include "allocator/arena/range_set.h"

namespace aliquot::internal {

// Only free ranges are recorded, so any part of a block may be given back. It never touches the
// bytes that it hands out. Not thread-safe. Methods throw std::bad_alloc if malloc fails.
class BestFit {
 public:
  // Reserves address space `reserve_bytes` at a time. `pages` must outlive it.
  BestFit(PagePool& pages, size_t reserve_bytes) : pages_(pages), reserve_bytes_(reserve_bytes) {}
  BestFit(const BestFit&) = delete;
  BestFit& operator=(const BestFit&) = delete;
  ~BestFit();

  // One block, or up to `count` side by side if its hole has room. Empty if there is no memory.
  Range Take(size_t bytes, size_t alignment, size_t count = 1);

  // Takes exactly this range, if it is free or just past the end.
  bool TakeAt(Range range);

  void Give(Range range);

  // Trims the page pool, and unmaps the addresses of free pages as well.
  void ReleaseAddresses();

  bool Owns(uintptr_t address) const { return !mapped_.Find(address).empty(); }

 private:
  bool GrowTo(uintptr_t end);
  bool Grow(size_t bytes, size_t alignment);
  void DropReserve();

  PagePool& pages_;
  size_t reserve_bytes_;
  Range reserve_;  // Reserved and not yet committed.
  RangeSet mapped_;
  RangeSet free_;
};

}  // namespace aliquot::internal
