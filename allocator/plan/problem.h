// The form in which the solvers see a planning problem. Time is reduced to sections, the maximal
// sets of ranges that are live together, and items are sorted, so that neither the spacing of time
// nor the order of the buffers is left in it.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "aliquot/allocator/plan/planner.h"

namespace aliquot::internal {

// The bytes [low, high) of an item, taken in the sections [first, last).
struct Piece {
  int first = 0;
  int last = 0;
  int64_t low = 0;
  int64_t high = 0;

  int64_t size() const { return high - low; }
  bool Meets(const Piece& other) const { return first < other.last && other.first < last; }
  auto operator<=>(const Piece&) const = default;
};

// What moves as one: a buffer, or a whole group.
struct Item {
  int first = 0;  // Its pieces lie within the sections [first, last).
  int last = 0;
  int64_t size = 0;
  int64_t alignment = 1;  // Its offset is `residue` more than a multiple of this.
  int64_t residue = 0;
  std::optional<int64_t> pin;
  std::vector<Piece> pieces;  // Largest first. They may overlap.

  // The lowest offset from `offset` on that its alignment allows.
  int64_t AlignUp(int64_t offset) const {
    if ((alignment & (alignment - 1)) == 0) return offset + ((residue - offset) & (alignment - 1));
    return offset + ((residue - offset) % alignment + alignment) % alignment;
  }
  bool IsRectangle() const {
    return pieces.empty() || (pieces.size() == 1 && pieces[0].size() == size);
  }
  auto operator<=>(const Item&) const = default;
};

// An offset for each item.
using Offsets = std::vector<int64_t>;

struct Problem {
  struct Member {
    int item = 0;
    int64_t offset = 0;  // Within the item.
  };

  // Fails as PlanArena does.
  static absl::StatusOr<Problem> From(const std::vector<PlanBuffer>& buffers);

  // Works out the fields below `members` from the items.
  void Measure(int sections);

  int sections() const { return static_cast<int>(load.size()); }
  int64_t Height(const Offsets& offsets) const;

  std::vector<Item> items;
  std::vector<Member> members;  // One for each buffer.
  std::vector<int64_t> load;    // Live bytes in each section.
  int64_t grain = 1;            // Divides every offset that an item can have.
  int64_t unit = 1;             // Divides the height of any plan in which nothing can sink.
  int64_t peak = 0;             // Of `load`.
  int64_t bound = 0;            // No plan is lower: the peak, raised for padding and pins.
};

inline int64_t RoundUp(int64_t bytes, int64_t grain) {
  return grain == 1 ? bytes : (bytes + grain - 1) / grain * grain;
}

}  // namespace aliquot::internal
