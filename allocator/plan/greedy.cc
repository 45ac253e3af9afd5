#include "allocator/plan/greedy.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace aliquot::internal {
namespace {

// After this many passes an order starts afresh, shaken a little.
constexpr int kPassesPerOrder = 12;

std::vector<int64_t> PeakLoads(const Problem& problem) {
  const size_t count = problem.load.size();
  std::vector<int64_t> tree(count);
  tree.insert(tree.end(), problem.load.begin(), problem.load.end());
  for (size_t node = count; node-- > 1;) tree[node] = std::max(tree[2 * node], tree[2 * node + 1]);
  std::vector<int64_t> peaks;
  for (const Item& item : problem.items) {
    int64_t& peak = peaks.emplace_back();
    for (size_t left = count + item.first, right = count + item.last; left < right;
         left /= 2, right /= 2) {
      if (left % 2 == 1) peak = std::max(peak, tree[left++]);
      if (right % 2 == 1) peak = std::max(peak, tree[--right]);
    }
  }
  return peaks;
}

}  // namespace

Greedy::Greedy(const Problem& problem, int stream)
    : problem_(problem),
      occupancy_(problem),
      random_(stream),
      orders_{{Rank::kSize},
              {Rank::kLoadThenSize},
              {Rank::kLength},
              {Rank::kLoadThenLength},
              {Rank::kArea}},
      peaks_(PeakLoads(problem)),
      turn_(1 + 2 * static_cast<size_t>(stream)),
      owes_best_fit_(stream == 0) {
  // Only the first stream starts from the exact ranks of every order.
  for (Order& order : orders_) order.passes = stream == 0 ? 0 : kPassesPerOrder;
}

void Greedy::Sort(Order& order) {
  const double noise = order.passes == 0 ? 0 : random_.Fraction();
  std::vector<std::tuple<double, double, int>> keys;
  for (int i = 0; i < std::ssize(problem_.items); ++i) {
    const Item& item = problem_.items[i];
    const double shake = 1 + noise * random_.Fraction();
    const double size = shake * static_cast<double>(item.size);
    const double length = shake * (item.last - item.first);
    const auto peak = static_cast<double>(peaks_[i]);
    switch (order.rank) {
      case Rank::kSize:
        keys.emplace_back(-size, 0, i);
        break;
      case Rank::kLoadThenSize:
        keys.emplace_back(-peak, -size, i);
        break;
      case Rank::kLoadThenLength:
        keys.emplace_back(-peak, -length, i);
        break;
      case Rank::kLength:
        keys.emplace_back(-length, -size, i);
        break;
      case Rank::kArea:
        keys.emplace_back(-size * length, 0, i);
        break;
    }
  }
  std::sort(keys.begin(), keys.end());
  order.items.clear();
  for (const auto& [major, minor, i] : keys) {
    if (!problem_.items[i].pin) order.items.push_back(i);
  }
  work_ += 150 * std::ssize(keys);
}

Offsets Greedy::Place(const std::vector<int>& order, bool best_fit) {
  const std::vector<Item>& items = problem_.items;
  Offsets offsets(items.size());
  occupancy_.Clear();
  for (size_t i = 0; i < items.size(); ++i) {
    if (items[i].pin) occupancy_.Take(items[i], offsets[i] = *items[i].pin);
  }
  for (const int i : order) {
    offsets[i] = best_fit ? occupancy_.BestFit(items[i]) : occupancy_.FirstFit(items[i]);
    occupancy_.Take(items[i], offsets[i]);
  }
  work_ += 2 * occupancy_.TakeWork() + 100 * (std::ssize(items) + 1);
  return offsets;
}

Offsets Greedy::PlaceBySize(bool best_fit) {
  Order order{Rank::kSize};
  Sort(order);
  return Place(order.items, best_fit);
}

int64_t Greedy::Step(int64_t target, Knowledge& known) {
  // Best fit is slower and seldom lower, but no plan should lose to the usual method.
  if (owes_best_fit_) {
    owes_best_fit_ = false;
    known.Offer(problem_, PlaceBySize(true));
    return std::exchange(work_, 0);
  }
  Order& order = orders_[turn_++ % orders_.size()];
  if (order.passes % kPassesPerOrder == 0) Sort(order);
  ++order.passes;
  const Offsets offsets = Place(order.items, false);
  known.Offer(problem_, offsets);
  std::ranges::stable_partition(
      order.items, [&](int i) { return offsets[i] + problem_.items[i].size > target; });
  return std::exchange(work_, 0);
}

Knowledge FirstPlan(const Problem& problem) {
  Knowledge known = {.offsets = Greedy(problem, 0).PlaceBySize(false),
                     .bound = RoundUp(problem.bound, problem.unit)};
  known.height = problem.Height(known.offsets);
  return known;
}

}  // namespace aliquot::internal
