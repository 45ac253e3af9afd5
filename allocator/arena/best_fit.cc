#include "allocator/arena/best_fit.h"

#include <algorithm>
#include <vector>

#include "allocator/guard/poison.h"
#include "allocator/system/pages.h"

namespace aliquot::internal {

BestFit::~BestFit() {
  for (const auto& [end, begin] : mapped_.begins()) {
    Unpoison(AddressRange{begin, end}.data(), end - begin);
    UnmapPages(AddressRange{begin, end}.data(), end - begin);
  }
  DropReserve();
}

BestFit::Placement BestFit::Take(size_t bytes, size_t alignment, size_t count,
                                 Residency residency) {
  if (bytes > pages_.limit()) return {};
  AddressRange hole = free_.BestFit(bytes, alignment);
  if (hole.empty() && Grow(bytes, alignment)) hole = free_.BestFit(bytes, alignment);
  if (hole.empty()) return {};
  const AddressRange blocks{hole.begin, hole.begin + std::min(count, hole.size() / bytes) * bytes};
  const PagePool::Outcome outcome = pages_.Use(blocks, residency);
  if (outcome == PagePool::Outcome::kRefused) return {};
  free_.Remove(blocks);
  return {blocks, outcome == PagePool::Outcome::kZeroed};
}

bool BestFit::TakeAt(AddressRange range, Residency residency) {
  const uintptr_t free_end = std::max(range.begin, free_.Find(range.begin).end);
  if (free_end < range.end && (free_end != reserve_.begin || !GrowTo(range.end))) return false;
  if (pages_.Use(range, residency) == PagePool::Outcome::kRefused) return false;
  free_.Remove(range);
  return true;
}

void BestFit::Give(AddressRange range) {
  const size_t unit = pages_.unit_bytes();
  pages_.Rest(free_.Add(range).Inner(unit).Within(range.Outer(unit)));
}

bool BestFit::GrowTo(uintptr_t end) {
  const AddressRange added = AddressRange{reserve_.begin, end}.Outer(kHugePageBytes);
  if (added.end > reserve_.end || !pages_.Commit(added)) return false;
  reserve_.begin = added.end;
  Poison(added.data(), added.size());
  mapped_.Add(added);
  free_.Add(added);
  return true;
}

bool BestFit::Grow(size_t bytes, size_t alignment) {
  // BestFit() finds a range of this size wherever it starts.
  if (alignment > kAlignment) bytes += alignment;
  const AddressRange last = free_.Find(reserve_.begin - 1);
  const uintptr_t begin = last.empty() ? reserve_.begin : last.begin;
  if (begin + bytes <= reserve_.end) return GrowTo(begin + bytes);

  DropReserve();
  const size_t needed = RoundUp(bytes, kHugePageBytes);
  const size_t generous = AddressSpaceIsLimited() ? 8 * kHugePageBytes : reserve_bytes_;
  for (const size_t size : {std::max(needed, generous), needed}) {
    void* pages = ReservePages(size, kHugePageBytes);
    if (pages == nullptr) continue;
    AdviseHugePages(pages, size, false);
    reserve_ = {reinterpret_cast<uintptr_t>(pages), reinterpret_cast<uintptr_t>(pages) + size};
    if (GrowTo(reserve_.begin + bytes)) return true;
    DropReserve();
  }
  return false;
}

void BestFit::DropReserve() {
  UnmapPages(reserve_.data(), reserve_.size());
  reserve_ = {};
}

void BestFit::ReleaseAddresses() {
  DropReserve();
  std::vector<AddressRange> vacant;
  for (const auto& [end, begin] : free_.begins()) {
    const AddressRange pages = AddressRange{begin, end}.Inner(kHugePageBytes);
    if (!pages.empty()) vacant.push_back(pages);
  }
  for (const AddressRange pages : vacant) {
    free_.Remove(pages);
    mapped_.Remove(pages);
    Unpoison(pages.data(), pages.size());
    UnmapPages(pages.data(), pages.size());
  }
}

}  // namespace aliquot::internal
