#include "allocator/plan/problem.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <unordered_map>

#include "allocator/plan/buffers.h"

namespace aliquot::internal {
namespace {

__extension__ using Wide = __int128;

// The x in [0, modulus) with value * x = 1 (mod modulus), for coprime arguments.
int64_t Inverse(int64_t value, int64_t modulus) {
  value %= modulus;
  if (value <= 1) return value;
  return modulus - static_cast<int64_t>((Wide{modulus} * Inverse(modulus, value) - 1) / value);
}

// Narrows the item's offsets to those that align its byte `offset`, by the Chinese remainder
// theorem.
absl::Status AlignMember(Item& item, int64_t offset, int64_t alignment) {
  const int64_t common = std::gcd(item.alignment, alignment);
  const int64_t missing = (alignment - (item.residue + offset) % alignment) % alignment;
  if (missing % common != 0) return Violation("no offset aligns both it and the rest of its group");
  const int64_t factor = alignment / common;
  if (Wide{item.alignment} * factor >= kMaxPlanBytes) {
    return Invalid("the alignments of its group overflow the limit of 2^61 bytes");
  }
  const Wide steps = Wide{missing / common} * Inverse(item.alignment / common, factor) % factor;
  item.residue += item.alignment * static_cast<int64_t>(steps);
  item.alignment *= factor;
  return absl::OkStatus();
}

// Makes the items, without their pieces.
absl::Status GatherItems(const std::vector<PlanBuffer>& buffers, Problem& problem) {
  std::unordered_map<int64_t, int> item_of_group;
  std::vector<int64_t> origins;
  for (const PlanBuffer& buffer : buffers) {
    const int next = static_cast<int>(origins.size());
    const int item =
        buffer.group < 0 ? next : item_of_group.try_emplace(buffer.group, next).first->second;
    if (item == next) origins.push_back(buffer.group_offset);
    origins[item] = std::min(origins[item], buffer.group_offset);
    problem.members.push_back({item, buffer.group_offset});
  }
  problem.items.resize(origins.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    Problem::Member& member = problem.members[i];
    Item& item = problem.items[member.item];
    member.offset -= origins[member.item];
    item.size = std::max(item.size, member.offset + buffers[i].size);
    if (const auto status = AlignMember(item, member.offset, buffers[i].alignment); !status.ok()) {
      return Annotate(status, BufferName(buffers, i));
    }
    if (buffers[i].pinned_offset) item.pin = *buffers[i].pinned_offset - member.offset;
  }
  Wide total = 0;
  int64_t highest_pin = 0;
  for (const Item& item : problem.items) {
    if (!item.pin) total += Wide{item.size} + item.alignment - 1;
    if (item.pin) highest_pin = std::max(highest_pin, *item.pin + item.size);
  }
  if (total + highest_pin >= kMaxPlanBytes) {
    return Invalid("the sum of the sizes overflows the limit of 2^61 bytes");
  }
  return absl::OkStatus();
}

// The pinned items must make a valid plan by themselves.
absl::Status CheckPins(const std::vector<PlanBuffer>& buffers, const Problem& problem) {
  std::vector<PlanBuffer> pinned;
  std::vector<int64_t> offsets;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Problem::Member& member = problem.members[i];
    if (const std::optional<int64_t> pin = problem.items[member.item].pin) {
      pinned.push_back(buffers[i]);
      if (buffers[i].id.empty()) pinned.back().id = std::to_string(i);
      offsets.push_back(*pin + member.offset);
    }
  }
  return Annotate(ValidatePlan(pinned, offsets).status(), "the pinned offsets cannot all be kept");
}

// Gives the items their pieces, and returns the number of sections.
int CutPieces(const std::vector<PlanBuffer>& buffers, Problem& problem) {
  struct Use {
    int item;
    int64_t low, high, lower, upper;
    auto operator<=>(const Use&) const = default;
  };
  std::vector<Use> uses;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Problem::Member& member = problem.members[i];
    ForEachUse(buffers[i], [&](int64_t lower, int64_t upper, int64_t begin, int64_t end) {
      uses.push_back({member.item, member.offset + begin, member.offset + end, lower, upper});
    });
  }
  // A chain of in-place ops is one use of its bytes.
  std::sort(uses.begin(), uses.end());
  std::vector<Use> joined;
  for (const Use& use : uses) {
    Use* last = joined.empty() ? nullptr : &joined.back();
    if (last != nullptr && last->item == use.item && last->low == use.low &&
        last->high == use.high && use.lower <= last->upper) {
      last->upper = std::max(last->upper, use.upper);
    } else {
      joined.push_back(use);
    }
  }

  // A section ends wherever a start is directly followed by an end.
  std::vector<std::tuple<int64_t, bool, int>> events;
  for (int i = 0; i < std::ssize(joined); ++i) {
    events.emplace_back(joined[i].lower, true, i);
    events.emplace_back(joined[i].upper, false, i);
  }
  std::sort(events.begin(), events.end());
  std::vector<int> firsts(joined.size());
  int sections = 0;
  bool growing = false;
  for (const auto& [time, starts, i] : events) {
    if (starts) {
      firsts[i] = sections;
    } else {
      sections += growing;
      const Use& use = joined[i];
      problem.items[use.item].pieces.push_back({firsts[i], sections, use.low, use.high});
    }
    growing = starts;
  }

  for (Item& item : problem.items) {
    if (item.pieces.empty()) continue;
    std::ranges::sort(item.pieces, {}, [](const Piece& p) { return std::pair(-p.size(), p); });
    item.first = std::ranges::min(item.pieces, {}, &Piece::first).first;
    item.last = std::ranges::max(item.pieces, {}, &Piece::last).last;
  }
  return sections;
}

