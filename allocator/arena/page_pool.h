// Which pages of an arena have memory behind them.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <absl/container/btree_set.h>
#include <absl/container/flat_hash_map.h>

#include "allocator/arena/address_ranges.h"
#include "allocator/system/pages.h"

namespace aliquot::internal {

// What is to be behind a new block.
enum class Residency : uint8_t {
  kAsFound,    // Whatever is there.
  kResident,   // Idle memory from anywhere, or else huge pages: for a block that will be written.
  kUntouched,  // Nothing, until it is written.
  kUntouchedHuge,  // The same, but then a huge page at a time.
};

// Keeps account of each 2 MiB page, in units. A unit is held from its first use until it is
// released, and idle while it is held and no block touches it. A page that is needed takes over the
// memory of an idle one, so holes between blocks cost addresses but no memory. Not thread-safe.
class PagePool {
 public:
  // Never holds more than `limit` bytes. A frugal pool's unit is the system's page, and whenever it
  // takes new memory it releases as much that is idle. Otherwise the unit is as large as can be.
  PagePool(size_t limit, bool frugal, bool huge_pages);

  size_t unit_bytes() const { return unit_bytes_; }
  size_t limit() const { return limit_; }
  size_t held_bytes() const { return held_bytes_; }
  size_t peak_held_bytes() const { return peak_held_bytes_; }
  size_t idle_bytes() const { return held_bytes_ - used_bytes_; }
  size_t movable_bytes() const { return movable_pages_ * kHugePageBytes; }  // Of the idle ones.

  // How much may be idle beside blocks. Releasing that would break up huge pages for little gain.
  size_t slack_bytes() const { return 2 * kHugePageBytes + used_bytes_ / 16; }

  void ResetPeak() { peak_held_bytes_ = held_bytes_ + charged_bytes_; }

  // Makes whole, reserved pages usable, unless the system will not promise that much memory.
  [[nodiscard]] bool Commit(AddressRange pages);

  enum class Outcome : uint8_t {
    kRefused,
    kDirty,
    kZeroed,  // Each unit that lies wholly within the block.
  };
  // Holds every unit that `block` touches.
  [[nodiscard]] Outcome Use(AddressRange block, Residency residency);

  // Counts memory that lies outside the pool towards its limit and its peak, if it fits.
  [[nodiscard]] bool Charge(size_t bytes);
  void Discharge(size_t bytes) { charged_bytes_ -= bytes; }
  size_t charged_bytes() const { return charged_bytes_; }

  // Notes that no block touches these units any more.
  void Rest(AddressRange units);

  // Releases units that no block touches.
  void Drop(AddressRange units);

  // Releases about this much, from the idlest pages first, and says how much that was.
  size_t Release(size_t bytes);

  // Makes the pages that hold nothing reserved again, so that the system does not charge for them.
  std::vector<AddressRange> Decommit();

 private:
  using Units = std::bitset<kHugePageBytes / 4096>;

  struct Page {
    Units held;
    Units used;
    // As of the last Recount.
    size_t held_bytes = 0;
    size_t used_bytes = 0;
    size_t idleness = 0;  // Its idle bytes, or kMovable.
    bool huge = false;    // The advice that the system has.
    bool may_move = false;
    bool was_moved_to = false;
  };
  static constexpr size_t kMovable = kHugePageBytes + 1;

  Page& PageAt(uintptr_t address) { return pages_.find(address & -kHugePageBytes)->second; }
  Units UnitsOf(uintptr_t page, AddressRange units) const;
  bool IsUsed(uintptr_t unit);
  void Recount(uintptr_t address, Page& page);
  bool Hold(uintptr_t address, AddressRange block, Residency residency);
  bool TakeOverIdlePage(uintptr_t address, Page& page);
  size_t room() const { return limit_ - charged_bytes_; }
  void KeepToLimit();
  void ReleaseIdlestPage();
  void MakeUpFor(size_t new_bytes);

  const bool frugal_;
  const bool huge_pages_;
  const size_t unit_bytes_;
  const size_t limit_;
  size_t held_bytes_ = 0;
  size_t used_bytes_ = 0;
  size_t charged_bytes_ = 0;
  size_t peak_held_bytes_ = 0;
  size_t owed_bytes_ = 0;  // Taken while there was idle memory, and not yet made up for.
  size_t movable_pages_ = 0;
  size_t move_targets_ = 0;
  absl::flat_hash_map<uintptr_t, Page> pages_;  // Those that are committed.
  // By idleness and address. Best fit favours low addresses, so the last is the least missed.
  absl::btree_set<std::pair<size_t, uintptr_t>> idle_;
};

// Under a lower limit, huge pages and the caches of threads would take up too much of it.
inline constexpr size_t kLeastRoomyLimit = size_t{64} << 20;

}  // namespace aliquot::internal
