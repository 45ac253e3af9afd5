// Runs a graph in which shapes depend on computed values, as a row of graphs that are each planned.
//
// A stage has just the nodes that the next such values need. Once it has run, the shapes and the
// small values that it hands on are inputs like any others, for which the next stage is planned.
// The stages take turns in one arena, and only what passes between them lies outside it.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include "runtime/execute/arena_pool.h"
#include "runtime/model/plan_cache.h"

namespace aliquot::internal {

// Thread-safe. The first step finds the stages, which then serve all.
class Stages {
 public:
  // A stage that is ready to run. Valid during the call that it is given to.
  struct Turn {
    const Planned& planned;
    std::span<const Tensor* const> feeds;
    EventSink* events;
    bool is_last;  // Only then are its outputs those of the whole graph.
  };
  using RunStage = absl::FunctionRef<absl::StatusOr<StepResult>(const Turn&)>;

  // All four must outlive it.
  Stages(const Graph& graph, const ModelOptions& options, PlanCache& plans,
         const ArenaPool& arenas);
  ~Stages();

  // One step. A graph whose plan has no open end is its own single stage. `feeds` has one for each
  // input, null where nothing reads it. `events` may be null.
  absl::StatusOr<StepResult> Run(std::span<const Tensor* const> feeds, EventSink* events,
                                 RunStage run_stage);

 private:
  struct Stage;
  using Tensors = absl::flat_hash_map<ValueId, Tensor>;

  absl::StatusOr<StepResult> RunInTurn(Tensors tensors, EventSink* events, RunStage run_stage);
  absl::StatusOr<const Stage*> StageAfter(const Stage* before, const Tensors& tensors);
  absl::StatusOr<std::unique_ptr<Stage>> Find(const Stage* before, const Tensors& tensors) const;

  const Graph& graph_;
  const ModelOptions& options_;
  PlanCache& plans_;
  const ArenaPool& arenas_;
  std::atomic<bool> needed_ = false;
  ForkSafeMutex mutex_;
  std::vector<std::unique_ptr<Stage>> stages_ ALIQUOT_GUARDED_BY(mutex_);
};

// Fails if a plan with open ends, or a stage, is past the limit. `outside` is part of `needed`.
absl::Status CheckStageLimit(size_t needed, size_t outside, const ModelOptions& options);

}  // namespace aliquot::internal
