// Parts a graph in which shapes depend on computed values into a row of graphs that are each
// planned.
//
// A stage has just the nodes that the next such values need. Once it has run, the shapes and the
// small values that it hands on are inputs like any others, for which the next stage is planned.
// The stages take turns in one arena, and only what passes between them lies outside it.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "runtime/model/plan_cache.h"

namespace aliquot::internal {

struct Stage {
  bool is_last() const { return left.empty(); }

  size_t index = 0;
  Graph graph;
  std::vector<ValueId> inputs, outputs;  // In the ids of the whole, as are the next two.
  std::vector<ValueId> spent;            // No later stage reads them.
  absl::flat_hash_set<ValueId> bound;    // Later stages are planned for their contents.
  std::vector<bool> left;                // The nodes of later stages.
};

// Thread-safe. The first step finds the stages, which then serve all.
class Stages {
 public:
  using Tensors = absl::flat_hash_map<ValueId, const Tensor*>;

  // Both must outlive it.
  Stages(const Graph& graph, PlanCache& plans) : graph_(graph), plans_(plans) {}

  const Graph& graph() const { return graph_; }

  // The first, if `before` is null. `tensors` are those that the rest of the graph reads.
  absl::StatusOr<const Stage*> After(const Stage* before, const Tensors& tensors,
                                     const Context& context);

  // Set once a plan of the whole graph has shown that it needs them.
  std::atomic<bool> are_needed = false;

 private:
  absl::StatusOr<std::unique_ptr<Stage>> Find(const Stage* before, const Tensors& tensors,
                                              const Context& context) const;

  const Graph& graph_;
  PlanCache& plans_;
  ForkSafeMutex mutex_;
  std::vector<std::unique_ptr<Stage>> stages_ ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace aliquot::internal
