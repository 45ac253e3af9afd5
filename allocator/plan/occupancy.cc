#include "allocator/plan/occupancy.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <utility>

namespace aliquot::internal {
namespace {

constexpr int64_t kEndless = std::numeric_limits<int64_t>::max();

constexpr size_t kMaxIntervals = 512;  // In one list.

// The work allowed for a pass, and in addition for each piece.
constexpr int64_t kPassAllowance = 300'000'000;
constexpr int64_t kPieceAllowance = 4000;

// An item whose pieces still push one another up after this many rounds goes on top.
constexpr size_t kMaxRounds = 64;

// Calls `inside` for the fewest nodes that make up the piece's sections, and `above` for each of
// their ancestors. It stops at a common ancestor for which `above` returns false.
template <typename Inside, typename Above>
void VisitNodes(size_t leaves, int levels, const Piece& piece, Inside inside, Above above) {
  const size_t first = leaves + piece.first;
  const size_t last = leaves + piece.last;
  for (size_t left = first, right = last; left < right; left /= 2, right /= 2) {
    if (left % 2 == 1) inside(left++);
    if (right % 2 == 1) inside(--right);
  }
  for (int level = 1; level < levels; ++level) {
    const size_t left = first >> level;
    const size_t right = (last - 1) >> level;
    const bool cuts_left = (left << level) != first;
    const bool cuts_right = ((right + 1) << level) != last;
    if (left == right) {
      if ((cuts_left || cuts_right) && !above(left)) return;
      continue;
    }
    if (cuts_left) above(left);
    if (cuts_right) above(right);
  }
}

}  // namespace

Occupancy::Occupancy(const Problem& problem)
    : grain_(problem.grain),
      leaves_(std::bit_ceil(problem.load.size())),
      starts_(problem.load.size() + 1) {
  PrepareList(problem);
  for (const Item& item : problem.items) {
    if (item.last - item.first <= longest_listed_) continue;
    levels_ = std::max<int>(levels_, std::bit_width<unsigned>(item.last - item.first));
  }
  if (levels_ > 0) nodes_.resize(2 * leaves_);
}

void Occupancy::PrepareList(const Problem& problem) {
  constexpr size_t kReach = 100;  // About how many pieces start during the longest that is listed.
  for (const Item& item : problem.items) {
    for (const Piece& piece : item.pieces) ++starts_[piece.first + 1];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  list_.resize(starts_.back());
  longest_listed_ = static_cast<int>(kReach * starts_.size() / (list_.size() + 1));
  size_t scanned = 0;
  for (const Item& item : problem.items) {
    for (const Piece& piece : item.pieces) scanned += ListedNear(piece).size();
  }
  if (scanned <= 2 * kReach * list_.size()) return;
  longest_listed_ = 0;
  list_ = {};
}

std::span<const Piece> Occupancy::ListedNear(const Piece& piece) const {
  const size_t from = starts_[std::max(piece.first - longest_listed_, 0)];
  return std::span(list_).subspan(from, starts_[piece.last] - from);
}

void Occupancy::OpenList(const Piece& piece) {
  const std::span<const Piece> near = ListedNear(piece);
  listed_.resize(near.size());
  size_t count = 0;
  for (const Piece& other : near) {  // Without a branch, which could not be predicted.
    listed_[count] = {other.low, other.high};
    count += other.last > piece.first;
  }
  listed_.resize(count);
  std::ranges::sort(listed_, {}, &Interval::low);
  work_ += std::ssize(near) + 12 * std::ssize(listed_);
  if (count == 0) return;
  Interval* last = listed_.data();
  for (const Interval interval : listed_) {
    if (interval.low > last->high) *++last = interval;
    last->high = std::max(last->high, interval.high);
  }
  cursors_.push_back({listed_.data(), last + 1});
}

void Occupancy::Clear() {
  for (Node& node : nodes_) {
    node.throughout.clear();
    node.sometime.clear();
    node.overstates = false;
  }
  std::ranges::fill(list_, Piece{});
  next_ = starts_;
  allowance_ = work_ + kPassAllowance;
}

bool Occupancy::Merge(Intervals& intervals, Interval interval) {
  const auto from = std::ranges::lower_bound(intervals, interval.low, {}, &Interval::high);
  work_ += 20;
  if (from != intervals.end() && from->low <= interval.low && interval.high <= from->high)
    return false;
  auto to = from;
  while (to != intervals.end() && to->low <= interval.high) ++to;
  work_ += 10 + (intervals.end() - to) / 8;
  if (from == to) {
    const auto place = from - intervals.begin();
    if (intervals.empty()) intervals.reserve(4);
    intervals.insert(intervals.begin() + place, interval);
  } else {
    *from = {std::min(interval.low, from->low), std::max(interval.high, to[-1].high)};
    intervals.erase(from + 1, to);
  }
  return true;
}

bool Occupancy::CloseSmallHoles(Intervals& intervals) {
  if (intervals.size() <= kMaxIntervals) return false;
  std::vector<int64_t> holes;
  for (size_t i = 1; i < intervals.size(); ++i)
    holes.push_back(intervals[i].low - intervals[i - 1].high);
  const auto median = holes.begin() + std::ssize(holes) / 2;
  std::nth_element(holes.begin(), median, holes.end());
  size_t kept = 0;
  for (size_t i = 1; i < intervals.size(); ++i) {
    if (intervals[i].low - intervals[kept].high > *median) intervals[++kept].low = intervals[i].low;
    intervals[kept].high = intervals[i].high;
  }
  work_ += 10 * std::ssize(intervals);
  intervals.resize(kept + 1);
  return true;
}

bool Occupancy::Mark(Node& node, Interval interval) {
  const bool is_new = Merge(node.sometime, interval);
  node.overstates |= CloseSmallHoles(node.sometime);
  return is_new || node.overstates;
}

void Occupancy::Take(const Item& item, int64_t offset) {
  for (const Piece& piece : item.pieces) {
    // Padding counts as taken, so that aligned neighbours merge.
    const Interval interval = {offset + piece.low, RoundUp(offset + piece.high, grain_)};
    allowance_ += kPieceAllowance;
    if (piece.last - piece.first <= longest_listed_) {
      list_[next_[piece.first]++] = {piece.first, piece.last, interval.low, interval.high};
      continue;
    }
    const auto mark = [&](size_t node) { return Mark(nodes_[node], interval); };
    const auto cover = [&](size_t node) {
      Intervals& throughout = nodes_[node].throughout;
      if (node < leaves_ && Merge(throughout, interval)) CloseSmallHoles(throughout);
      mark(node);
    };
    VisitNodes(leaves_, levels_, piece, cover, mark);
  }
}

void Occupancy::Open(const Piece& piece) {
  cursors_.clear();
  if (longest_listed_ > 0) OpenList(piece);
  if (nodes_.empty()) return;
  const auto add = [&](const Intervals& intervals) {
    work_ += 5;
    if (!intervals.empty())
      cursors_.push_back({intervals.data(), intervals.data() + intervals.size()});
    return true;
  };
  VisitNodes(
      leaves_, levels_, piece, [&](size_t node) { add(nodes_[node].sometime); },
      [&](size_t node) { return add(nodes_[node].throughout); });
}

// The lowest offset from `offset` on at which the open piece is free. Leaves each cursor at its
// first interval above the piece.
int64_t Occupancy::SkipTaken(const Item& item, const Piece& piece, int64_t offset) {
  for (int64_t before = -1; before != offset;) {
    before = offset;
    for (auto& [next, end] : cursors_) {
      work_ += 3;
      while (next != end && next->low < offset + piece.high) {
        work_ += 8;
        if (next->high > offset + piece.low) offset = item.AlignUp(next->high - piece.low);
        ++next;
        if (next != end && next->high <= offset + piece.low) {
          next = std::ranges::upper_bound(next, end, offset + piece.low, {}, &Interval::high);
        }
      }
    }
  }
  return offset;
}

int64_t Occupancy::OnTop(const Item& item) {
  int64_t offset = 0;
  for (const Piece& piece : item.pieces) {
    Open(piece);
    for (const Cursor& cursor : cursors_)
      offset = std::max(offset, cursor.end[-1].high - piece.low);
  }
  return item.AlignUp(offset);
}

int64_t Occupancy::FirstFit(const Item& item) {
  const size_t count = item.pieces.size();
  int64_t offset = item.residue;
  for (size_t step = 0, free = 0; free < count; ++step) {
    if (step == kMaxRounds * count || work_ > allowance_) return OnTop(item);
    const Piece& piece = item.pieces[step % count];
    Open(piece);
    const int64_t fit = SkipTaken(item, piece, offset);
    free = fit == offset ? free + 1 : 1;
    offset = fit;
  }
  return offset;
}

int64_t Occupancy::BestFit(const Item& item) {
  if (item.pieces.empty() || !item.IsRectangle() || work_ > allowance_) return FirstFit(item);
  Open(item.pieces[0]);
  int64_t best = -1;
  int64_t best_room = kEndless;
  for (int64_t offset = item.residue; best_room > item.size;) {
    offset = SkipTaken(item, item.pieces[0], offset);
    int64_t ceiling = kEndless;
    for (const auto& [next, end] : cursors_) {
      if (next != end) ceiling = std::min(ceiling, next->low);
    }
    if (ceiling == kEndless) return best < 0 ? offset : best;
    if (ceiling - offset < best_room) {
      best = offset;
      best_room = ceiling - offset;
    }
    offset = item.AlignUp(ceiling);
  }
  return best;
}

int64_t Occupancy::TakeWork() { return std::exchange(work_, 0); }

}  // namespace aliquot::internal