void SortItems(Problem& problem) {
  std::vector<int> order(problem.items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int a, int b) { return problem.items[a] < problem.items[b]; });
  std::vector<int> rank(order.size());
  std::vector<Item> sorted;
  sorted.reserve(order.size());
  for (const int item : order) {
    rank[item] = static_cast<int>(sorted.size());
    sorted.push_back(std::move(problem.items[item]));
  }
  problem.items = std::move(sorted);
  for (Problem::Member& member : problem.members) member.item = rank[member.item];
}

// The length of the union of byte ranges that come and go: a segment tree over their edges.
class UnionLength {
 public:
  explicit UnionLength(const std::vector<Piece>& pieces) {
    for (const Piece& piece : pieces) edges_.insert(edges_.end(), {piece.low, piece.high});
    std::ranges::sort(edges_);
    edges_.erase(std::unique(edges_.begin(), edges_.end()), edges_.end());
    nodes_.resize(2 * edges_.size());
  }

  // Adds the piece's bytes once more or once less, and returns the change in length.
  int64_t Add(const Piece& piece, int count) {
    const int64_t before = nodes_[0].length;
    return Add(piece, count, 0, 0, edges_.size() - 1) - before;
  }

 private:
  struct Node {
    int64_t covers = 0, below = 0, length = 0;
  };

  int64_t Add(const Piece& piece, int count, size_t index, size_t from, size_t to) {
    Node& node = nodes_[index];
    if (piece.high <= edges_[from] || edges_[to] <= piece.low) return node.length;
    if (piece.low <= edges_[from] && edges_[to] <= piece.high) {
      node.covers += count;
    } else {
      const size_t middle = (from + to) / 2;
      node.below = Add(piece, count, index + 1, from, middle) +
                   Add(piece, count, index + 2 * (middle - from), middle, to);
    }
    return node.length = node.covers > 0 ? edges_[to] - edges_[from] : node.below;
  }

  std::vector<int64_t> edges_;
  std::vector<Node> nodes_;
};

// For each section, `grain` times the number of live bytes whose address is a multiple of it.
std::vector<int64_t> Load(const std::vector<Item>& items, int sections, int64_t grain) {
  std::vector<int64_t> load(sections + 1);
  std::vector<Piece> pieces;
  for (const Item& item : items) {
    pieces = item.pieces;
    for (Piece& piece : pieces) {
      piece.low = RoundUp(piece.low, grain);
      piece.high = RoundUp(piece.high, grain);
    }
    if (pieces.size() == 1) {
      load[pieces[0].first] += pieces[0].size();
      load[pieces[0].last] -= pieces[0].size();
      continue;
    }
    std::vector<std::tuple<int64_t, bool, int>> events;
    for (int i = 0; i < std::ssize(pieces); ++i) {
      events.emplace_back(pieces[i].first, true, i);
      events.emplace_back(pieces[i].last, false, i);
    }
    std::sort(events.begin(), events.end());
    UnionLength live(pieces);
    for (const auto& [section, starts, i] : events) {
      load[section] += live.Add(pieces[i], starts ? 1 : -1);
    }
  }
  std::partial_sum(load.begin(), load.end(), load.begin());
  load.pop_back();
  return load;
}

// The peak in whole grains, less the padding that the topmost piece can do without.
int64_t PaddedPeak(const std::vector<Item>& items, int sections, int64_t grain) {
  const std::vector<int64_t> load = Load(items, sections, grain);
  const int fullest = static_cast<int>(std::ranges::max_element(load) - load.begin());
  int64_t padding = 0;
  for (const Item& item : items) {
    for (const Piece& piece : item.pieces) {
      if (piece.first > fullest || fullest >= piece.last) continue;
      padding = std::max(padding, RoundUp(piece.high, grain) - piece.high);
    }
  }
  return load[fullest] - padding;
}

int64_t Unit(const std::vector<Item>& items) {
  int64_t unit = 0;
  for (const Item& item : items) {
    unit = std::gcd(std::gcd(unit, item.size), item.pin.value_or(item.residue));
    for (const Piece& piece : item.pieces) unit = std::gcd(std::gcd(unit, piece.low), piece.high);
  }
  // Aligning a multiple of the unit must give another.
  const auto suits = [&](const Item& item) {
    return unit % item.alignment == 0 || item.alignment % unit == 0;
  };
  return unit > 0 && std::ranges::all_of(items, suits) ? unit : 1;
}

}  // namespace

absl::StatusOr<Problem> Problem::From(const std::vector<PlanBuffer>& buffers) {
  Problem problem;
  ALIQUOT_RETURN_IF_ERROR(CheckBuffers(buffers));
  ALIQUOT_RETURN_IF_ERROR(GatherItems(buffers, problem));
  ALIQUOT_RETURN_IF_ERROR(CheckPins(buffers, problem));
  const int sections = CutPieces(buffers, problem);
  SortItems(problem);
  problem.Measure(sections);
  return problem;
}

void Problem::Measure(int sections) {
  grain = 0;
  bound = 0;
  for (const Item& item : items) {
    grain = std::gcd(grain, item.pin.value_or(std::gcd(item.alignment, item.residue)));
    bound = std::max(bound, item.pin.value_or(item.residue) + item.size);
  }
  grain = std::max<int64_t>(grain, 1);
  unit = Unit(items);
  load = Load(items, sections, 1);
  peak = load.empty() ? 0 : std::ranges::max(load);
  bound = std::max(bound, peak);
  if (grain > 1 && sections > 0) bound = std::max(bound, PaddedPeak(items, sections, grain));
}

int64_t Problem::Height(const Offsets& offsets) const {
  int64_t height = 0;
  for (size_t i = 0; i < items.size(); ++i) height = std::max(height, offsets[i] + items[i].size);
  return height;
}

}  // namespace aliquot::internal
