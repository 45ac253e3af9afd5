// What to do when no plan is at hand for some shapes. It sees only numbers, and takes no lock.
#pragma once

#include <span>
#include <vector>

#include "runtime/compile/compile.h"
#include "runtime/compile/feed_form.h"

namespace aliquot::internal {

// What the steps so far have shown of a graph.
struct PlanHistory {
  int64_t misses = 0;
  size_t cut_arena = 0;  // Of the last plan for which cuts were sought.
};

struct PlanQuestion {
  std::span<const FeedForm> forms;
  // Those of the plans that could be resized and that no step is using, the newest first.
  std::vector<std::span<const FeedForm>> resizable;
  PlanHistory history;
  bool came_back = false;  // Their plan was resized for others, and there is room for one more.
  bool is_body = false;
  Prefer prefer = Prefer::kSpeed;
  std::optional<size_t> arena_limit;
  size_t arena_in_hand = 0;  // It costs nothing, so no time is spent on getting below it.
};

struct PlanChoice {
  std::vector<size_t> donors;  // To be tried in turn, before a new plan is made.
  Allowance allowance;
  bool may_vary = true;  // Whether a new plan keeps what it needs to be resized.
};

PlanChoice ChoosePlan(const PlanQuestion& question);

}  // namespace aliquot::internal
