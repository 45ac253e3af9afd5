#include "allocator/plan/search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

namespace aliquot::internal {
namespace {

constexpr int64_t kFar = int64_t{3} << 61;  // Above every offset, and safe to add a size to.
constexpr int64_t kDeadEndsPerRestart = 100;
constexpr size_t kMaxNogoods = 2000;
constexpr double kFade = 0.95;          // Of every activity, with each dead end.
constexpr double kBaseActivity = 0.01;  // Of every section, in dead ends.
constexpr double kLevelBonus = 10;      // Outweighs any usual difference in priority.

// 1, 1, 2, 1, 1, 2, 4, ...: the lengths of runs that waste least when nothing is known.
int64_t Luby(uint64_t run) {
  while (!std::has_single_bit(run + 1)) run -= std::bit_floor(run) - 1;
  return static_cast<int64_t>(run + 1) / 2;
}

}  // namespace

int64_t Search::SetupCost(const Problem& problem) {
  // `begun[s]` items start before section s. `layers[s]` sums the items live in sections before it.
  std::vector<int64_t> begun(problem.sections() + 1), layers(problem.sections() + 2);
  for (const Item& item : problem.items) {
    if (item.pieces.empty()) continue;
    ++begun[item.first + 1];
    ++layers[item.first + 1];
    --layers[item.last + 1];
  }
  std::partial_sum(begun.begin(), begun.end(), begun.begin());
  std::partial_sum(layers.begin(), layers.end(), layers.begin());
  std::partial_sum(layers.begin(), layers.end(), layers.begin());
  int64_t cost = 0;
  for (const Item& item : problem.items) {
    cost += 100 + 20 * (item.last - item.first + begun[item.last] - begun[item.first]);
    if (item.IsRectangle()) continue;
    cost += 2 * (layers[item.last] - layers[item.first]);
    for (const Piece& piece : item.pieces) cost += 2 * int64_t{piece.last - piece.first};
  }
  return cost;
}

Search::Search(const Problem& problem, int64_t capacity, uint64_t seed)
    : items_(problem.items),
      capacity_(capacity),
      room_(RoundUp(capacity, problem.grain)),
      sections_(problem.sections(), {.slack = room_}),
      neighbours_(items_.size()),
      outlines_(items_.size()),
      lowest_(items_.size()),
      open_(items_.size()),
      conflict_(items_.size()),
      watches_(items_.size()),
      random_(seed),
      priority_(items_.size()),
      activity_(items_.size()),
      work_(SetupCost(problem)) {
  std::vector<Piece> hull;
  for (int i = 0; i < std::ssize(items_); ++i) {
    const Item& item = items_[i];
    rectangles_ &= item.IsRectangle();
    hull.assign(item.last - item.first, {.low = item.size});
    for (const Piece& piece : item.pieces) {
      for (int s = piece.first - item.first; s < piece.last - item.first; ++s) {
        hull[s].low = std::min(hull[s].low, piece.low);
        hull[s].high = std::max(hull[s].high, piece.high);
      }
    }
    outlines_[i].reserve(hull.size());
    for (int s = item.first; s < item.last; ++s) {
      const Piece& bytes = hull[s - item.first];
      const int64_t low = bytes.low / problem.grain * problem.grain;
      const int64_t size = bytes.high == 0 ? 0 : RoundUp(bytes.high, problem.grain) - low;
      outlines_[i].push_back({i, low, size});
      if (size > 0) sections_[s].layers.push_back({i, low, size});
    }
    Reserve(i, 1);
    Raise(i, item.pin.value_or(0), kPushed);
  }
  for (int i = 0; i < std::ssize(items_); ++i) AddNeighbours(i);
}

// Those that come after it. Two rectangles keep one distance in every section that they share, so
// one section tells it.
void Search::AddNeighbours(int item) {
  const Item& a = items_[item];
  for (int other = item + 1; other < std::ssize(items_) && items_[other].first < a.last; ++other) {
    const Item& b = items_[other];
    int last = std::min(a.last, b.last);
    if (a.IsRectangle() && b.IsRectangle()) last = std::min(last, b.first + 1);
    int64_t above = -kFar, below = -kFar;
    for (int s = b.first; s < last; ++s) {
      const Layer& mine = outlines_[item][s - a.first];
      const Layer& theirs = outlines_[other][s - b.first];
      if (mine.size == 0 || theirs.size == 0) continue;
      above = std::max(above, mine.low + mine.size - theirs.low);
      below = std::max(below, theirs.low + theirs.size - mine.low);
    }
    if (above == -kFar) continue;
    neighbours_[item].push_back({other, above, below});
    neighbours_[other].push_back({item, below, above});
  }
}

// An early mistake can cost a backtracking search any time at all, so it starts over now and then
// in another order. The nogoods and activities stay, and steer the next run to the hard spot.
void Search::Restart() {
  while (!placements_.empty()) Unplace();
  next_restart_ = dead_ends_ + kDeadEndsPerRestart * Luby(++restarts_);
  // Long items go first, since they need a level floor and that gets rarer; in some runs, large
  // ones.
  const double weight = random_.Fraction() < 0.5 ? 0.01 : random_.Fraction();
  for (size_t i = 0; i < items_.size(); ++i) {
    priority_[i] = std::log1p(items_[i].last - items_[i].first) +
                   weight * std::log1p(items_[i].size) + 0.3 * random_.Fraction();
  }
  work_ += 60 * std::ssize(items_);
}

// Drops the older half of the nogoods: each costs time in every check, and speaks of a part of the
// search that has probably been left behind.
void Search::Forget() {
  nogoods_.erase(nogoods_.begin(), nogoods_.begin() + std::ssize(nogoods_) / 2);
  const size_t dropped = kMaxNogoods / 2;
  for (std::vector<Watch>& watches : watches_) {
    std::erase_if(watches, [&](const Watch& watch) { return watch.nogood < dropped; });
    for (Watch& watch : watches) watch.nogood -= dropped;
  }
}

void Search::UpdateFloors() {
  for (int s = stale_first_; s < stale_last_; ++s) {
    Section& section = sections_[s];
    int64_t floor = kFar;
    int choices = 0;
    for (const Layer& layer : section.layers) {
      const int64_t low = open_[layer.item] + layer.low;
      choices = (low < floor ? 0 : choices) + (low <= floor);
      floor = std::min(floor, low);
    }
    section.floor = floor;
    section.choices = choices;
    work_ += 5 + 2 * std::ssize(section.layers);
  }
  stale_first_ = static_cast<int>(sections_.size());
  stale_last_ = 0;
}

// An item for the section that has the fewest choices for its activity, so that a branch that must
// fail does so early. Only a valley is built on, a run of equal floors between higher ones:
// elsewhere an item might still have to go beneath the new one. Returns -1 if all that take bytes
// are placed.
int Search::Choose() {
  UpdateFloors();
  const int count = static_cast<int>(sections_.size());
  int best = -1, best_first = 0, best_last = 0;
  double best_urgency = 0;
  for (int first = 0, last = 0; first < count; first = last) {
    const int64_t floor = sections_[first].floor;
    while (last < count && sections_[last].floor == floor) ++last;
    if (floor == kFar || (first > 0 && sections_[first - 1].floor < floor) ||
        (last < count && sections_[last].floor < floor)) {
      continue;
    }
    for (int s = first; s < last; ++s) {
      const double urgency = (sections_[s].activity + kBaseActivity * bump_) / sections_[s].choices;
      if (urgency <= best_urgency) continue;
      best = s;
      best_first = first;
      best_last = last;
      best_urgency = urgency;
    }
  }
  work_ += 4 * int64_t{count};
  if (best < 0) return -1;
  const int item = ChooseInValley(best, best_first, best_last);
  return rectangles_ ? item : LowestBeneath(item);
}

// Prefers an item that ends level with a side of the valley, which keeps the floor simple.
int Search::ChooseInValley(int section, int first, int last) const {
  const int64_t floor = sections_[section].floor;
  int best = -1;
  double best_score = -1;
  for (const Layer& layer : sections_[section].layers) {
    if (open_[layer.item] + layer.low != floor) continue;
    const Item& item = items_[layer.item];
    const auto level_with = [&](int side) {
      return side >= 0 && side < std::ssize(sections_) &&
             sections_[side].floor == floor + layer.size;
    };
    const int sides =
        (item.first == first && level_with(first - 1)) + (item.last == last && level_with(last));
    const double score = priority_[layer.item] + kLevelBonus * sides;
    if (score <= best_score) continue;
    best = layer.item;
    best_score = score;
  }
  return best;
}

// Where an item overhangs, others may fit beneath it, and they must be placed before it.
int Search::LowestBeneath(int item) const {
  constexpr int kMaxSteps = 16;  // Items can be beneath one another in a circle.
  for (int step = 0; step < kMaxSteps; ++step) {
    const auto beneath = std::ranges::find_if(neighbours_[item], [&](const Neighbour& other) {
      return open_[other.item] + other.below <= open_[item];
    });
    if (beneath == neighbours_[item].end()) break;
    item = beneath->item;
  }
  return item;
}

void Search::SetOpen(int item, int64_t offset) {
  open_[item] = offset;
  stale_first_ = std::min(stale_first_, items_[item].first);
  stale_last_ = std::max(stale_last_, items_[item].last);
}

void Search::Raise(int item, int64_t offset, int antecedent) {
  trail_.push_back({item, antecedent, lowest_[item], offset});
  SetOpen(item, lowest_[item] = items_[item].AlignUp(offset));
  work_ += 30;
}

// Counts the item's layers against the slack of their sections, or with -1 gives them back.
void Search::Reserve(int item, int sign) {
  int section = items_[item].first;
  for (const Layer& layer : outlines_[item]) sections_[section++].slack -= sign * layer.size;
}

// The search's one kind of decision: every unplaced neighbour goes above this item.
void Search::Place(int item) {
  placements_.push_back({item, trail_.size(), antecedents_.size()});
  SetOpen(item, kFar);
  Reserve(item, -1);
  for (const Neighbour& other : neighbours_[item]) {
    const int64_t above = lowest_[item] + other.above;
    if (open_[other.item] < above) Raise(other.item, above, kPushed);
  }
  work_ += 100 + 3 * std::ssize(neighbours_[item]) + 4 * std::ssize(outlines_[item]);
}

void Search::Unplace() {
  const Placement placement = placements_.back();
  placements_.pop_back();
  for (; trail_.size() > placement.changes; trail_.pop_back()) {
    SetOpen(trail_.back().item, lowest_[trail_.back().item] = trail_.back().before);
  }
  checked_ = trail_.size();
  antecedents_.resize(placement.antecedents);
  SetOpen(placement.item, lowest_[placement.item]);
  Reserve(placement.item, 1);
}

// Whether the latest changes leave a way on. If not, the conflict says why. The cheapest test comes
// first, and only what the changes touched is tested again.
bool Search::Check() {
  int first = static_cast<int>(sections_.size()), last = 0;
  int64_t top = 0;
  for (size_t c = checked_; c < trail_.size(); ++c) {
    const int index = trail_[c].item;
    const Item& item = items_[index];
    const int64_t ceiling = std::min(capacity_ - item.size, item.pin.value_or(kFar));
    if (lowest_[index] > ceiling) {
      AddToConflict(index, ceiling + 1);
      return false;
    }
    first = std::min(first, item.first);
    last = std::max(last, item.last);
    top = std::max(top, lowest_[index] + (item.IsRectangle() ? 0 : item.size));
  }
  for (int s = first; s < last; ++s) {
    if (sections_[s].slack < top && !CheckSection(sections_[s], top)) return false;
  }
  for (; checked_ < trail_.size(); ++checked_) {
    if (!CheckNogoods(trail_[checked_].item)) return false;
  }
  return true;
}

// One section alone is a machine whose jobs have release dates, for which any greedy order is
// exact. All the waste that it can afford, its slack, is put at the bottom, and each unplaced layer
// is stacked as soon as the stack reaches its lowest offset. If that gets stuck, the rest do not
// fit, and would not if they were only just above the stack: the weakest such bounds make the
// conflict that rules out most. Nothing has changed from `top` up, so the last check holds there.
bool Search::CheckSection(Section& section, int64_t top) {
  std::vector<Layer>& layers = section.layers;
  int64_t level = section.slack;
  size_t stacked = 0;
  for (size_t before = 1; before != stacked;) {
    before = stacked;
    for (size_t k = stacked; k < layers.size(); ++k) {
      if (open_[layers[k].item] + layers[k].low > level) continue;
      level += layers[k].size;
      std::swap(layers[k], layers[stacked++]);  // So that the next check finds it sooner.
      if (level >= top) {
        work_ += 10 + 3 * static_cast<int64_t>(k - before);
        return true;
      }
    }
    work_ += 3 * static_cast<int64_t>(layers.size() - before);
  }
  if (level == room_) return true;
  for (size_t k = stacked; k < layers.size(); ++k) {
    if (open_[layers[k].item] != kFar) AddToConflict(layers[k].item, level + 1 - layers[k].low);
  }
  section.activity += bump_;
  return false;
}

// A nogood cannot hold while one of its bounds does not, so only that one is watched. Backtracking
// only lowers bounds, and so needs no change to the watches.
bool Search::CheckNogoods(int item) {
  std::vector<Watch>& watches = watches_[item];
  work_ += std::ssize(watches);
  for (size_t k = watches.size(); k-- > 0;) {
    if (watches[k].offset > lowest_[item]) continue;
    const std::vector<Bound>& nogood = nogoods_[watches[k].nogood];
    const auto unmet = std::ranges::find_if(
        nogood, [&](const Bound& bound) { return lowest_[bound.item] < bound.offset; });
    work_ += 30 + 2 * (unmet - nogood.begin());
    if (unmet == nogood.end()) {
      for (const Bound& bound : nogood) AddToConflict(bound.item, bound.offset);
      return false;
    }
    watches_[unmet->item].push_back({unmet->offset, watches[k].nogood});
    watches[k] = watches.back();
    watches.pop_back();
  }
  return true;
}

// Of two bounds on one item, the higher implies the other.
void Search::AddToConflict(int item, int64_t offset) {
  work_ += 4;
  if (offset <= conflict_[item]) return;
  if (conflict_[item] == 0) in_conflict_.push_back(item);
  conflict_[item] = offset;
}

// Restates the conflict in terms of what held directly after the placement, by putting each later
// bound's antecedent in its place. Returns whether the placement itself has a part in it.
bool Search::ResolveConflict(const Placement& placement) {
  bool involved = false;
  for (size_t c = trail_.size(); c-- > placement.changes;) {
    const Change& change = trail_[c];
    if (conflict_[change.item] <= change.before) continue;
    const int64_t needed = std::min(conflict_[change.item], change.asked);
    if (change.antecedent == kPushed) {
      conflict_[change.item] = needed;
      involved = true;
      continue;
    }
    conflict_[change.item] = 0;
    const Antecedent& antecedent = antecedents_[change.antecedent];
    for (const Bound& bound : antecedent.context) AddToConflict(bound.item, bound.offset);
    for (const Neighbour& support : antecedent.supports)
      AddToConflict(support.item, needed - support.below);
  }
  return involved;
}

// The item was just taken out, and the conflict no longer holds for some that it had pushed up. If
// they all went above it, the conflict would come back, so one of them must lie beneath it. Which
// is not known, so the item rises by the least that any would need. That is the decision's other
// branch, and since a bound has risen, the search makes progress.
void Search::Refute(int item) {
  Antecedent& antecedent = antecedents_.emplace_back();
  Bound own = {item, 0};
  Bound watched = {};
  int64_t offset = capacity_;
  for (const Neighbour& other : neighbours_[item]) {
    if (conflict_[other.item] <= lowest_[other.item]) continue;
    watched = {other.item, conflict_[other.item]};
    own.offset = std::max(own.offset, watched.offset - other.above);
    const int64_t rest = lowest_[other.item] + other.below;
    if (rest <= lowest_[item]) continue;  // Only where items are beneath one another in a circle.
    antecedent.supports.push_back(other);
    offset = std::min(offset, rest);
  }

  if (nogoods_.size() == kMaxNogoods) Forget();
  watches_[watched.item].push_back({watched.offset, nogoods_.size()});
  std::vector<Bound>& nogood = nogoods_.emplace_back();
  nogood.reserve(in_conflict_.size());
  antecedent.context.reserve(in_conflict_.size() + 1);
  for (const int other : in_conflict_) {
    const Bound bound = {other, std::exchange(conflict_[other], 0)};
    if (bound.offset == 0) continue;
    nogood.push_back(bound);
    activity_[other] += bump_;
    if (bound.offset <= lowest_[other]) antecedent.context.push_back(bound);
  }
  antecedent.context.push_back(own);
  work_ += 400 + 12 * std::ssize(in_conflict_) + 2 * std::ssize(neighbours_[item]);
  in_conflict_.clear();
  Raise(item, offset, static_cast<int>(antecedents_.size()) - 1);
}

// Undoes placements up to the latest that has a part in the conflict, and returns false if there is
// none. Trying other choices for those in between would only meet the same conflict.
bool Search::Backjump() {
  ++dead_ends_;
  bump_ /= kFade;  // The same as fading every activity, but in constant time.
  if (bump_ > 1e100) {
    for (Section& section : sections_) section.activity /= bump_;
    for (double& activity : activity_) activity /= bump_;
    bump_ = 1;
  }
  while (!placements_.empty()) {
    const Placement placement = placements_.back();
    const bool involved = ResolveConflict(placement);
    Unplace();
    if (involved) {
      Refute(placement.item);
      return true;
    }
  }
  return false;
}

Search::Result Search::Run(int64_t work) {
  for (const int64_t end = work_ + work; work_ < end;) {
    if (!Check()) {
      if (!Backjump()) return Result::kExhausted;
      continue;
    }
    if (dead_ends_ >= next_restart_) Restart();
    const int item = Choose();
    if (item < 0) return Result::kFound;
    Place(item);
  }
  return Result::kPaused;
}

int64_t Search::TakeWork() { return std::exchange(work_, 0); }

}  // namespace aliquot::internal
