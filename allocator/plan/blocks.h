// A smaller problem whose plans are also plans for a larger one.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "allocator/plan/solver.h"

namespace aliquot::internal {

// Glues rectangles into larger ones: two with the same sections are stacked, and two of the same
// size are joined if one starts where the other ends. No section gets fuller, but a guess may rule
// out every good plan, so it can be undone. The problem must outlive this.
class Blocks {
 public:
  Blocks(const Problem& problem, uint64_t seed);

  // Starts again from single items, and glues all that it can.
  void Rebuild();
  // Takes a few blocks apart and glues again, and keeps the result unless it has more blocks.
  void Shake();

  // The blocks as a problem. It stays valid, and its indices too, until they change.
  const Problem& Coarsen();
  // The plan for the items that follows from one for the blocks.
  Offsets Refine(const Offsets& coarse) const;
  bool IsGlued(int block) const { return nodes_[roots_[block]].lower >= 0; }
  // Undoes the last gluing of each of these blocks.
  void Split(const std::vector<int>& blocks);

  int size() const { return static_cast<int>(roots_.size()); }
  // The work done since the last call.
  int64_t TakeWork();

 private:
  // The first nodes are the items.
  struct Node {
    int first = 0, last = 0;
    int64_t size = 0;
    int lower = -1, upper = -1;  // Its parts,
    int64_t rise = 0;            // and the offset of the second within it.
  };
  // Blocks whose edges have the same time and key can be glued.
  struct Edge {
    enum Side { kEnd, kStart, kTop };
    int time;
    int64_t key;  // Its size, or for a top edge its end, negated.
    Side side;
    uint32_t lot = 0;
    int block = 0;
    auto operator<=>(const Edge&) const = default;
  };
  struct Pair {
    double risk;
    int lower, upper;
    auto operator<=>(const Pair&) const = default;
  };

  bool CanGlue(int node) const;
  std::vector<Edge> ListEdges();
  std::vector<Pair> FindPairs();
  void Glue();

  const Problem& problem_;
  Problem coarse_;
  Random random_;
  std::vector<Node> nodes_;
  std::vector<int> roots_;
  int64_t work_ = 0;
};

}  // namespace aliquot::internal
