#include "allocator/plan/exhaustive.h"

#include <algorithm>
#include <utility>

namespace aliquot::internal {

Exhaustive::Exhaustive(const Problem& problem)
    : problem_(problem), same_alignment_(std::ranges::all_of(problem.items, [&](const Item& item) {
        return item.pin || item.alignment == problem.grain;
      })) {}

bool Exhaustive::Suits(const Problem& problem) {
  constexpr size_t kMaxPieces = 64;
  size_t pieces = 0;
  for (const Item& item : problem.items) pieces += item.pieces.size();
  return pieces <= kMaxPieces && !std::ranges::all_of(problem.items, &Item::IsRectangle);
}

// Adds both ways to resolve a collision, and returns false if there is no collision.
bool Exhaustive::Branch(Node& node) {
  const std::vector<Item>& items = problem_.items;
  for (int i = 0; i < std::ssize(items); ++i) {
    for (int j = 0; j < i; ++j) {
      const int64_t distance = node.offsets[j] - node.offsets[i];
      for (const Piece& a : items[i].pieces) {
        work_ += 4 * std::ssize(items[j].pieces);
        for (const Piece& b : items[j].pieces) {
          if (!a.Meets(b) || a.high <= distance + b.low || distance + b.high <= a.low) continue;
          node.rounds = 0;
          pending_.emplace_back(node).rules.push_back({i, j, a.high - b.low});
          pending_.emplace_back(std::move(node)).rules.push_back({j, i, b.high - a.low});
          return true;
        }
      }
    }
  }
  return false;
}

// Returns whether the node is a plan.
bool Exhaustive::Advance(Node node, Knowledge& known) {
  work_ += 100 + 8 * std::ssize(node.rules);
  bool raised = false;
  for (const auto& [lower, upper, distance] : node.rules) {
    if (node.offsets[upper] >= node.offsets[lower] + distance) continue;
    const Item& item = problem_.items[upper];
    node.offsets[upper] = item.AlignUp(node.offsets[lower] + distance);
    if (item.pin || node.offsets[upper] + item.size > capacity_) return false;
    raised = true;
  }
  if (raised) {
    // With one alignment, only rules in a circle can go on raising items for so long.
    if (!same_alignment_ || ++node.rounds <= node.offsets.size()) {
      pending_.push_back(std::move(node));
    }
    return false;
  }
  if (Branch(node)) return false;
  known.Offer(problem_, node.offsets);
  return true;
}

int64_t Exhaustive::Step(int64_t target, Knowledge& known) {
  if (std::exchange(capacity_, target) != target) {
    pending_ = {Node{}};
    for (const Item& item : problem_.items) {
      pending_[0].offsets.push_back(item.pin.value_or(item.residue));
    }
  }
  for (work_ = 1; work_ < kWorkPerStep;) {
    if (pending_.empty()) {
      known.bound = std::max(known.bound, target + 1);
      break;
    }
    Node node = std::move(pending_.back());
    pending_.pop_back();
    if (Advance(std::move(node), known)) break;
  }
  return work_;
}

}  // namespace aliquot::internal
