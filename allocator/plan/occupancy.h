// Which bytes are taken in which sections, for placing items one after another.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "allocator/plan/problem.h"

namespace aliquot::internal {

// A segment tree over sections whose nodes hold merged byte ranges, so that an operation costs by
// the holes that it meets, not by the buffers that are live. So that the cost of a pass stays about
// linear, it gives up the smallest holes where there are very many, and puts an item on top when
// looking for holes has taken too long. Where few pieces are live at once, the short ones are in a
// plain list instead, which is several times faster to scan.
class Occupancy {
 public:
  explicit Occupancy(const Problem& problem);

  // Starts a pass.
  void Clear();
  void Take(const Item& item, int64_t offset);

  // The lowest offset at which the item is free to go.
  int64_t FirstFit(const Item& item);
  // The offset in the smallest hole that holds the item, or else above everything. Its first fit,
  // if it is not a rectangle.
  int64_t BestFit(const Item& item);

  // The work done since the last call, which must come between passes.
  int64_t TakeWork();

 private:
  struct Interval {
    int64_t low, high;
  };
  using Intervals = std::vector<Interval>;  // Ascending, and none touches another.
  struct Node {
    Intervals throughout;  // Of the pieces that span this node but not its parent.
    Intervals sometime;    // Of those, and of the pieces in all nodes below.
    // Whether `sometime` has given up holes, and so covers bytes that the nodes above may not.
    bool overstates = false;
  };
  struct Cursor {
    const Interval* next;
    const Interval* end;
  };

  void PrepareList(const Problem& problem);
  std::span<const Piece> ListedNear(const Piece& piece) const;
  void OpenList(const Piece& piece);

  // Returns whether any of the interval is new.
  bool Merge(Intervals& intervals, Interval interval);
  // Returns whether there were so many that it did.
  bool CloseSmallHoles(Intervals& intervals);
  // Returns whether the nodes above may still lack some of the interval.
  bool Mark(Node& node, Interval interval);
  void Open(const Piece& piece);
  int64_t OnTop(const Item& item);
  int64_t SkipTaken(const Item& item, const Piece& piece, int64_t offset);

  int64_t grain_;
  size_t leaves_;
  int levels_ = 0;  // In use. No piece spans a node above them.
  std::vector<Node> nodes_;
  int longest_listed_ = 0;
  std::vector<Piece> list_;            // By first section, with empty places for those to come.
  std::vector<size_t> starts_, next_;  // Each section's first place in it, and first empty one.
  Intervals listed_;                   // What it takes during the open piece.
  std::vector<Cursor> cursors_;        // Over all that is taken during the open piece.
  int64_t work_ = 0;
  int64_t allowance_ = 0;  // What `work_` may come to.
};

}  // namespace aliquot::internal
