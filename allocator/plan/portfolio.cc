#include "allocator/plan/portfolio.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "allocator/plan/blocks.h"
#include "allocator/plan/exhaustive.h"
#include "allocator/plan/greedy.h"
#include "allocator/plan/search.h"

namespace aliquot::internal {
namespace {

// Past these, a search takes too much memory, and gluing too long.
constexpr int64_t kMaxSetupCost = 30'000'000;
constexpr int64_t kMaxItemsToGlue = 4000;

constexpr int64_t kEarlyPasses = 30;

// Searches the problem as it is, which can prove a target impossible.
class DirectSearch : public Solver {
 public:
  DirectSearch(const Problem& problem, uint64_t seed) : problem_(problem), random_(seed) {}

  int64_t Step(int64_t target, Knowledge& known) override {
    if (!search_ || search_->capacity() != target)
      search_.emplace(problem_, target, random_.Next());
    const Search::Result result = search_->Run(kWorkPerStep);
    const int64_t work = search_->TakeWork();
    if (result == Search::Result::kPaused) return work;
    if (result == Search::Result::kFound) {
      known.Offer(problem_, search_->offsets());
    } else if (std::ranges::all_of(problem_.items, &Item::IsRectangle)) {
      known.bound = std::max(known.bound, target + 1);
    }
    search_.reset();
    return work;
  }

 private:
  const Problem& problem_;
  Random random_;
  std::optional<Search> search_;
};

// Searches the problem glued into blocks. When a short search fails, it splits the blocks that were
// most to blame and tries again. When that keeps failing, it looks for a gluing with fewer blocks.
class CoarseSearch : public Solver {
 public:
  CoarseSearch(const Problem& problem, uint64_t seed)
      : problem_(problem), random_(seed), glued_(problem, seed) {}

  int64_t Step(int64_t target, Knowledge& known) override {
    if (!trial_) return Reglue();
    if (!search_ || search_->capacity() != target) {
      search_.emplace(trial_->Coarsen(), target, random_.Next());
    }
    const Search::Result result = search_->Run(kWorkPerStep);
    const int64_t work = search_->TakeWork() + trial_->TakeWork();
    if (result == Search::Result::kPaused && search_->dead_ends() < kDeadEndsPerTry) return work;
    if (result == Search::Result::kFound) {
      known.Offer(problem_, trial_->Refine(search_->offsets()));
      search_.reset();
    } else {
      SplitMostActive();
    }
    return work;
  }

 private:
  static constexpr int kDeadEndsPerTry = 300;
  static constexpr int kTriesPerRound = 10;
  static constexpr int kShakesPerRound = 30;
  static constexpr int kRoundsPerRebuild = 64;

  int64_t Reglue() {
    const int shake = shakes_++ % (kShakesPerRound * kRoundsPerRebuild);
    shake == 0 ? glued_.Rebuild() : glued_.Shake();
    const int64_t work = glued_.TakeWork() + 1;
    if (shake % kShakesPerRound == 0) {
      trial_.emplace(glued_);
      tries_ = 0;
    }
    return work;
  }

  void SplitMostActive() {
    std::vector<std::pair<double, int>> active;
    for (int block = 0; block < trial_->size(); ++block) {
      const double activity = search_->Activity(block);
      if (activity > 0 && trial_->IsGlued(block)) active.emplace_back(-activity, block);
    }
    search_.reset();
    if (active.empty() || ++tries_ == kTriesPerRound) return trial_.reset();
    std::sort(active.begin(), active.end());
    active.resize(std::min<size_t>(active.size(), trial_->size() / 10 + 1));
    std::vector<int> blocks(active.size());
    std::ranges::transform(active, blocks.begin(), &std::pair<double, int>::second);
    trial_->Split(blocks);
  }

  const Problem& problem_;
  Random random_;
  Blocks glued_;
  std::optional<Blocks> trial_;  // A copy that gets split.
  std::optional<Search> search_;
  int shakes_ = 0, tries_ = 0;
};

}  // namespace

Portfolio::Portfolio(const Problem& problem, int stream, bool minimise) : problem_(problem) {
  const int64_t items = std::ssize(problem.items);
  const int64_t setup = Search::SetupCost(problem);
  lanes_.push_back({std::make_unique<Greedy>(problem, stream), 500 * items});
  for (const bool modest : {false, true}) {
    if (modest && !minimise) break;
    const uint64_t seed = 2 * stream + modest;
    if (Exhaustive::Suits(problem)) {
      lanes_.push_back({std::make_unique<Exhaustive>(problem), 0, modest});
    }
    if (setup > kMaxSetupCost) continue;
    lanes_.push_back({std::make_unique<DirectSearch>(problem, seed), 2 * setup, modest});
    if (items > kMaxItemsToGlue) continue;
    lanes_.push_back({std::make_unique<CoarseSearch>(problem, seed), 3000 * items, modest});
  }
  for (Lane& lane : lanes_) lane.spent = lane.cost;
  patience_ = 2'000'000 + 8 * std::min(setup, kMaxSetupCost);
}

// Halfway from the best plan to the goal. After each miss it is nearer to the best plan, down to
// the least step, and then it starts over with more patience.
int64_t Portfolio::ModestTarget(int64_t goal, const Knowledge& known) {
  constexpr int kLevels = 5;
  if (goal <= target_ && target_ < known.height) {
    if (remaining_ > 0) return target_;
    if (++misses_ % kLevels == 0) patience_ *= 2;
  }
  const int level = misses_ % kLevels;
  const int64_t gap = (known.height - goal) / problem_.unit;
  const int64_t units = level + 1 == kLevels ? 0 : gap >> (2 * level + 1);
  remaining_ = patience_;
  return target_ = std::max(goal, known.height - problem_.unit * std::max<int64_t>(units, 1));
}

int64_t Portfolio::Step(int64_t goal, int64_t budget, Knowledge& known) {
  Lane* next = nullptr;
  for (Lane& lane : lanes_) {
    if (lane.cost > budget) continue;
    if (next == nullptr || lane.spent < next->spent) next = &lane;
  }
  if (next == nullptr) return 0;
  const int64_t work = next->solver->Step(next->modest ? ModestTarget(goal, known) : goal, known);
  known.bound = RoundUp(known.bound, problem_.unit);
  // The first greedy passes are the best buy, and the later ones the worst.
  const bool greedy = next == &lanes_[0];
  next->spent += !greedy ? work : ++passes_ <= kEarlyPasses ? work / 4 : work * 2;
  next->cost = work;
  if (next->modest) remaining_ -= work;
  return work;
}

}  // namespace aliquot::internal
