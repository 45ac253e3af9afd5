// When a frugal arena gives idle memory back.
#pragma once

#include <chrono>
#include <cstddef>
#include <deque>
#include <limits>

#include "allocator/arena/page_pool.h"

namespace aliquot::internal {

// Idle memory goes when nothing has needed it for a while, or at once if the rest of the process is
// growing and would otherwise reach a new peak. Not thread-safe. `pages` must outlive it.
class Decay {
 public:
  using Clock = std::chrono::steady_clock;

  // Less than this is not worth waking for.
  static constexpr size_t kLeastIdleBytes = size_t{1} << 20;

  explicit Decay(const PagePool& pages) : pages_(pages) {}

  // Follows each use of the pages.
  void NoteUse(size_t bytes);

  // Precedes a series of calls of Surplus.
  void Wake(Clock::time_point now);

  // How many bytes to release now. `resident` is the process's, or 0 if it is not known. `work`
  // is the CPU time that the program has used so far.
  size_t Surplus(Clock::time_point now, size_t resident, Clock::duration work);

  // How soon to ask again.
  Clock::duration period() const;

  // Whether next to nothing has been idle for a while.
  bool may_sleep() const { return may_sleep_; }

 private:
  struct Interval {
    size_t least_idle = std::numeric_limits<size_t>::max();
    size_t least_movable = std::numeric_limits<size_t>::max();
    size_t traffic = 0;  // Bytes allocated.
    Clock::duration work{};

    bool IsQuiet() const { return traffic < least_idle / 16; }
  };
  static constexpr size_t kLeastPatience = 3;

  Interval Last(size_t count) const;
  size_t Unneeded();
  size_t Crowding(size_t resident);

  const PagePool& pages_;
  Interval current_;
  std::deque<Interval> past_;  // The latest first.
  Clock::time_point interval_end_;
  Clock::duration work_{};            // As the current interval began.
  size_t patience_ = kLeastPatience;  // In intervals.
  size_t regret_held_ = 0;            // Holding this much again shows that a release was hasty.
  size_t regret_intervals_ = 0;       // For so long.
  bool was_idle_ = false;
  bool may_sleep_ = false;

  size_t needed_resident_ = 0;  // The peak that the process would have had with no idle memory.
  size_t last_held_ = 0;
  size_t most_held_ = 0;  // Since then.
};

}  // namespace aliquot::internal
