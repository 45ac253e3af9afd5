#include "runtime/compile/cells.h"

#include <span>

namespace aliquot::internal {
namespace {

void Enter(Cell& cell, CellGroup& group, int64_t begin, int64_t end) {
  const bool first = group.cells.empty();
  group.begin = first ? begin : std::min(group.begin, begin);
  group.end = first ? end : std::max(group.end, end);
  group.largest_cell = std::max(group.largest_cell, end - begin);
  group.cells.push_back(&cell);
  cell.group = &group;
  cell.ever.begin = cell.now.begin = begin;
  cell.ever.end = cell.now.end = end;
  group.ever.Insert(&cell.ever);
  if (cell.live) group.now.Insert(&cell.now);
}

// Moves the cells of `from`, from the index `first` on.
void Move(CellGroup& from, size_t first, CellGroup& into, int64_t shift) {
  for (Cell* cell : std::span(from.cells).subspan(first)) {
    from.ever.Erase(&cell->ever);
    if (cell->live) from.now.Erase(&cell->now);
    Enter(*cell, into, cell->begin() + shift, cell->end() + shift);
  }
  from.cells.resize(first);
}

int64_t UncoveredBytes(const CellGroup& group, int64_t begin, int64_t end) {
  int64_t bytes = 0;
  group.now.ForEachGap(begin, end, [&](int64_t from, int64_t to) { bytes += to - from; });
  return bytes;
}

}  // namespace

Cell* Cells::Add(CellGroup* group, int64_t begin, int64_t bytes, DType dtype, int time,
                 bool allocated) {
  if (group == nullptr) group = &groups_.emplace_back();
  Cell& cell =
      cells_.emplace_back(Cell{.dtype = dtype, .born = time, .dies = time, .allocated = allocated});
  cell.ever.cell = cell.now.cell = &cell;
  cell.claimed_bytes = UncoveredBytes(*group, begin, begin + bytes);
  Enter(cell, *group, begin, begin + bytes);
  return &cell;
}

void Cells::End(Cell& cell) {
  cell.live = false;
  cell.group->now.Erase(&cell.now);
  cell.released_bytes = UncoveredBytes(*cell.group, cell.begin(), cell.end());
}

bool Cells::Merge(const Cell& a, const Cell& b, int64_t distance) {
  CellGroup* into = a.group;
  CellGroup* from = b.group;
  int64_t shift = a.begin() + distance - b.begin();
  if (from->cells.size() > into->cells.size()) {
    std::swap(from, into);
    shift = -shift;
  }
  for (const Cell* cell : from->cells) {
    const auto live_together = [&](const Interval& entry) {
      const Cell& other = *static_cast<const Cell::Entry&>(entry).cell;
      return cell->born <= other.dies && other.born <= cell->dies;
    };
    if (into->ever.Find(cell->begin() + shift, cell->end() + shift, live_together)) return false;
  }
  journal_.push_back(
      {from, into, shift, into->cells.size(), into->begin, into->end, into->largest_cell});
  Move(*from, 0, *into, shift);
  return true;
}

void Cells::RollBack() {
  for (; !journal_.empty(); journal_.pop_back()) {
    const Merged& merged = journal_.back();
    Move(*merged.into, merged.cells_before, *merged.from, -merged.shift);
    merged.into->begin = merged.begin_before;
    merged.into->end = merged.end_before;
    merged.into->largest_cell = merged.largest_before;
  }
}

}  // namespace aliquot::internal
