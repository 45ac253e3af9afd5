#include "allocator/plan/parts.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace aliquot::internal {
namespace {

constexpr int kMaxNesting = 32;  // Keeps the cost linear.

struct Cutter {
  // `members` are in order of their first section.
  void Cut(std::span<const int> members, int64_t base, int depth) {
    for (size_t from = 0, to = 0; from < members.size(); from = to) {
      int last = items[members[to++]].last;
      for (; to < members.size() && items[members[to]].first < last; ++to) {
        last = std::max(last, items[members[to]].last);
      }
      Peel(members.subspan(from, to - from), last, base, depth);
    }
  }

  void Peel(std::span<const int> members, int last, int64_t base, int depth) {
    const int first = items[members[0]].first;
    // Lifting the others by a multiple of this keeps them aligned. It is 0 if they cannot be
    // lifted, or if one could reach round a rectangle to both sides.
    int64_t step = depth < kMaxNesting ? 1 : 0;
    for (const int i : members) {
      const auto [small, large] = std::minmax(step, items[i].alignment);
      step = step == 0 || items[i].pin || !items[i].IsRectangle() || large % small != 0 ? 0 : large;
    }
    std::vector<int> rest;
    for (const int i : members) {
      const Item& item = items[i];
      if (step > 0 && item.first == first && item.last == last && first < last &&
          item.residue == 0 && item.size % step == 0) {
        offsets[i] = std::exchange(base, base + item.size);
      } else {
        rest.push_back(i);
      }
    }
    if (rest.size() < members.size()) return Cut(rest, base, depth + 1);

    Part& part = parts.emplace_back(Part{.items = std::move(rest), .base = base});
    for (const int i : members) {
      Item& item = part.problem.items.emplace_back(std::move(items[i]));
      item.first -= first;
      item.last -= first;
      for (Piece& piece : item.pieces) {
        piece.first -= first;
        piece.last -= first;
      }
    }
    part.problem.Measure(last - first);
  }

  std::vector<Item>& items;
  Offsets& offsets;
  std::vector<Part> parts = {};
};

}  // namespace

std::vector<Part> CutIntoParts(Problem& whole, Offsets& offsets) {
  std::vector<int> all(whole.items.size());
  std::iota(all.begin(), all.end(), 0);
  Cutter cutter{whole.items, offsets};
  cutter.Cut(all, 0, 0);
  whole.items.clear();
  return std::move(cutter.parts);
}

}  // namespace aliquot::internal
