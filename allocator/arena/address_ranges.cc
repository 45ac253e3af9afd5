#include "allocator/arena/address_ranges.h"

namespace aliquot::internal {

AddressRange AddressRanges::Add(AddressRange range) {
  auto next = begins_.lower_bound(range.begin);
  if (next != begins_.end() && next->first == range.begin) {
    by_size_.erase({next->first - next->second, next->second});
    range.begin = next->second;
    next = begins_.erase(next);
  }
  if (next != begins_.end() && next->second == range.end) {
    by_size_.erase({next->first - next->second, next->second});
    range.end = next->first;
    next->second = range.begin;
  } else {
    begins_.insert(next, {range.end, range.begin});
  }
  by_size_.insert({range.size(), range.begin});
  return range;
}

void AddressRanges::Remove(AddressRange range) {
  const auto whole = begins_.upper_bound(range.begin);
  const AddressRange before{whole->second, range.begin};
  const AddressRange after{range.end, whole->first};
  by_size_.erase({after.end - before.begin, before.begin});
  if (after.empty()) {
    begins_.erase(whole);
  } else {
    whole->second = after.begin;
    by_size_.insert({after.size(), after.begin});
  }
  if (!before.empty()) {
    begins_.insert({before.end, before.begin});
    by_size_.insert({before.size(), before.begin});
  }
}

AddressRange AddressRanges::Find(uintptr_t address) const {
  const auto found = begins_.upper_bound(address);
  if (found == begins_.end() || found->second > address) return {};
  return {found->second, found->first};
}

AddressRange AddressRanges::BestFit(size_t bytes, size_t alignment) const {
  // If the tightest range is badly aligned, go on to one that is large enough wherever it starts.
  for (const size_t least : {bytes, bytes + alignment - 1}) {
    const auto found = by_size_.lower_bound({least, 0});
    if (found == by_size_.end()) break;
    const auto [size, begin] = *found;
    const AddressRange aligned{(begin + alignment - 1) & -alignment, begin + size};
    if (aligned.begin + bytes <= aligned.end) return aligned;
  }
  return {};
}

}  // namespace aliquot::internal
