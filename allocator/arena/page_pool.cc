#include "allocator/arena/page_pool.h"

#include <algorithm>

#include "allocator/system/pages.h"

namespace aliquot::internal {
namespace {

// Under a lower limit, rounding to huge pages would take up too much of it.
constexpr size_t kLeastHugeLimit = size_t{64} << 20;
constexpr size_t kSmallPageBytes = size_t{64} << 10;

// Each place that a page has moved to may add two mappings, of which a process may have 65,530.
constexpr size_t kMaxMoveTargets = 8192;

void* At(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

PagePool::PagePool(size_t limit)
    : page_bytes_(limit >= kLeastHugeLimit ? kHugePageBytes : kSmallPageBytes),
      max_pages_(limit / page_bytes_),
      can_move_(page_bytes_ == kHugePageBytes) {}

bool PagePool::Use(Range block) {
  const Range pages = block.Outer(page_bytes_);
  size_t missing = 0;
  size_t resting = 0;
  for (uintptr_t page = pages.begin; page < pages.end; page += page_bytes_) {
    missing += held_.contains(page) ? 0 : 1;
    resting += idle_.count(page);
  }
  if (held_.size() - idle_.size() + resting + missing > max_pages_) return false;
  if (resting > 0) idle_.erase(idle_.lower_bound(pages.begin), idle_.lower_bound(pages.end));
  if (missing == 0) return true;

  for (uintptr_t page = pages.begin; page < pages.end; page += page_bytes_) {
    if (held_.insert(page).second) Supply(page);
  }
  peak_pages_ = std::max(peak_pages_, held_.size());
  return true;
}

void PagePool::Supply(uintptr_t page) {
  if (idle_.empty()) return;
  // Best fit favours low addresses, so the highest idle page is the least likely to be missed.
  const uintptr_t donor = *idle_.rbegin();
  if (!Move(donor, page)) {
    if (held_.size() <= max_pages_) return;
    PurgePages(At(donor), page_bytes_);
  }
  idle_.erase(donor);
  held_.erase(donor);
}

bool PagePool::Move(uintptr_t from, uintptr_t to) {
  if (!can_move_) return false;
  if (!moved_to_.contains(to)) {
    if (moved_to_.size() == kMaxMoveTargets) return false;
    moved_to_.insert(to);
  }
  can_move_ = MovePages(At(from), At(to), page_bytes_);
  return can_move_;
}

void PagePool::Rest(Range pages) {
  for (uintptr_t page = pages.begin; page < pages.end; page += page_bytes_) idle_.insert(page);
}

size_t PagePool::Trim() {
  const size_t bytes = idle_.size() * page_bytes_;
  for (const uintptr_t page : idle_) {
    PurgePages(At(page), page_bytes_);
    held_.erase(page);
  }
  idle_.clear();
  return bytes;
}

}  // namespace aliquot::internal
