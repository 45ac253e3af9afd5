#include "aliquot/allocator/plan/planner.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <queue>
#include <utility>

#include "aliquot/allocator/status.h"
#include "allocator/plan/greedy.h"
#include "allocator/plan/parts.h"
#include "allocator/plan/portfolio.h"

namespace aliquot {
namespace internal {
namespace {

constexpr int kMaxThreads = 64;
// A part gets more threads once it has had this much work.
constexpr int64_t kWorkBeforeThreads = 10'000'000;

// Improves whichever part is highest, a round at a time. Threads share what they found only between
// rounds, whose lengths are counted in work, so timing has no say in the plan.
class Planner {
 public:
  explicit Planner(const PlanOptions& options) : options_(options) {}

  // Returns the offsets of the items, which it takes out of the problem, and raises its bound.
  Offsets Solve(Problem& problem) {
    Offsets offsets(problem.items.size());
    const std::vector<Part> parts = CutIntoParts(problem, offsets);
    std::vector<Progress> progress(parts.size());
    std::priority_queue<std::pair<int64_t, size_t>> highest;
    int64_t& bound = problem.bound;
    for (size_t i = 0; i < parts.size(); ++i) {
      Knowledge& known = progress[i].known = FirstPlan(parts[i].problem);
      highest.emplace(parts[i].base + known.height, i);
      bound = std::max(bound, parts[i].base + known.bound);
    }
    for (int64_t budget = options_.work_budget; !highest.empty() && InTime(budget) > 0;) {
      const auto [height, i] = highest.top();
      const int64_t goal = options_.capacity.value_or(bound);
      if (height <= goal || bound > goal) break;
      const Part& part = parts[i];
      const Knowledge& known = progress[i].known;
      const int64_t work = RunRound(part.problem, goal - part.base, budget, progress[i]);
      if (work == 0) break;
      budget -= work;
      bound = std::max(bound, part.base + known.bound);
      highest.pop();
      highest.emplace(part.base + known.height, i);
      // Only the highest parts need their searches; the others would pile up memory.
      if (part.base + known.height <= std::max(goal, bound)) progress[i].portfolios.clear();
    }
    for (size_t i = 0; i < parts.size(); ++i) {
      for (size_t k = 0; k < parts[i].items.size(); ++k) {
        offsets[parts[i].items[k]] = parts[i].base + progress[i].known.offsets[k];
      }
    }
    return offsets;
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Progress {
    Knowledge known;
    std::vector<std::unique_ptr<Portfolio>> portfolios;  // One for each thread.
    int64_t spent = 0;
  };

  // The part of `budget` that there is probably time for.
  int64_t InTime(int64_t budget) const {
    constexpr double kWorkPerSecond = 6e8;
    const std::chrono::duration<double> elapsed = Clock::now() - start_;
    const double work = (options_.time_limit - elapsed.count()) * kWorkPerSecond;
    return work < static_cast<double>(budget) ? static_cast<int64_t>(work) : budget;
  }

  // Returns the most work that a thread did.
  int64_t RunRound(const Problem& problem, int64_t goal, int64_t budget, Progress& progress) const {
    const int threads =
        progress.spent < kWorkBeforeThreads ? 1 : std::min(options_.threads, kMaxThreads);
    const int64_t quota = std::min(budget, kWorkPerStep + progress.spent / 8);
    progress.portfolios.resize(threads);
    std::vector<Knowledge> found(threads, progress.known);
    const auto run = [&](int thread) {
      std::unique_ptr<Portfolio>& portfolio = progress.portfolios[thread];
      if (!portfolio) portfolio = std::make_unique<Portfolio>(problem, thread, !options_.capacity);
      Knowledge& known = found[thread];
      int64_t work = 0;
      while (work < quota && known.bound <= goal && goal < known.height) {
        const int64_t step = portfolio->Step(goal, InTime(budget - work), known);
        if (step == 0) break;
        work += step;
      }
      return work;
    };
    std::vector<std::future<int64_t>> others;
    for (int thread = 1; thread < threads; ++thread) {
      // Deferred only if the system has no thread to give.
      others.push_back(std::async(std::launch::async | std::launch::deferred, run, thread));
    }
    int64_t work = run(0);
    for (std::future<int64_t>& other : others) work = std::max(work, other.get());
    for (const Knowledge& known : found) {
      progress.known.Offer(problem, known.offsets);
      progress.known.bound = std::max(progress.known.bound, known.bound);
    }
    progress.spent += work;
    return work;
  }

  const PlanOptions& options_;
  const Clock::time_point start_ = Clock::now();
};

absl::Status CheckOptions(const PlanOptions& options) {
  if (options.capacity.value_or(0) < 0) {
    return Invalid("the capacity ", *options.capacity, " is negative");
  }
  if (options.work_budget < 0) {
    return Invalid("the work budget ", options.work_budget, " is negative");
  }
  if (!(options.time_limit >= 0)) {
    return Invalid("the time limit must be 0 or more seconds, not ", options.time_limit);
  }
  if (options.threads < 1) return Invalid("threads must be 1 or more, not ", options.threads);
  return absl::OkStatus();
}

PlanOutcome Outcome(int64_t height, int64_t bound, std::optional<int64_t> capacity) {
  if (capacity && bound > *capacity) return PlanOutcome::kImpossible;
  if (height == bound) return PlanOutcome::kOptimal;
  return capacity && height <= *capacity ? PlanOutcome::kFits : PlanOutcome::kOutOfBudget;
}

}  // namespace
}  // namespace internal

absl::StatusOr<Plan> PlanArena(const std::vector<PlanBuffer>& buffers, const PlanOptions& options) {
  ALIQUOT_RETURN_IF_ERROR(internal::CheckOptions(options));
  internal::Planner planner(options);
  ALIQUOT_ASSIGN_OR_RETURN(internal::Problem problem, internal::Problem::From(buffers));
  const internal::Offsets offsets = planner.Solve(problem);
  Plan plan = {.lower_bound = problem.peak};
  plan.offsets.reserve(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    plan.offsets.push_back(offsets[problem.members[i].item] + problem.members[i].offset);
    plan.height = std::max(plan.height, plan.offsets[i] + buffers[i].size);
  }
  if (const absl::Status fault = ValidatePlan(buffers, plan.offsets).status(); !fault.ok()) {
    return absl::InternalError(Text("internal error: the plan is wrong: ", fault.message()));
  }
  plan.outcome = internal::Outcome(plan.height, problem.bound, options.capacity);
  return plan;
}

}  // namespace aliquot
