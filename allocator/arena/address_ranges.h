// A set of addresses, kept as maximal ranges and searchable by size.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>

#include "aliquot/allocator/allocator.h"

namespace aliquot::internal {

// The addresses [begin, end).
struct AddressRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  size_t size() const { return end - begin; }
  bool empty() const { return begin >= end; }
  void* data() const { return reinterpret_cast<void*>(begin); }

  // The pages that lie wholly within the range, and those that it touches.
  AddressRange Inner(size_t page) const { return {(begin + page - 1) & -page, end & -page}; }
  AddressRange Outer(size_t page) const { return {begin & -page, (end + page - 1) & -page}; }

  AddressRange Within(AddressRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// Not thread-safe. If a change throws std::bad_alloc, addresses may be lost from the set, but none
// is ever in it twice.
class AddressRanges {
 public:
  // Adds addresses that are not in the set, and returns the range that they became part of.
  AddressRange Add(AddressRange range);

  // Removes addresses that are all in the set.
  void Remove(AddressRange range);

  // The range that has `address`, or an empty one.
  AddressRange Find(uintptr_t address) const;

  // The smallest range, and of those the lowest, with room for an aligned block; it is returned
  // from the block's address on. Empty if there is none.
  AddressRange BestFit(size_t bytes, size_t alignment) const;

  // From the end of each range to its beginning, in order of address.
  const absl::btree_map<uintptr_t, uintptr_t>& begins() const { return begins_; }

 private:
  absl::btree_map<uintptr_t, uintptr_t> begins_;
  absl::btree_set<std::pair<size_t, uintptr_t>> by_size_;
};

}  // namespace aliquot::internal
