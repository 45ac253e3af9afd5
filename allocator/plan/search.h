// A backtracking search for a plan within a capacity, which learns from its dead ends.
//
// Its whole state is the lowest offset that each item can still have. It builds from the floor up:
// an item goes to its lowest offset, which raises the unplaced items that it meets. A dead end is a
// section whose items no longer fit above their lowest offsets. That is traced back to the latest
// placement that had a part in it, and to the few items whose raising mattered. One of those has to
// go underneath, so the placed item is taken out and raised in turn.
//
// That is conflict-driven clause learning, as in SAT solvers, over bounds of the form "this item's
// offset is at least x", and the words here are that field's:
//
//   trail       Every raise of a bound, in order, so that it can be undone and explained.
//   antecedent  Why a bound was raised, where no placement pushed it.
//   conflict    Bounds that cannot all hold. Each dead end yields one.
//   nogood      A conflict that is kept, so that the search never comes there again.
//   activity    A fading count of the conflicts that an item or a section was in.
//
// Bounds, and not offsets, because an offset has millions of values that fail for one reason,
// and a conflict among bounds rules out all of them at once. Trying only an item's lowest offset
// loses nothing: in any plan every item can sink until it rests on the floor or on another.
#pragma once

#include <cstdint>
#include <vector>

#include "allocator/plan/solver.h"

namespace aliquot::internal {

// It treats an item as solid from its lowest to its highest byte in each section, and never lets
// two items interlock. So `kExhausted` is a proof only if all items are rectangles.
class Search {
 public:
  enum class Result { kFound, kExhausted, kPaused };

  // About the work, and a third of the bytes, that it takes to set up.
  static int64_t SetupCost(const Problem& problem);

  // The problem's items must be in order of their first section, and outlive the search.
  Search(const Problem& problem, int64_t capacity, uint64_t seed);

  // Carries on for about this much work. It must not be called again unless it paused.
  Result Run(int64_t work);
  // The work done since the last call.
  int64_t TakeWork();

  int64_t capacity() const { return capacity_; }
  int64_t dead_ends() const { return dead_ends_; }
  // The plan, once found.
  const Offsets& offsets() const { return lowest_; }
  // How much part the item had in recent dead ends.
  double Activity(int item) const { return activity_[item]; }

 private:
  // "The item's offset is at least this."
  struct Bound {
    int item;
    int64_t offset;
  };
  // An item that shares a section with another. It is either `above` or more bytes higher than
  // that one, or `below` or more bytes lower.
  struct Neighbour {
    int item;
    int64_t above, below;
  };
  // An item's bytes in one section, in whole grains.
  struct Layer {
    int item;
    int64_t low, size;
  };
  struct Section {
    std::vector<Layer> layers;
    int64_t slack = 0;  // The capacity, less the unplaced layers.
    int64_t floor = 0;  // The lowest that an unplaced layer can go,
    int choices = 0;    // and how many can.
    double activity = 0;
  };
  // While `context` holds, an item is above one of `supports`.
  struct Antecedent {
    std::vector<Bound> context;
    std::vector<Neighbour> supports;
  };
  struct Change {
    int item;
    int antecedent;         // An index, or kPushed by a placement.
    int64_t before, asked;  // Alignment may have taken it past what was asked.
  };
  struct Placement {
    int item;
    size_t changes, antecedents;  // How many there were before it.
  };
  struct Watch {
    int64_t offset;
    size_t nogood;
  };
  static constexpr int kPushed = -1;

  void AddNeighbours(int item);
  void Restart();
  void Forget();

  void UpdateFloors();
  int Choose();
  int ChooseInValley(int section, int first, int last) const;
  int LowestBeneath(int item) const;

  void SetOpen(int item, int64_t offset);
  void Raise(int item, int64_t offset, int antecedent);
  void Reserve(int item, int sign);
  void Place(int item);
  void Unplace();

  bool Check();
  bool CheckSection(Section& section, int64_t top);
  bool CheckNogoods(int item);

  void AddToConflict(int item, int64_t offset);
  bool ResolveConflict(const Placement& placement);
  void Refute(int item);
  bool Backjump();

  const std::vector<Item>& items_;
  const int64_t capacity_;
  const int64_t room_;  // The capacity in whole grains.
  bool rectangles_ = true;
  std::vector<Section> sections_;
  std::vector<std::vector<Neighbour>> neighbours_;
  std::vector<std::vector<Layer>> outlines_;  // Each item's layer in each of its sections.

  Offsets lowest_;
  Offsets open_;                          // The same, but far away for placed items.
  int stale_first_ = 0, stale_last_ = 0;  // The sections whose floors need updating.
  std::vector<Change> trail_;             // To `lowest_`, in order.
  size_t checked_ = 0;                    // Of the changes.
  std::vector<Antecedent> antecedents_;
  std::vector<Placement> placements_;

  Offsets conflict_;  // Bounds that cannot all hold, with 0 for the items that have no part.
  std::vector<int> in_conflict_;
  std::vector<std::vector<Bound>> nogoods_;  // Earlier such sets.
  std::vector<std::vector<Watch>> watches_;  // One bound of each that does not hold, by item.

  Random random_;
  std::vector<double> priority_, activity_;
  double bump_ = 1;  // What a dead end adds to an activity. It grows, so that old ones fade.
  int64_t dead_ends_ = 0, restarts_ = 0, next_restart_ = 0;
  int64_t work_ = 0;
};

}  // namespace aliquot::internal
