// Places items one after another, each in the lowest hole that holds it.
#pragma once

#include <cstdint>
#include <vector>

#include "allocator/plan/occupancy.h"
#include "allocator/plan/solver.h"

namespace aliquot::internal {

// The plan from one pass by falling size, and the problem's own bound.
Knowledge FirstPlan(const Problem& problem);

// Each step is one pass in one of several orders, which take turns. The items that a pass leaves
// above the target come first in that order's next pass.
class Greedy : public Solver {
 public:
  // Those with different `stream`s try different orders first.
  Greedy(const Problem& problem, int stream);

  int64_t Step(int64_t target, Knowledge& known) override;
  // One pass by falling size.
  Offsets PlaceBySize(bool best_fit);

 private:
  enum class Rank { kSize, kLoadThenSize, kLoadThenLength, kLength, kArea };
  struct Order {
    Rank rank;
    std::vector<int> items = {};
    int passes = 0;
  };

  void Sort(Order& order);
  Offsets Place(const std::vector<int>& order, bool best_fit);

  const Problem& problem_;
  Occupancy occupancy_;
  Random random_;
  std::vector<Order> orders_;
  std::vector<int64_t> peaks_;  // For each item, the highest load in its sections.
  size_t turn_;                 // Starts past the order that gave the first plan.
  bool owes_best_fit_;
  int64_t work_ = 0;
};

}  // namespace aliquot::internal
