// A complete search for small problems whose items are not all rectangles.
#pragma once

#include <cstdint>
#include <vector>

#include "allocator/plan/solver.h"

namespace aliquot::internal {

// Keeps every item as low as a set of rules allows, and where two pieces collide, tries a rule for
// each of their two orders. Unlike `Search`, this finds plans in which items interlock.
class Exhaustive : public Solver {
 public:
  explicit Exhaustive(const Problem& problem);

  // Whether the problem needs this search, and is small enough for it.
  static bool Suits(const Problem& problem);

  int64_t Step(int64_t target, Knowledge& known) override;

 private:
  // The offset of `upper` is at least `distance` more than that of `lower`.
  struct Rule {
    int lower, upper;
    int64_t distance;
  };
  struct Node {
    Offsets offsets;
    std::vector<Rule> rules = {};
    size_t rounds = 0;  // Of raising items since the last rule was added.
  };

  bool Advance(Node node, Knowledge& known);
  bool Branch(Node& node);

  const Problem& problem_;
  bool same_alignment_;
  int64_t capacity_ = -1;
  std::vector<Node> pending_;
  int64_t work_ = 0;
};

}  // namespace aliquot::internal
