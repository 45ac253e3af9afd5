// Shares one thread's work among the methods that suit a problem.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "allocator/plan/solver.h"

namespace aliquot::internal {

// The problem must outlive it.
class Portfolio {
 public:
  // Those with different `stream`s make different random choices. With `minimise`, any lower plan
  // is progress, and some methods aim between the goal and the best plan.
  Portfolio(const Problem& problem, int stream, bool minimise);

  // As Solver::Step, for the method that has had the least work. Returns 0 if each method is likely
  // to need more than `budget` for a step.
  int64_t Step(int64_t goal, int64_t budget, Knowledge& known);

 private:
  struct Lane {
    std::unique_ptr<Solver> solver;
    int64_t cost = 0;     // Expected of its next step.
    bool modest = false;  // It aims at `target_`.
    int64_t spent = 0;
  };

  int64_t ModestTarget(int64_t goal, const Knowledge& known);

  const Problem& problem_;
  std::vector<Lane> lanes_;
  int64_t passes_ = 0;  // Of the greedy lane.
  int64_t target_ = -1;
  int misses_ = 0;         // Targets given up so far.
  int64_t patience_ = 0;   // The work to spend on a target,
  int64_t remaining_ = 0;  // and what is left of it.
};

}  // namespace aliquot::internal
