#include "tools/trace/arena_estimate.h"

#include <algorithm>

#include <absl/container/flat_hash_map.h>

#include "aliquot/allocator/allocator.h"
#include "aliquot/allocator/plan/planner.h"
#include "aliquot/allocator/status.h"

namespace aliquot::tools::trace {
namespace {

// Sets of allocations that must move as one.
class Groups {
 public:
  void Unite(Tick one, Tick other) {
    one = Find(one);
    other = Find(other);
    if (one != other) parents_[other] = one;
  }

  Tick Find(Tick member) {
    Tick root = member;
    for (auto up = parents_.find(root); up != parents_.end(); up = parents_.find(root)) {
      root = up->second;
    }
    while (member != root) member = std::exchange(parents_[member], root);
    return root;
  }

 private:
  absl::flat_hash_map<Tick, Tick> parents_;
};

}  // namespace

void ArenaEstimate::Vanish(const Block& block, Change change) {
  if (change == Change::kSplit || change == Change::kForward) return;
  if (block.place == Place::kOutput || IsOutside(block.place)) return;
  const Lifetime lifetime{block.born, replay_.now().tick, block.address, block.bytes};
  if (current_.lifetimes.size() <= kMaxBlocks) current_.lifetimes.push_back(lifetime);
  if (block.born < peak_.end && peak_.lifetimes.size() <= kMaxBlocks) {
    peak_.lifetimes.push_back(lifetime);
  }
}

void ArenaEstimate::Visit(const TraceEvent& event) {
  if (event.Is(EventKind::kStepBegin)) CloseWindow();
  if (!event.Is(EventKind::kJoin) || current_.lifetimes.size() > kMaxBlocks) return;
  Tick previous = 0;
  replay_.ForEachBlock(event.address, event.bytes, [&](const Block& block) {
    if (previous != 0) current_.joined.emplace(previous, block.born);
    previous = block.born;
  });
}

void ArenaEstimate::CloseWindow() {
  current_.end = replay_.now().tick;
  if (replay_.peak().tick >= current_.begin) std::swap(peak_, current_);
  current_.begin = replay_.now().tick;
  current_.lifetimes.clear();
  current_.joined.clear();
}

absl::StatusOr<ArenaEstimate::Result> ArenaEstimate::Plan() {
  CloseWindow();
  if (peak_.lifetimes.size() > kMaxBlocks) {
    return Invalid("there are over ", kMaxBlocks,
                   " blocks; narrow the range, or export the lifetimes for `aliquot plan`");
  }
  Groups groups;
  for (const auto& [one, other] : peak_.joined) groups.Unite(one, other);
  struct Extent {
    uint64_t base = 0;
    int members = 0;
  };
  absl::flat_hash_map<Tick, Extent> extents;
  for (const Lifetime& lifetime : peak_.lifetimes) {
    Extent& extent = extents[groups.Find(lifetime.born)];
    if (extent.members++ == 0 || lifetime.address < extent.base) extent.base = lifetime.address;
  }
  std::vector<PlanBuffer> buffers;
  for (const Lifetime& lifetime : peak_.lifetimes) {
    const Tick group = groups.Find(lifetime.born);
    const auto offset = static_cast<int64_t>(lifetime.address - extents[group].base);
    buffers.push_back({.lower = static_cast<int64_t>(std::max(lifetime.born, peak_.begin)),
                       .upper = static_cast<int64_t>(std::min(lifetime.died, peak_.end)),
                       .size = static_cast<int64_t>(lifetime.bytes),
                       .alignment = offset == 0 ? int64_t{kAlignment} : 1,
                       .group = extents[group].members > 1 ? static_cast<int64_t>(group) : -1,
                       .group_offset = offset});
  }
  ALIQUOT_ASSIGN_OR_RETURN(const aliquot::Plan plan,
                           PlanArena(buffers, {.work_budget = kQuickPlanBudget}));
  return Result{static_cast<uint64_t>(plan.height), static_cast<uint64_t>(plan.lower_bound),
                buffers.size()};
}

}  // namespace aliquot::tools::trace
