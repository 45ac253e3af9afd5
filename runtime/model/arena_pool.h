// The arenas of a model: one for each step that runs at a time, kept from step to step.
#pragma once

#include <atomic>
#include <vector>

#include "aliquot/runtime/model.h"
#include "allocator/system/fork_safe_mutex.h"
#include "scoped/storage.h"

namespace aliquot::internal {

// Thread-safe.
class ArenaPool {
 public:
  // `options` must outlive the pool.
  explicit ArenaPool(const ModelOptions& options) : options_(options) {}

  // An arena of `bytes` or more, but not more than `at_most`; null for 0. Fails if the allocator
  // does.
  absl::StatusOr<StoragePin> Take(size_t bytes, size_t at_most);
  void GiveBack(StoragePin arena);
  // Frees those that no step is using, and says how many bytes they had.
  size_t Trim();

  // The most that a step has asked for since the last Trim: memory that is resident already.
  size_t largest_bytes() const { return largest_bytes_; }
  size_t idle_bytes() const { return idle_bytes_; }
  Allocator& allocator() const {
    return options_.arena_allocator != nullptr ? *options_.arena_allocator : *options_.allocator;
  }

 private:
  const ModelOptions& options_;
  std::atomic<size_t> largest_bytes_ = 0;
  std::atomic<size_t> idle_bytes_ = 0;
  ForkSafeMutex mutex_;
  std::vector<StoragePin> idle_ ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace aliquot::internal
