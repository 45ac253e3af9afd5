// The changes to a Python program that would lower its peak the most.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "tools/trace/checkpoints.h"
#include "tools/trace/what_if.h"

namespace aliquot::tools::trace {

// Each habit that it knows makes some blocks live for longer than they need be. A saving is how far
// the peak falls when the trace is played without that.
class Advisor final : public Visitor {
 public:
  struct Saving {
    std::string_view kind;
    FrameId line = 0;    // The one to change.
    uint64_t bytes = 0;  // Off the peak, if nothing else changes.
    std::string finding;
    std::string change;
    // Of a smaller batch in training, if its gradients are accumulated to train as before.
    std::optional<uint64_t> accumulated_bytes;
  };

  struct Advice {
    std::vector<Saving> savings;  // The largest first.
    uint64_t together_bytes = 0;  // Of all but a smaller batch, which changes the results.
  };

  // The blocks that the views from one line have pinned.
  struct Pins {
    FrameId base_line = 0;  // These three are of the largest.
    uint64_t base_bytes = 0;
    uint64_t viewed_bytes = 0;
    uint64_t count = 0;
    uint64_t freed_bytes = 0;  // By copying the views, summed over all.
  };

  explicit Advisor(const Replay& replay) : replay_(replay), names_(replay.names()) {}

  // Both once the replay is over.
  Advice Advise(size_t most);
  const std::map<FrameId, Pins>& pins() const { return pins_; }

 private:
  // Those up to kContiguous are faults, and the rest are choices.
  enum class Habit : uint8_t {
    kPin,
    kKeptGraph,
    kKeptResults,
    kGrowingCat,
    kContiguous,
    kLateZeroGrad,
    kUnfusedOptimizer,
    kNeedlessGraph,
    kCheckpoints,
    kLargeBatch,
  };

  // One habit at one line.
  struct Case {
    std::vector<Spare> spares;
    uint64_t count = 0;
    uint64_t bytes = 0;
    uint64_t largest_bytes = 0;

    void Add(const Spare& spare);
    void Absorb(const Case& other);
  };
  using Cases = std::map<std::pair<Habit, FrameId>, Case>;

  // A call of one op, from one stack, in one module.
  struct Source {
    FrameId line = 0;
    Tick first_born = 0;
    uint64_t calls = 0;
    int64_t last_step = -1;
    std::vector<std::pair<uint64_t, Tick>> latest;  // The addresses and births of the last call.
    uint64_t backwards_in_step = 0;                 // Before its first call.

    Case outliving;  // Its blocks that outlived their step, or the next call.
    bool accumulates = false;
    bool has_graph = false;

    std::pair<uint64_t, Tick> last_cat;
    uint64_t last_cat_bytes = 0;
    uint64_t last_rise = 0;
    uint64_t rises = 0;  // An equal one counts twice.
    uint64_t falls = 0;
    Case copied_again;
  };

  // Of a live block. A tick is 0 until the thing has happened.
  struct Life {
    Tick born = 0;
    Source* source = nullptr;
    uint64_t calls = 0;  // These three as they were at its birth.
    size_t steps = 0;
    uint64_t backwards = 0;
    Tick superseded = 0;  // Its source was called again.
    Tick spent = 0;       // The forward pass has moved on.
    Tick pinned = 0;
    uint64_t viewed_bytes = 0;
    uint64_t allocated_before_pin = 0;
    FrameId view_line = 0;
    Tick joined = 0;                  // A longer `cat` was made from the same line.
    Tick step_without_gradients = 0;  // Since when, at its birth.
    const Checkpoints::Call* call = nullptr;
    bool is_contiguous_copy = false;
    Tick original_died = 0;
    std::vector<std::pair<uint64_t, Tick>> copies;
  };

  void Appear(const Block& block, Change change) override;
  void Vanish(const Block& block, Change change) override;
  void Relabelled(const Block& block, const Label& before) override;
  void Begin() override;
  void Visit(const TraceEvent& event) override;

  Life* LifeOf(std::pair<uint64_t, Tick> block);
  void NoteCopy(const TraceEvent& event);
  void NoteCat(Source& source, const Block& block);
  void NotePin(const TraceEvent& event);
  void Judge(const Block& block, const Life& life, bool is_released);
  bool JudgePin(const Block& block, const Life& life, bool is_released);
  bool JudgeKeeping(const Block& block, const Life& life, bool is_released);
  bool IsInUnfusedOptimizer(FrameId stack);
  void Forget();
  void GatherSources();
  void ChooseCheckpoints();
  Saving Describe(Habit habit, FrameId line, const Case& found) const;

  const Replay& replay_;
  const Names& names_;
  WhatIf what_if_;
  Checkpoints checkpoints_{names_};
  std::string_view checkpointed_family_;
  Case absent_gradients_;  // For as long as accumulating them would keep them live.
  Tick without_gradients_since_ = 0;
  // Of activations with three axes or more, the bytes of those whose first size is 1, and of the
  // rest.
  uint64_t single_sample_bytes_ = 0, batched_bytes_ = 0;
  Cases cases_;
  std::map<FrameId, Pins> pins_;
  std::map<std::tuple<FrameId, TextId, TextId>, Source> sources_;
  const Source* last_source_ = nullptr;
  absl::flat_hash_map<uint64_t, Life> lives_;  // By address.
  std::vector<Tick> step_begins_;
  FrameId first_line_of_step_ = 0;
  uint64_t allocated_bytes_ = 0;
  uint64_t backwards_ = 0;  // Passes so far.
  uint64_t backwards_before_step_ = 0;
  bool in_backward_ = false;
  bool has_failed_ = false;
  std::deque<std::pair<uint64_t, Tick>> recent_activations_;
  absl::flat_hash_map<FrameId, bool> in_unfused_optimizer_;
};

}  // namespace aliquot::tools::trace
