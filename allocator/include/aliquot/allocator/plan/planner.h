// Gives each buffer an offset, so that buffers that are live together never share a byte.
//
//   std::vector<PlanBuffer> buffers = {{.lower = 0, .upper = 2, .size = 64},
//                                      {.lower = 1, .upper = 3, .size = 32}};
//   absl::StatusOr<Plan> plan = PlanArena(buffers, {.work_budget = kQuickPlanBudget});
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/allocator/abseil.h"

namespace aliquot {

// During [lower, upper) a buffer takes only its bytes [begin, end): by default, none.
struct PlanGap {
  int64_t lower = 0;
  int64_t upper = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// A range of bytes that is live during [lower, upper).
struct PlanBuffer {
  int64_t lower = 0;
  int64_t upper = 0;
  int64_t size = 0;
  int64_t alignment = 1;  // Of its offset.
  // Buffers with the same group, if not negative, keep the distances between their `group_offset`s.
  // They may overlap one another, as a view overlaps its source; shared bytes count once.
  int64_t group = -1;
  int64_t group_offset = 0;
  std::optional<int64_t> pinned_offset = {};
  std::vector<PlanGap> gaps = {};  // Within the lifetime, in order of time, and disjoint.
  std::string id = {};             // For messages, which otherwise give the buffer's index.
};

// Some tens of milliseconds, which bring most networks to their lower bound.
inline constexpr int64_t kQuickPlanBudget = 20'000'000;
inline constexpr int64_t kUnlimitedPlanBudget = std::numeric_limits<int64_t>::max();

struct PlanOptions {
  // Work that each thread may spend on improving the first greedy plan; a unit is about a
  // nanosecond. Equal budgets and thread counts give equal plans.
  int64_t work_budget = 0;
  // Stop at the first plan that is no higher than this. Without it, look for the lowest plan.
  std::optional<int64_t> capacity = {};
  // Also stop after this many seconds. A plan that the clock cut short is not repeatable.
  double time_limit = std::numeric_limits<double>::infinity();
  int threads = 1;
};

enum class PlanOutcome {
  kOptimal,      // No plan is lower, and this one fits the capacity if there is one.
  kFits,         // It fits the capacity; a lower plan may exist.
  kImpossible,   // No plan fits the capacity.
  kOutOfBudget,  // The work or the time ran out first.
};

// Valid whatever the outcome, though it may be higher than the capacity.
struct Plan {
  std::vector<int64_t> offsets;  // One for each buffer.
  int64_t height = 0;
  int64_t lower_bound = 0;  // The peak of live bytes.
  PlanOutcome outcome = PlanOutcome::kOutOfBudget;
};

// Fails with kInvalidArgument on a malformed buffer (a negative size, a reversed lifetime) or sizes
// that add up to 2^61, and with kFailedPrecondition if pins or a group's alignments contradict one
// another. Every plan has passed ValidatePlan. Safe to call from many threads.
absl::StatusOr<Plan> PlanArena(const std::vector<PlanBuffer>& buffers,
                               const PlanOptions& options = {});

// Checks a plan from any source, sharing no logic with the planner, and returns its height. Fails
// with kFailedPrecondition and names the rule and the buffers if the plan is wrong, and with
// kInvalidArgument on a malformed buffer. Safe to call from many threads.
absl::StatusOr<int64_t> ValidatePlan(const std::vector<PlanBuffer>& buffers,
                                     const std::vector<int64_t>& offsets,
                                     std::optional<int64_t> capacity = {});

}  // namespace aliquot
