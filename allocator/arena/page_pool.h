// Which pages of an arena have memory behind them.
#pragma once

#include <cstddef>
#include <cstdint>

#include <absl/container/btree_set.h>
#include <absl/container/flat_hash_set.h>

#include "allocator/arena/range_set.h"

namespace aliquot::internal {

// A page is held from its first use until it is trimmed, and idle while no block touches it. A page
// that is needed takes over the memory of an idle one, so holes between blocks cost addresses but
// no memory. Not thread-safe.
class PagePool {
 public:
  // Never holds more than `limit` bytes.
  explicit PagePool(size_t limit);

  size_t page_bytes() const { return page_bytes_; }
  size_t limit() const { return max_pages_ * page_bytes_; }
  size_t held_bytes() const { return held_.size() * page_bytes_; }
  size_t peak_held_bytes() const { return peak_pages_ * page_bytes_; }

  // Holds every page that `block` touches. At the limit it changes nothing and returns false.
  [[nodiscard]] bool Use(Range block);

  // Notes that no block touches these whole pages any more.
  void Rest(Range pages);

  // Gives the idle pages back, and says how many bytes they had.
  size_t Trim();

 private:
  void Supply(uintptr_t page);
  bool Move(uintptr_t from, uintptr_t to);

  size_t page_bytes_;
  size_t max_pages_;
  size_t peak_pages_ = 0;
  bool can_move_;
  absl::flat_hash_set<uintptr_t> held_;
  absl::btree_set<uintptr_t> idle_;
  absl::flat_hash_set<uintptr_t> moved_to_;
};

}  // namespace aliquot::internal
