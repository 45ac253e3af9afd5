// The compile-time twin of buffers and storages: ranges of bytes with lifetimes, in groups that
// keep their relative offsets.
#pragma once

#include <deque>
#include <vector>

#include "aliquot/scoped/dtype.h"
#include "scoped/interval_tree.h"

namespace aliquot::internal {

struct CellGroup;

// What one buffer will be. Time counts instructions, and both ends are included.
struct Cell {
  struct Entry : Interval {
    Cell* cell = nullptr;
  };

  int64_t begin() const { return ever.begin; }
  int64_t end() const { return ever.end; }
  int64_t bytes() const { return ever.end - ever.begin; }

  CellGroup* group = nullptr;
  DType dtype = DType::kUint8;
  int born = 0;
  int dies = 0;
  bool allocated = false;  // Not a view or a join.
  bool live = true;
  int64_t claimed_bytes = 0;   // That no live cell covered when it was born,
  int64_t released_bytes = 0;  // and when it died.
  Entry ever, now;             // Its range, in its group's two trees.
};

// Cells that overlap while both are live hold the same values there.
struct CellGroup {
  std::vector<Cell*> cells;  // Empty once it is merged into another.
  IntervalTree ever, now;    // All the cells, and the live ones.
  int64_t begin = 0;
  int64_t end = 0;
  int64_t largest_cell = 0;
};

// Owns cells and groups, which never move. Cells are added and ended in order of time.
class Cells {
 public:
  // In `group`, or in a new one if that is null.
  Cell* Add(CellGroup* group, int64_t begin, int64_t bytes, DType dtype, int time, bool allocated);
  static void End(Cell& cell);

  // Puts two groups into one, with `b` starting `distance` bytes after `a`. Fails if two cells
  // would then share a byte at some time.
  bool Merge(const Cell& a, const Cell& b, int64_t distance);
  // Undoes or keeps the merges since the last of these calls.
  void RollBack();
  void Commit() { journal_.clear(); }

  const std::deque<Cell>& cells() const { return cells_; }
  const std::deque<CellGroup>& groups() const { return groups_; }

 private:
  struct Merged {
    CellGroup* from;
    CellGroup* into;
    int64_t shift;
    size_t cells_before;
    int64_t begin_before, end_before, largest_before;
  };

  std::deque<Cell> cells_;
  std::deque<CellGroup> groups_;
  std::vector<Merged> journal_;
};

}  // namespace aliquot::internal
