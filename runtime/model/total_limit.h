// Shares `total_memory_limit` out. The weights take theirs, the caches get enough for one plan or a
// small part of the rest, and what remains becomes the `memory_limit` of each step.
#pragma once

#include <vector>

#include "aliquot/runtime/model.h"
#include "runtime/model/plan_cache.h"

namespace aliquot::internal {

// Immutable after Apply.
class TotalLimit {
 public:
  // Lowers the other limits in `options`, if it has a total one. Fails if that is too little for a
  // step with `forms`, which are the smallest that the model takes, or its only ones if `fixed`.
  absl::Status Apply(ModelOptions& options, const Graph& graph, size_t weight_bytes,
                     const std::vector<FeedForm>& forms, bool fixed);

  // Fails if a step with this arena would not fit beside caches of this size.
  absl::Status Check(size_t arena_bytes, size_t cache_bytes) const;

  // A step's error, with the total that would do if it was this limit that stopped the step.
  absl::Status Explain(const absl::Status& status) const;

 private:
  size_t CacheShare(size_t room) const;
  absl::Status PastLimit(size_t step_bytes, size_t cache_bytes) const;

  std::optional<size_t> total_;
  size_t weight_bytes_ = 0;
  size_t plan_bytes_ = 0;  // One plan, with its code.
  size_t max_cache_bytes_ = 0;
  bool caps_steps_ = false;  // Not if the caller's own `memory_limit` is lower.
};

}  // namespace aliquot::internal
