#include "aliquot/allocator/plan/planner.h"

#include <algorithm>
#include <numeric>

#include "aliquot/allocator/plan/occupancy.h"
#include "aliquot/allocator/plan/problem.h"
#include "aliquot/allocator/status.h"

namespace aliquot {

absl::StatusOr<Plan> PlanArena(const std::vector<PlanBuffer>& buffers, const PlanOptions& options) {
  ALIQUOT_ASSIGN_OR_RETURN(const internal::Problem problem, internal::Problem::From(buffers));
  const std::vector<internal::Item>& items = problem.items;
  std::vector<int> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](int i) { return std::pair(!items[i].pin, -items[i].size); });
  internal::Occupancy occupancy(problem);
  internal::Offsets offsets(items.size()), best;
  const int64_t goal = options.capacity.value_or(problem.bound);
  int64_t work = 0;
  do {
    occupancy.Clear();
    for (const int i : order) {
      offsets[i] = items[i].pin ? *items[i].pin : occupancy.FirstFit(items[i]);
      occupancy.Take(items[i], offsets[i]);
    }
    if (best.empty() || problem.Height(offsets) < problem.Height(best)) best = offsets;
    std::ranges::stable_partition(
        order, [&](int i) { return items[i].pin || offsets[i] + items[i].size > goal; });
    std::ranges::stable_partition(order, [&](int i) { return items[i].pin.has_value(); });
    work += occupancy.TakeWork() + 1;
  } while (work < options.work_budget && problem.Height(best) > goal);
  Plan plan = {.height = problem.Height(best), .lower_bound = problem.peak};
  if (plan.height <= goal) {
    plan.outcome = plan.height == problem.bound ? PlanOutcome::kOptimal : PlanOutcome::kFits;
  }
  for (const auto& member : problem.members)
    plan.offsets.push_back(best[member.item] + member.offset);
  return plan;
}

}  // namespace aliquot
