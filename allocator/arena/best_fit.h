// Online best fit with coalescing, over address space that grows as needed.
#pragma once

#include <cstddef>

#include "allocator/arena/address_ranges.h"
#include "allocator/arena/page_pool.h"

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

  struct Placement {
    AddressRange range;
    bool zeroed = false;  // Each of the pool's units that lies wholly within it.
  };
  // One block, or up to `count` side by side if its hole has room. Empty if there is no memory.
  Placement Take(size_t bytes, size_t alignment, size_t count, Residency residency);

  // Takes exactly this range, if it is free or just past the end.
  bool TakeAt(AddressRange range, Residency residency);

  void Give(AddressRange range);

  // Unmaps the free pages, which the pool must have decommitted.
  void ReleaseAddresses();

  const AddressRanges& mapped() const { return mapped_; }

 private:
  bool GrowTo(uintptr_t end);
  bool Grow(size_t bytes, size_t alignment);
  void DropReserve();

  PagePool& pages_;
  size_t reserve_bytes_;
  AddressRange reserve_;  // Reserved, and not yet part of `mapped_`.
  AddressRanges mapped_;
  AddressRanges free_;
};

}  // namespace aliquot::internal
