// The inside of a Model: what the verifier and the command line may look at too.
#pragma once

#include <atomic>
#include <span>

#include "aliquot/runtime/model.h"
#include "runtime/compile/program.h"
#include "runtime/execute/arena_pool.h"
#include "runtime/model/output_pool.h"
#include "runtime/model/plan_cache.h"
#include "runtime/model/stages.h"
#include "runtime/model/total_limit.h"
#include "runtime/state/carrying_model.h"

namespace aliquot::internal {

// Thread-safe.
struct ModelState {
  static ModelState& Of(const Model& model) { return *model.state_; }
  static Model Wrap(std::unique_ptr<ModelState> state) { return Model(std::move(state)); }

  // The program that Run would use for these feeds, if it needs no stages.
  absl::StatusOr<std::shared_ptr<const Program>> ProgramFor(const Feeds& feeds);
  // Shows `visit` the program of each stage that Run would go through, with its feeds, until it
  // returns an error. All but the last are run, since the next depends on their values.
  using Visitor = absl::FunctionRef<absl::Status(const Program&, std::span<const Tensor* const>)>;
  absl::Status VisitPrograms(const Feeds& feeds, Visitor visit);
  absl::StatusOr<StepResult> Run(const Feeds& feeds, const RunOptions& run);
  // One step of any program of this model's graph.
  absl::StatusOr<StepResult> Run(const Program& program, const Feeds& feeds, const RunOptions& run);
  // One step of a program from `plans`, with feeds and buffers that the caller has checked.
  absl::StatusOr<StepResult> Run(const Planned& planned, std::span<const Tensor* const> feeds,
                                 const RunOptions& run);

  // One tensor for each input, checked; null where none is needed.
  absl::StatusOr<std::vector<const Tensor*>> MatchFeeds(const Feeds& feeds) const;
  absl::StatusOr<std::shared_ptr<const Program>> ProgramFor(std::vector<Shape> shapes);

  ModelOptions options;
  Graph graph;  // After the passes that need no shapes.
  std::vector<Model::Input> inputs;
  std::vector<bool> input_is_read;
  std::vector<Model::Output> outputs;
  std::vector<std::string> output_names;
  Metadata metadata;
  std::vector<std::string> warnings;
  size_t weight_bytes = 0;
  size_t mapped_bytes = 0;
  TotalLimit total_limit;
  ScopedAllocatorMgr scopes;
  std::atomic<int64_t> next_step = 0;
  CarryingModels carrying;
  OutputPool fed_back;
  PlanCache plans{options};
  ArenaPool arenas{options};
  Stages stages{graph, options, plans, arenas};
};

// As in "[batch, 2, ?, 64]", of an input that has a shape.
std::string DescribeShape(const Model::Input& input);

// Fails unless the buffers are as RunOptions::outputs asks.
absl::Status CheckOutputBuffers(const Program& program, const std::vector<Tensor>& buffers,
                                const Feeds& feeds);

}  // namespace aliquot::internal
