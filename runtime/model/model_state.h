// The inside of a Model: what the verifier and the command line may look at too.
#pragma once

#include <atomic>
#include <map>
#include <span>

#include "aliquot/runtime/model.h"
#include "runtime/model/fed_defaults.h"
#include "runtime/model/ledger.h"
#include "runtime/model/output_pool.h"
#include "runtime/model/run_step.h"
#include "runtime/state/carrying_model.h"
#include "runtime/weights/graph_image.h"
#include "runtime/weights/weight_window.h"

namespace aliquot::internal {

// Thread-safe.
struct ModelState {
  static ModelState& Of(const Model& model) { return *model.state_; }
  static Model Wrap(std::unique_ptr<ModelState> state) { return Model(std::move(state)); }

  ModelState(PackedGraph packed, ModelOptions given);

  Context ContextFor(std::stop_token stop = {}) {
    return {.options = &options,
            .planner = &plans,
            .stop = std::move(stop),
            .draws = &draws,
            .window = window.get()};
  }

  // One tensor for each input, checked; null where none is needed. An input for which `held` is
  // true is left out.
  absl::StatusOr<std::vector<const Tensor*>> MatchFeeds(const Feeds& feeds,
                                                        const std::vector<bool>& held = {}) const;

  // With `visit`, as StepRequest says.
  absl::StatusOr<StepResult> Run(const Feeds& feeds, const RunOptions& run,
                                 const StageVisitor* visit = nullptr);
  // The plan with each free size as 1. Fails if an input has no shape.
  absl::StatusOr<Planned> PlanSmallest(const Room& room, const Context& context);
  // Of a graph that `carrying` holds.
  Stages& StagesOf(const Graph& carrying_graph);

  const ModelOptions options;
  const Graph graph;  // After the passes that need no shapes.
  std::vector<Model::Input> inputs;
  std::vector<bool> input_is_read;
  const std::vector<Model::Output> outputs;
  std::vector<std::string> output_names;
  const Metadata metadata;
  std::vector<std::string> warnings;
  const size_t mapped_bytes;
  const size_t weight_bytes;
  const size_t narrowed_bytes;
  std::unique_ptr<WeightWindow> window;
  // Inputs of the file whose defaults the graph has as constants, and what lets them be fed.
  const std::vector<DeclaredOutput> folded_defaults;
  std::unique_ptr<FedDefaults> fed_defaults;
  ScopedAllocatorMgr scopes;
  std::atomic<int64_t> next_step = 0;
  Draws draws{options.seed};
  CarryingModels carrying{graph, output_names};
  OutputPool fed_back;
  PlanCache plans{options};
  ArenaPool arenas{options};
  Ledger ledger{options, graph,
                weight_bytes + std::min(mapped_bytes, options.weight_window.value_or(0)), plans,
                arenas};
  Stages stages{graph, plans};

 private:
  ForkSafeMutex mutex_;
  std::map<const Graph*, Stages> carrying_stages_ ALIQUOT_GUARDED_BY(mutex_);
};

// As in "[batch, 2, ?, 64]", of an input that has a shape.
std::string DescribeShape(const Model::Input& input);

// Fails unless the buffers are as RunOptions::outputs asks.
absl::Status CheckOutputBuffers(const Program& program, const std::vector<Tensor>& buffers,
                                const Feeds& feeds);

}  // namespace aliquot::internal
