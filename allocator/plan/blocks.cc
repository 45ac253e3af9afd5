#include "allocator/plan/blocks.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include <absl/container/flat_hash_map.h>

namespace aliquot::internal {

Blocks::Blocks(const Problem& problem, uint64_t seed) : problem_(problem), random_(seed) {
  coarse_.load = problem.load;
  coarse_.grain = problem.grain;
  for (const Item& item : problem.items) nodes_.push_back({item.first, item.last, item.size});
}

bool Blocks::CanGlue(int node) const {
  if (nodes_[node].lower >= 0) return true;
  const Item& item = problem_.items[node];
  return item.IsRectangle() && !item.pieces.empty() && !item.pin &&
         item.alignment == problem_.grain;
}

// The blocks that can be glued, listed under each way in which they can match.
std::vector<Blocks::Edge> Blocks::ListEdges() {
  std::vector<Edge> edges;
  for (int block = 0; block < size(); ++block) {
    if (!CanGlue(roots_[block])) continue;
    const Node& node = nodes_[roots_[block]];
    const int64_t bytes = RoundUp(node.size, problem_.grain);
    const uint32_t lot = random_.Next();
    edges.push_back({node.first, -node.last, Edge::kTop, lot, block});
    edges.push_back({node.first, bytes, Edge::kStart, lot, block});
    edges.push_back({node.last, bytes, Edge::kEnd, lot, block});
  }
  std::sort(edges.begin(), edges.end());
  work_ += 100 * std::ssize(edges) + problem_.sections();
  return edges;
}

// A pair's risk estimates how likely it is to match by mere chance: more so where many blocks start
// and end, for common sizes and short lengths, and if it has rivals.
std::vector<Blocks::Pair> Blocks::FindPairs() {
  constexpr size_t kMaxStack = 32;  // In which every two are tried.
  std::vector<double> starts(problem_.sections() + 1), ends(starts);
  absl::flat_hash_map<int64_t, int> of_size;
  for (const int root : roots_) {
    ++starts[nodes_[root].first];
    ++ends[nodes_[root].last];
    ++of_size[RoundUp(nodes_[root].size, problem_.grain)];
  }
  const std::vector<Edge> edges = ListEdges();
  const auto has = [&](int time, int64_t bytes, Edge::Side side) {
    const auto edge = std::lower_bound(edges.begin(), edges.end(), Edge{time, bytes, side});
    work_ += 40;
    return edge != edges.end() && edge->time == time && edge->key == bytes && edge->side == side;
  };
  std::vector<Pair> pairs;
  for (size_t from = 0, to = 0; from < edges.size(); from = to) {
    const int time = edges[from].time;
    const int64_t key = edges[from].key;
    while (to < edges.size() && edges[to].time == time && edges[to].key == key) ++to;
    const auto rivals = static_cast<double>(to - from - 1);
    if (rivals == 0) continue;
    const auto add = [&](size_t a, size_t b, double risk) {
      pairs.push_back(
          {risk * rivals * rivals * (1 + 2 * random_.Fraction()), edges[a].block, edges[b].block});
    };
    if (edges[from].side != Edge::kTop) {
      for (size_t a = from, b = to - 1; edges[a].side < edges[b].side; ++a, --b) {
        add(a, b, starts[time] * ends[time] * of_size[key] / 25);
      }
      continue;
    }
    const int last = static_cast<int>(-key);
    const double risk = (starts[time] - 1) * (ends[last] - 1) / (last - time);
    for (size_t a = from; a + 1 < to; a += 2) add(a, a + 1, risk);
    if (to - from > kMaxStack) continue;
    // A stack that could then be joined to something is a much better guess.
    for (size_t a = from; a < to; ++a) {
      for (size_t b = a + 1; b < to; ++b) {
        const int64_t bytes = RoundUp(nodes_[roots_[edges[a].block]].size, problem_.grain) +
                              RoundUp(nodes_[roots_[edges[b].block]].size, problem_.grain);
        if (has(time, bytes, Edge::kEnd) || has(last, bytes, Edge::kStart)) add(a, b, risk / 20);
      }
    }
  }
  return pairs;
}

// The safest third of the pairs goes first, since each makes the rest less doubtful.
void Blocks::Glue() {
  constexpr int kMaxRounds = 100;
  for (int round = 0; round < kMaxRounds; ++round) {
    std::vector<Pair> pairs = FindPairs();
    if (pairs.empty()) return;
    std::sort(pairs.begin(), pairs.end());
    pairs.resize(pairs.size() / 3 + 1);
    std::vector<int> glued;
    for (const Pair& pair : pairs) {
      if (roots_[pair.lower] < 0 || roots_[pair.upper] < 0) continue;
      const int lower = std::exchange(roots_[pair.lower], -1);
      const int upper = std::exchange(roots_[pair.upper], -1);
      const Node a = nodes_[lower], b = nodes_[upper];
      const int64_t rise = a.first == b.first ? RoundUp(a.size, problem_.grain) : 0;
      glued.push_back(static_cast<int>(nodes_.size()));
      nodes_.push_back({a.first, b.last, std::max(a.size, rise + b.size), lower, upper, rise});
    }
    std::erase(roots_, -1);
    roots_.insert(roots_.end(), glued.begin(), glued.end());
  }
}

void Blocks::Rebuild() {
  nodes_.resize(problem_.items.size());
  roots_.resize(nodes_.size());
  std::iota(roots_.begin(), roots_.end(), 0);
  Glue();
}

void Blocks::Shake() {
  std::vector<int> roots = roots_;
  const size_t nodes = nodes_.size();
  // Either blocks anywhere, or those that start or end where a chosen one does.
  const bool anywhere = random_.Next() % 2 == 0;
  const double share = anywhere ? random_.Fraction() : 0.8;
  const Node chosen = nodes_[roots_[random_.Next() % roots_.size()]];
  const auto near = [&](int time) { return time == chosen.first || time == chosen.last; };
  for (uint32_t depth = 1 + random_.Next() % 10; depth > 0; --depth) {
    std::vector<int> blocks;
    for (int block = 0; block < size(); ++block) {
      const Node& node = nodes_[roots_[block]];
      if (IsGlued(block) && (anywhere || near(node.first) || near(node.last)) &&
          random_.Fraction() < share) {
        blocks.push_back(block);
      }
    }
    Split(blocks);
  }
  Glue();
  if (roots_.size() <= roots.size()) return;
  roots_ = std::move(roots);
  nodes_.resize(nodes);
}

void Blocks::Split(const std::vector<int>& blocks) {
  for (const int block : blocks) {
    const Node& node = nodes_[roots_[block]];
    roots_[block] = node.lower;
    roots_.push_back(node.upper);
  }
}

const Problem& Blocks::Coarsen() {
  std::ranges::sort(roots_, {}, [&](int root) { return std::pair(nodes_[root].first, root); });
  coarse_.items.clear();
  for (const int root : roots_) {
    const Node& node = nodes_[root];
    coarse_.items.push_back(node.lower < 0
                                ? problem_.items[root]
                                : Item{.first = node.first,
                                       .last = node.last,
                                       .size = node.size,
                                       .alignment = problem_.grain,
                                       .pieces = {{node.first, node.last, 0, node.size}}});
  }
  work_ += 150 * int64_t{size()};
  return coarse_;
}

Offsets Blocks::Refine(const Offsets& coarse) const {
  Offsets offsets(problem_.items.size());
  std::vector<std::pair<int, int64_t>> pending;
  pending.reserve(size());
  for (int block = 0; block < size(); ++block) pending.emplace_back(roots_[block], coarse[block]);
  while (!pending.empty()) {
    const auto [index, offset] = pending.back();
    pending.pop_back();
    const Node& node = nodes_[index];
    if (node.lower < 0) {
      offsets[index] = offset;
    } else {
      pending.emplace_back(node.lower, offset);
      pending.emplace_back(node.upper, offset + node.rise);
    }
  }
  return offsets;
}

int64_t Blocks::TakeWork() { return std::exchange(work_, 0); }

}  // namespace aliquot::internal
