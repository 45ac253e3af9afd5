// The plans of a model's graphs and of their bodies, within `max_cache_bytes`.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "allocator/system/fork_safe_mutex.h"
#include "runtime/compile/planner.h"
#include "runtime/execute/draws.h"
#include "runtime/model/plan_policy.h"

namespace aliquot::internal {

struct Planned {
  std::shared_ptr<const Program> program;  // It does not change while it is held.
  double milliseconds = 0;                 // 0 if it was at hand.
  bool needs_stages = false;               // If so, it was not fitted to the room.
  bool is_least = false;                   // It was made with Context::plans_least.
};

struct PlanRequest {
  // Past the passes that need no shapes. It must neither change nor move while the cache lives.
  const Graph& graph;
  Room room;
  size_t arena_in_hand = 0;
  bool may_stage = false;  // Where shapes depend on computed values.
};

// For new shapes it resizes a plan that no step is using, if it can, and otherwise makes one. If
// the room does not hold that, it makes the plan that a new model would, and then the least of all,
// so earlier steps have no say in whether one fits. Thread-safe.
class PlanCache final : public Planner {
 public:
  // `options` must outlive the cache.
  explicit PlanCache(const ModelOptions& options) : options_(options) {}

  // `feeds` has one for each input, null where nothing reads it. Where shapes depend on a small
  // one, the plan is for its contents.
  absl::StatusOr<Planned> For(const PlanRequest& request, std::span<const Tensor* const> feeds,
                              const Context& context);
  absl::StatusOr<Planned> For(const PlanRequest& request, std::span<const FeedForm> forms,
                              const Context& context);
  // Says that shapes depend on this input, which saves finding that out.
  void Bind(const Graph& graph, size_t input);

  absl::StatusOr<std::vector<Tensor>> Evaluate(const Graph& graph, const Node& node,
                                               const Context& context) override;
  absl::StatusOr<std::shared_ptr<const Program>> PlanBody(const Body& body,
                                                          const Context& context) override;

  size_t bytes() const { return bytes_; }
  // Drops idle plans, the least recently used first, until all take at most `bytes`.
  void Shrink(size_t bytes) { Sweep(bytes, /*keeps_newest=*/false); }
  // Drops the idle plans, and forgets which shapes came before.
  void Trim();

 private:
  struct Entry;
  struct Job;
  using EntryPointer = std::shared_ptr<Entry>;
  // A graph, its variant, and the options that plans depend on.
  using Key = std::tuple<const Graph*, std::string, int>;
  struct Shelf {
    std::optional<std::weak_ptr<const Graph>> body;  // It keeps the key's address from reuse.
    std::vector<EntryPointer> entries;               // The newest first.
    PlanHistory history;
    std::deque<size_t> displaced;  // Hashes of the forms whose plans were last resized for others.
  };

  absl::StatusOr<EntryPointer> Fit(Job& job);
  absl::StatusOr<EntryPointer> FindOrMake(Job& job);
  absl::StatusOr<EntryPointer> Make(Job& job, const PlanChoice& choice);
  EntryPointer Find(const Job& job);
  EntryPointer Resize(Job& job, EntryPointer donor, const Allowance& allowance);
  PlanChoice Choose(const Job& job, std::vector<EntryPointer>& donors);
  void Shelve(const Job& job, EntryPointer entry);
  Shelf& ShelfOf(const Job& job) ALIQUOT_REQUIRES(mutex_);
  void Sweep(size_t bytes, bool keeps_newest);

  const ModelOptions& options_;
  std::atomic<size_t> bytes_ = 0;
  std::atomic<size_t> swept_bytes_ = 0;
  ForkSafeMutex mutex_;
  std::map<const Graph*, std::vector<bool>> bound_ ALIQUOT_GUARDED_BY(mutex_);  // By input.
  std::map<Key, Shelf> shelves_ ALIQUOT_GUARDED_BY(mutex_);
  int64_t uses_ ALIQUOT_GUARDED_BY(mutex_) = 0;
};

// A context with all that it points to, for work on graphs that belong to no model yet.
struct OwnContext {
  explicit OwnContext(ModelOptions given = {}) : options(std::move(given)) {}

  ModelOptions options;
  mutable PlanCache plans{options};
  mutable Draws draws{0};
  Context context{.options = &options, .planner = &plans, .stop = options.stop, .draws = &draws};
};

inline double MillisecondsSince(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

}  // namespace aliquot::internal
