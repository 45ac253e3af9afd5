#include "allocator/arena/page_pool.h"

#include <algorithm>
#include <bit>

#include "allocator/guard/poison.h"

namespace aliquot::internal {
namespace {

// Each place that a page has moved to may add two mappings, of which a process may have 65,530.
constexpr size_t kMaxMoveTargets = 8192;

size_t PoolUnitBytes(bool frugal, bool huge_pages) {
  if (frugal) return SystemPageBytes();
  return huge_pages ? kHugePageBytes : size_t{64} << 10;
}

AddressRange PageRange(uintptr_t address) { return {address, address + kHugePageBytes}; }

}  // namespace

PagePool::PagePool(size_t limit, bool frugal, bool huge_pages)
    : frugal_(frugal),
      huge_pages_(huge_pages && limit >= kLeastRoomyLimit),
      unit_bytes_(PoolUnitBytes(frugal, huge_pages_)),
      limit_(limit & -unit_bytes_) {}

PagePool::Units PagePool::UnitsOf(uintptr_t page, AddressRange units) const {
  const AddressRange part = units.Within(PageRange(page));
  if (part.empty()) return {};
  const int shift = std::countr_zero(unit_bytes_);
  return (~Units() >> (Units().size() - (part.size() >> shift))) << ((part.begin - page) >> shift);
}

bool PagePool::IsUsed(uintptr_t unit) {
  const auto found = pages_.find(unit & -kHugePageBytes);
  return found != pages_.end() && found->second.used[unit % kHugePageBytes / unit_bytes_];
}

void PagePool::Recount(uintptr_t address, Page& page) {
  const auto update = [this](const Units& units, size_t& bytes, size_t& total) {
    total -= bytes;
    bytes = units.all() ? kHugePageBytes : units.none() ? 0 : units.count() * unit_bytes_;
    total += bytes;
  };
  update(page.held, page.held_bytes, held_bytes_);
  update(page.used, page.used_bytes, used_bytes_);
  size_t idleness = page.held_bytes - page.used_bytes;
  if (idleness == kHugePageBytes && page.may_move) idleness = kMovable;
  if (idleness == page.idleness) return;
  if (page.idleness > 0) idle_.erase({page.idleness, address});
  if (page.idleness == kMovable) --movable_pages_;
  page.idleness = 0;
  if (idleness > 0) idle_.insert({idleness, address});
  if (idleness == kMovable) ++movable_pages_;
  page.idleness = idleness;
}

bool PagePool::Commit(AddressRange pages) {
  while (!pages.empty() && pages_.contains(pages.begin)) pages.begin += kHugePageBytes;
  if (pages.empty()) return true;
  if (!CommitPages(pages.data(), pages.size())) return false;
  for (; !pages.empty(); pages.begin += kHugePageBytes) pages_.try_emplace(pages.begin);
  return true;
}

PagePool::Outcome PagePool::Use(AddressRange block, Residency residency) {
  const AddressRange units = block.Outer(unit_bytes_);
  const AddressRange pages = block.Outer(kHugePageBytes);
  if (units.size() > room() - used_bytes_) {
    // Only its first and last units may be shared with other blocks.
    AddressRange needed = units;
    if (IsUsed(needed.begin)) needed.begin += unit_bytes_;
    if (!needed.empty() && IsUsed(needed.end - unit_bytes_)) needed.end -= unit_bytes_;
    if (needed.size() > room() - used_bytes_) return Outcome::kRefused;
  }
  if (!Commit(pages)) return Outcome::kRefused;

  const size_t held_before = held_bytes_;
  if (residency == Residency::kUntouched || residency == Residency::kUntouchedHuge) {
    Drop(block.Inner(unit_bytes_));
  }
  // The full pages go first, so that none of them is moved to where another is missing.
  bool dirty = false;
  for (const bool full : {true, false}) {
    for (uintptr_t page = pages.begin; page < pages.end; page += kHugePageBytes) {
      if ((PageAt(page).held_bytes == kHugePageBytes) == full)
        dirty |= Hold(page, block, residency);
    }
  }
  if (const AddressRange whole = block.Inner(kHugePageBytes);
      residency == Residency::kUntouchedHuge && huge_pages_ && !whole.empty()) {
    RenewAsHugePages(whole.data(), whole.size());
    for (uintptr_t page = whole.begin; page < whole.end; page += kHugePageBytes) {
      PageAt(page).huge = true;
    }
  }

  if (frugal_ && held_bytes_ > held_before) MakeUpFor(held_bytes_ - held_before);
  KeepToLimit();
  return dirty ? Outcome::kDirty : Outcome::kZeroed;
}

// Returns whether the block's own units of the page may have old contents.
bool PagePool::Hold(uintptr_t address, AddressRange block, Residency residency) {
  Page& page = PageAt(address);
  bool dirty = (page.held & UnitsOf(address, block.Inner(unit_bytes_))).any();
  bool full = page.held_bytes == kHugePageBytes;
  if (residency == Residency::kResident && page.used_bytes == 0) {
    if (!full && TakeOverIdlePage(address, page)) dirty = full = true;
    if (huge_pages_ && !page.huge) {
      RenewAsHugePages(PageRange(address).data(), kHugePageBytes);
      page.huge = true;
      dirty = false;
    }
    Poison(PageRange(address).data(),
           kHugePageBytes);  // Valgrind takes a new mapping to be in use.
    full |= huge_pages_;
    if (full) page.held = UnitsOf(address, PageRange(address));
  }
  if (page.huge && !full) {
    AdviseHugePages(PageRange(address).data(), kHugePageBytes, false);
    page.huge = false;
  }
  // Pages of small blocks stay where they are, since nothing would be moved back to them.
  page.may_move |= residency != Residency::kAsFound;
  const Units units = UnitsOf(address, block.Outer(unit_bytes_));
  page.held |= units;
  page.used |= units;
  Recount(address, page);
  return dirty;
}

// Where pages cannot be moved, the idle one is released, so that no more is held either way.
bool PagePool::TakeOverIdlePage(uintptr_t address, Page& page) {
  if (movable_pages_ == 0) return false;
  const uintptr_t from = idle_.rbegin()->second;
  Page& donor = PageAt(from);
  if (page.held_bytes > 0) PurgePages(PageRange(address).data(), kHugePageBytes);
  const bool moved = (page.was_moved_to || move_targets_ < kMaxMoveTargets) &&
                     MovePages(PageRange(from).data(), PageRange(address).data(), kHugePageBytes);
  if (moved) {
    page.huge = donor.huge;
    if (!std::exchange(page.was_moved_to, true)) ++move_targets_;
  }
  // Even after a move, for those who watch for memory that goes, such as a cache of RDMA keys.
  Drop(PageRange(from));
  return moved;
}

void PagePool::MakeUpFor(size_t new_bytes) {
  owed_bytes_ += new_bytes;
  while (owed_bytes_ > 0 && (movable_pages_ > 0 || idle_bytes() > slack_bytes())) {
    if (movable_pages_ > 0 && owed_bytes_ < kHugePageBytes) return;
    owed_bytes_ -= std::min(owed_bytes_, Release(1));
    if (idle_.empty()) break;
  }
  owed_bytes_ = 0;
}

bool PagePool::Charge(size_t bytes) {
  if (bytes > room() - used_bytes_) return false;
  charged_bytes_ += bytes;
  KeepToLimit();
  return true;
}

void PagePool::KeepToLimit() {
  if (held_bytes_ > room()) Release(held_bytes_ - room());
  peak_held_bytes_ = std::max(peak_held_bytes_, held_bytes_ + charged_bytes_);
}

void PagePool::Rest(AddressRange units) {
  if (units.empty()) return;
  for (uintptr_t address = units.begin & -kHugePageBytes; address < units.end;
       address += kHugePageBytes) {
    Page& page = PageAt(address);
    page.used &= ~UnitsOf(address, units);
    Recount(address, page);
  }
}

void PagePool::Drop(AddressRange units) {
  if (units.empty()) return;
  const AddressRange pages = units.Outer(kHugePageBytes);
  bool held = false;
  for (uintptr_t address = pages.begin; address < pages.end; address += kHugePageBytes) {
    const Page& page = PageAt(address);
    held = held || (page.held & UnitsOf(address, units)).any();
  }
  if (!held) return;
  for (const uintptr_t address : {pages.begin, pages.end - kHugePageBytes}) {
    // Or the system would fill the gap again.
    if (units.Within(PageRange(address)).size() < kHugePageBytes &&
        std::exchange(PageAt(address).huge, false)) {
      AdviseHugePages(PageRange(address).data(), kHugePageBytes, false);
    }
  }
  PurgePages(units.data(), units.size());
  for (uintptr_t address = pages.begin; address < pages.end; address += kHugePageBytes) {
    Page& page = PageAt(address);
    page.held &= ~UnitsOf(address, units);
    Recount(address, page);
  }
}

void PagePool::ReleaseIdlestPage() {
  const uintptr_t address = idle_.rbegin()->second;
  const Units used = PageAt(address).used;
  if (used.none()) return Drop(PageRange(address));
  uintptr_t begin = address;
  for (size_t unit = 0; unit * unit_bytes_ < kHugePageBytes; ++unit) {
    if (!used[unit]) continue;
    Drop({begin, address + unit * unit_bytes_});
    begin = address + (unit + 1) * unit_bytes_;
  }
  Drop({begin, address + kHugePageBytes});
}

size_t PagePool::Release(size_t bytes) {
  const size_t before = held_bytes_;
  while (before - held_bytes_ < bytes && !idle_.empty()) ReleaseIdlestPage();
  return before - held_bytes_;
}

std::vector<AddressRange> PagePool::Decommit() {
  AddressRanges vacant;
  for (const auto& [address, page] : pages_) {
    if (page.held_bytes == 0) vacant.Add(PageRange(address));
  }
  std::vector<AddressRange> runs;
  runs.reserve(vacant.begins().size());
  for (const auto& [end, begin] : vacant.begins()) {
    const AddressRange run = runs.emplace_back(AddressRange{begin, end});
    DecommitPages(run.data(), run.size());
    for (uintptr_t address = begin; address < end; address += kHugePageBytes) {
      if (PageAt(address).was_moved_to) --move_targets_;
      pages_.erase(address);
    }
  }
  return runs;
}

}  // namespace aliquot::internal
