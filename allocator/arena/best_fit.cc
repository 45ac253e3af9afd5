#include "allocator/arena/best_fit.h"

#include <algorithm>
#include <vector>

#include "allocator/guard/poison.h"
#include "allocator/system/pages.h"

namespace aliquot::internal {

BestFit::~BestFit() {
  for (const auto& [end, begin] : mapped_.begins()) {
    Unpoison(Range{begin, end}.data(), end - begin);
    UnmapPages(Range{begin, end}.data(), end - begin);
  }
  DropReserve();
}

Range BestFit::Take(size_t bytes, size_t alignment, size_t count) {
  if (bytes > pages_.limit()) return {};
  Range hole = free_.BestFit(bytes, alignment);
  if (hole.empty() && Grow(bytes, alignment)) hole = free_.BestFit(bytes, alignment);
  if (hole.empty()) return {};
  const Range blocks{hole.begin, hole.begin + std::min(count, hole.size() / bytes) * bytes};
  if (!pages_.Use(blocks)) return {};
  free_.Remove(blocks);
  return blocks;
}

bool BestFit::TakeAt(Range range) {
  const uintptr_t free_end = std::max(range.begin, free_.Find(range.begin).end);
  if (free_end < range.end && (free_end != reserve_.begin || !GrowTo(range.end))) return false;
  if (!pages_.Use(range)) return false;
  free_.Remove(range);
  return true;
}

void BestFit::Give(Range range) {
  const Range vacant = free_.Add(range).Inner(pages_.page_bytes());
  const Range touched = range.Outer(pages_.page_bytes());
  pages_.Rest({std::max(vacant.begin, touched.begin), std::min(vacant.end, touched.end)});
}

bool BestFit::GrowTo(uintptr_t end) {
  const Range added = Range{reserve_.begin, end}.Outer(pages_.page_bytes());
  if (added.end > reserve_.end || !CommitPages(added.data(), added.size())) return false;
  reserve_.begin = added.end;
  Poison(added.data(), added.size());
  mapped_.Add(added);
  free_.Add(added);
  return true;
}

bool BestFit::Grow(size_t bytes, size_t alignment) {
  // BestFit() finds a range of this size wherever it starts.
  if (alignment > kAlignment) bytes += alignment;
  const Range last = free_.Find(reserve_.begin - 1);
  const uintptr_t begin = last.empty() ? reserve_.begin : last.begin;
  if (begin + bytes <= reserve_.end) return GrowTo(begin + bytes);

  DropReserve();
  const size_t needed = RoundUp(bytes, kHugePageBytes);
  const size_t generous = AddressSpaceIsLimited() ? 8 * kHugePageBytes : reserve_bytes_;
  for (const size_t size : {std::max(needed, generous), needed}) {
    void* pages = ReservePages(size, kHugePageBytes);
    if (pages == nullptr) continue;
    AdviseHugePages(pages, size, pages_.page_bytes() == kHugePageBytes);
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
  pages_.Trim();
  DropReserve();
  std::vector<Range> vacant;
  for (const auto& [end, begin] : free_.begins()) {
    const Range pages = Range{begin, end}.Inner(pages_.page_bytes());
    if (!pages.empty()) vacant.push_back(pages);
  }
  for (const Range pages : vacant) {
    free_.Remove(pages);
    mapped_.Remove(pages);
    Unpoison(pages.data(), pages.size());
    UnmapPages(pages.data(), pages.size());
  }
}

}  // namespace aliquot::internal
