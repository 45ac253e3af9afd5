// The inside of a Model: what the verifier and the command line may look at too.
#pragma once

#include <atomic>
#include <list>
#include <mutex>

#include "aliquot/runtime/model.h"
#include "runtime/compile/program.h"
#include "scoped/storage.h"

namespace aliquot::internal {

// Thread-safe.
struct ModelState {
  static ModelState& Of(const Model& model) { return *model.state_; }

  // The program that Run would use for these feeds.
  absl::StatusOr<std::shared_ptr<const Program>> ProgramFor(const Feeds& feeds);
  // One step of any program of this model's graph.
  absl::StatusOr<StepResult> Run(const Program& program, const Feeds& feeds, const RunOptions& run);

  // One tensor for each input, checked; null where none is needed.
  absl::StatusOr<std::vector<const Tensor*>> MatchFeeds(const Feeds& feeds) const;
  absl::StatusOr<std::shared_ptr<const Program>> ProgramFor(std::vector<Shape> shapes);
  absl::StatusOr<StoragePin> TakeArena(size_t bytes);

  struct CachedProgram {
    std::vector<Shape> shapes;
    std::once_flag compiled;
    absl::StatusOr<std::shared_ptr<const Program>> program;
  };

  ModelOptions options;
  Graph graph;  // After the passes that need no shapes.
  std::vector<Model::Input> inputs;
  std::vector<bool> input_is_read;
  std::vector<std::string> output_names;
  ScopedAllocatorMgr scopes;
  std::atomic<int64_t> next_step = 0;

  std::mutex mutex;                                    // Guards what follows.
  std::list<std::shared_ptr<CachedProgram>> programs;  // The most recently used first.
  std::vector<StoragePin> idle_arenas;
};

}  // namespace aliquot::internal
