// What the planner's methods have in common, so that they can take turns.
#pragma once

#include <cstdint>

#include "allocator/plan/problem.h"

namespace aliquot::internal {

// A small generator whose numbers, unlike the standard distributions', are the same everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed * kMultiplier + 1) {}

  uint32_t Next() {
    state_ = state_ * kMultiplier + 1442695040888963407;
    return state_ >> 32;
  }
  // In [0, 1).
  double Fraction() { return Next() * 0x1p-32; }

 private:
  static constexpr uint64_t kMultiplier = 6364136223846793005;
  uint64_t state_;
};

// What is known of a problem's lowest plan.
struct Knowledge {
  // Keeps the plan if it is the lowest so far.
  void Offer(const Problem& problem, const Offsets& plan) {
    const int64_t plan_height = problem.Height(plan);
    if (plan_height >= height) return;
    height = plan_height;
    offsets = plan;
  }

  Offsets offsets;     // The best plan,
  int64_t height = 0;  // and its height.
  int64_t bound = 0;   // No plan is lower.
};

// About the work of a step, where a method has the choice.
inline constexpr int64_t kWorkPerStep = 200'000;

// A method that can be paused. It belongs to one thread at a time, and the problem outlives it.
class Solver {
 public:
  virtual ~Solver() = default;

  // Works for a short while towards a plan no higher than `target`, adds what it finds to `known`,
  // and returns the work done, which is positive. The target is in [known.bound, known.height).
  virtual int64_t Step(int64_t target, Knowledge& known) = 0;
};

}  // namespace aliquot::internal
