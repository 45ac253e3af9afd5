#include <algorithm>
#include <unordered_map>

#include "aliquot/allocator/plan/planner.h"
#include "allocator/plan/buffers.h"

namespace aliquot {
namespace {

using internal::BufferName;
using internal::Violation;

// A buffer holds the arena's bytes [begin, end) during [lower, upper).
struct Claim {
  int64_t lower, upper, begin, end;
  size_t buffer;
  size_t owner;  // The first buffer of its group.
};

// Of some claims, the one that ends last, and the one that ends last among other owners.
struct LastClaims {
  const Claim* last = nullptr;
  const Claim* other = nullptr;

  void Add(const Claim* claim) {
    if (last == nullptr || claim->upper > last->upper) std::swap(claim, last);
    if (claim == nullptr || claim->owner == last->owner) return;
    if (other == nullptr || claim->upper > other->upper) other = claim;
  }

  // One that is still held when `claim` starts, by another owner.
  const Claim* Rival(const Claim& claim) const {
    const Claim* rival = last != nullptr && last->owner == claim.owner ? other : last;
    return rival != nullptr && rival->upper > claim.lower ? rival : nullptr;
  }
};

// A segment tree over addresses, which takes claims in order of their start.
class ClaimTree {
 public:
  explicit ClaimTree(const std::vector<Claim>& claims) {
    for (const Claim& claim : claims) edges_.insert(edges_.end(), {claim.begin, claim.end});
    std::ranges::sort(edges_);
    edges_.erase(std::unique(edges_.begin(), edges_.end()), edges_.end());
    nodes_.resize(2 * edges_.size());
  }

  // Records `claim`, or returns an earlier one that it collides with.
  const Claim* Enter(const Claim& claim) { return Enter(claim, 0, 0, edges_.size() - 1); }

 private:
  struct Node {
    LastClaims whole, part;
  };

  const Claim* Enter(const Claim& claim, size_t index, size_t from, size_t to) {
    if (claim.end <= edges_[from] || edges_[to] <= claim.begin) return nullptr;
    Node& node = nodes_[index];
    if (const Claim* rival = node.whole.Rival(claim)) return rival;
    if (claim.begin <= edges_[from] && edges_[to] <= claim.end) {
      node.whole.Add(&claim);
      return node.part.Rival(claim);
    }
    node.part.Add(&claim);
    const size_t middle = (from + to) / 2;
    const Claim* rival = Enter(claim, index + 1, from, middle);
    return rival != nullptr ? rival : Enter(claim, index + 2 * (middle - from), middle, to);
  }

  std::vector<int64_t> edges_;
  std::vector<Node> nodes_;
};

absl::Status CheckOffset(const PlanBuffer& buffer, int64_t offset,
                         std::optional<int64_t> capacity) {
  if (offset < 0 || offset >= internal::kMaxPlanBytes) {
    return Violation("the offset ", offset, " is negative or too large");
  }
  if (offset % buffer.alignment != 0) {
    return Violation("the offset ", offset, " is not a multiple of its alignment ",
                     buffer.alignment);
  }
  if (buffer.pinned_offset && offset != *buffer.pinned_offset) {
    return Violation("it is at ", offset, " but pinned to ", *buffer.pinned_offset);
  }
  if (capacity && offset + buffer.size > *capacity) {
    return Violation("it ends at ", offset + buffer.size, ", past the capacity ", *capacity);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int64_t> ValidatePlan(const std::vector<PlanBuffer>& buffers,
                                     const std::vector<int64_t>& offsets,
                                     std::optional<int64_t> capacity) {
  ALIQUOT_RETURN_IF_ERROR(internal::CheckBuffers(buffers));
  if (offsets.size() != buffers.size()) {
    return Invalid("there are ", offsets.size(), " offsets for ", buffers.size(), " buffers");
  }
  int64_t height = 0;
  std::vector<Claim> claims;
  std::unordered_map<int64_t, size_t> owners;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const PlanBuffer& buffer = buffers[i];
    if (const absl::Status status = CheckOffset(buffer, offsets[i], capacity); !status.ok()) {
      return Annotate(status, BufferName(buffers, i));
    }
    const size_t owner = buffer.group < 0 ? i : owners.try_emplace(buffer.group, i).first->second;
    const int64_t distance = buffer.group_offset - buffers[owner].group_offset;
    if (offsets[i] - offsets[owner] != distance) {
      return Violation(BufferName(buffers, i), " is ", offsets[i] - offsets[owner], " bytes from ",
                       BufferName(buffers, owner), ", but their group puts it at ", distance);
    }
    height = std::max(height, offsets[i] + buffer.size);
    internal::ForEachUse(buffer, [&](int64_t lower, int64_t upper, int64_t begin, int64_t end) {
      claims.push_back({lower, upper, offsets[i] + begin, offsets[i] + end, i, owner});
    });
  }

  std::ranges::stable_sort(claims, {}, &Claim::lower);
  ClaimTree tree(claims);
  for (const Claim& claim : claims) {
    if (const Claim* rival = tree.Enter(claim)) {
      return Violation(BufferName(buffers, rival->buffer), " and ",
                       BufferName(buffers, claim.buffer), " overlap in bytes [",
                       std::max(claim.begin, rival->begin), ", ", std::min(claim.end, rival->end),
                       ") during [", claim.lower, ", ", std::min(claim.upper, rival->upper), ")");
    }
  }
  return height;
}

}  // namespace aliquot
