// The plans of a model and the code that they have generated, within `max_cache_bytes`.
#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "aliquot/runtime/model.h"
#include "allocator/system/fork_safe_mutex.h"
#include "runtime/compile/feed_form.h"
#include "runtime/compile/program.h"
#include "runtime/graph/code_cache.h"

namespace aliquot::internal {

struct Planned {
  std::shared_ptr<const Program> program;  // It does not change while it is held.
  double milliseconds = 0;                 // 0 if it was at hand.
  bool has_open_ends = false;              // Some of its shapes depend on computed values.
  size_t held_bytes = 0;                   // Of the memory limit, by tensors that the step is fed.
};

// For new shapes it resizes a plan that no step is using, if it can, and otherwise makes one.
//
// Thread-safe. It serves any number of graphs, which are past the passes that need no shapes, and
// must neither change nor move while it lives.
class PlanCache {
 public:
  // `options` must outlive the cache.
  explicit PlanCache(const ModelOptions& options) : options_(options) {}

  // `feeds` has one for each input, null where nothing reads it. Where shapes depend on a small
  // one, the plan is for its contents. An arena of `arena_in_hand` bytes costs nothing, so no time
  // is spent on getting below that. `held_bytes` of the memory limit are taken already.
  absl::StatusOr<Planned> For(const Graph& graph, std::span<const Tensor* const> feeds,
                              size_t arena_in_hand, size_t held_bytes = 0);
  absl::StatusOr<Planned> For(const Graph& graph, std::vector<FeedForm> forms,
                              size_t arena_in_hand);
  // Says that shapes depend on this input, which saves finding that out.
  void Bind(const Graph& graph, size_t input);

  CodeCache& code() { return code_; }
  size_t bytes() const { return plan_bytes_ + code_.bytes(); }
  // Drops what was least recently used until the bounds hold. The newest plan of each graph stays.
  void Shrink();
  // Drop the plans of one graph, and everything. What a step is using goes when the step ends.
  void Forget(const Graph& graph);
  void Trim();

 private:
  struct Entry;
  using Entries = std::list<std::shared_ptr<Entry>>;
  struct Room {
    size_t arena_in_hand = 0;
    size_t held_bytes = 0;
  };
  // What the steps so far have shown of a graph.
  struct History {
    std::vector<bool> bound;  // By input.
    int64_t misses = 0;
    size_t cut_arena = 0;          // Of the last plan for which cuts were sought.
    std::deque<size_t> displaced;  // Hashes of the forms whose plans were last resized for others.
  };

  History& HistoryOf(const Graph& graph) ALIQUOT_REQUIRES(mutex_);
  absl::StatusOr<std::shared_ptr<Entry>> EntryFor(const Graph& graph, std::vector<FeedForm> forms,
                                                  Room room, double& milliseconds);
  absl::Status Make(Entry& entry, Room room, bool& resized);
  std::shared_ptr<Entry> TakeResizable(const Entry& wanted) ALIQUOT_REQUIRES(mutex_);

  const ModelOptions& options_;
  CodeCache code_;
  std::atomic<size_t> plan_bytes_ = 0;
  ForkSafeMutex mutex_;
  Entries entries_ ALIQUOT_GUARDED_BY(mutex_);  // The newest first.
  std::map<const Graph*, History> histories_ ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace aliquot::internal
