// The arena that a plan would need for the step that holds the peak.
#pragma once

#include <utility>
#include <vector>

#include <absl/container/btree_set.h>

#include "tools/trace/replay.h"

namespace aliquot::tools::trace {

// Plans every block that is live in that step, or in the whole range if it has no steps. Outputs
// are left out, as they are from a model's arena. Parts of one allocation, and blocks that were
// joined, keep their distances.
class ArenaEstimate final : public Visitor {
 public:
  static constexpr size_t kMaxBlocks = 20'000;

  struct Result {
    uint64_t arena_bytes = 0;
    uint64_t lower_bound = 0;
    size_t blocks = 0;
  };

  explicit ArenaEstimate(const Replay& replay) : replay_(replay) {}

  void Vanish(const Block& block, Change change) override;
  void Visit(const TraceEvent& event) override;

  // Once the replay is over. Fails if there are more than kMaxBlocks.
  absl::StatusOr<Result> Plan();

 private:
  struct Lifetime {
    Tick born = 0;
    Tick died = 0;
    uint64_t address = 0;
    uint64_t bytes = 0;
  };
  struct Window {
    Tick begin = 0;
    Tick end = 0;
    std::vector<Lifetime> lifetimes;                // One more than kMaxBlocks means too many.
    absl::btree_set<std::pair<Tick, Tick>> joined;  // Neighbouring allocations, by birth.
  };

  void CloseWindow();

  const Replay& replay_;
  Window current_;
  Window peak_;  // Still gains the blocks that outlived it, as they go.
};

}  // namespace aliquot::tools::trace
