// The plans of a model and the code that they have generated, within `max_cache_bytes`.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "aliquot/runtime/model.h"
#include "allocator/system/fork_safe_mutex.h"
#include "runtime/compile/program.h"
#include "runtime/graph/code_cache.h"

namespace aliquot::internal {

// What a plan knows of one input.
struct FeedForm {
  std::optional<Shape> shape;  // Absent if nothing reads the input.

  bool operator==(const FeedForm&) const = default;
};

struct Planned {
  std::shared_ptr<const Program> program;  // It does not change while it is held.
  double milliseconds = 0;                 // 0 if it was at hand.
};

// Thread-safe. It serves any number of graphs, which are past the passes that need no shapes, and
// must neither change nor move while it lives.
class PlanCache {
 public:
  // `options` must outlive the cache.
  explicit PlanCache(const ModelOptions& options) : options_(options) {}

  // `feeds` has one for each input, null where nothing reads it. An arena of `arena_in_hand` bytes
  // costs nothing, so no time is spent on getting below that.
  absl::StatusOr<Planned> For(const Graph& graph, std::span<const Tensor* const> feeds,
                              size_t arena_in_hand);
  absl::StatusOr<Planned> For(const Graph& graph, std::vector<FeedForm> forms,
                              size_t arena_in_hand);

  CodeCache& code() { return code_; }
  size_t bytes() const { return plan_bytes_ + code_.bytes(); }
  // Drops what was least recently used until the bounds hold. The newest plan stays.
  void Shrink();
  // Drops everything. What a step is using goes when the step ends.
  void Trim();

 private:
  struct Entry;

  const ModelOptions& options_;
  CodeCache code_;
  std::atomic<size_t> plan_bytes_ = 0;
  ForkSafeMutex mutex_;
  std::list<std::shared_ptr<Entry>> entries_ ALIQUOT_GUARDED_BY(mutex_);  // The newest first.
};

}  // namespace aliquot::internal
