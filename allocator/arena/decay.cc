#include "allocator/arena/decay.h"

#include <algorithm>
#include <utility>

namespace aliquot::internal {
namespace {

constexpr std::chrono::milliseconds kDecayInterval{500};
constexpr size_t kMostPatience = 48;

size_t ExcessOver(size_t bytes, size_t bound) { return bytes - std::min(bytes, bound); }

}  // namespace

void Decay::NoteUse(size_t bytes) {
  current_.least_idle = std::min(current_.least_idle, pages_.idle_bytes());
  current_.least_movable = std::min(current_.least_movable, pages_.movable_bytes());
  current_.traffic += bytes;
  most_held_ = std::max(most_held_, pages_.held_bytes());
  if (regret_intervals_ > 0 && pages_.held_bytes() >= regret_held_) {
    const size_t too_soon_by = kMostPatience - std::exchange(regret_intervals_, 0);
    patience_ = std::min(2 * patience_ + too_soon_by, kMostPatience);
  }
}

void Decay::Wake(Clock::time_point now) {
  current_ = {.least_idle = 0, .least_movable = 0};
  past_.clear();
  interval_end_ = now;
  was_idle_ = true;
  may_sleep_ = false;
  last_held_ = 0;  // So all that is resident by now counts as needed.
  most_held_ = kMaxBlockBytes;
}

Decay::Clock::duration Decay::period() const {
  // A program may fill 4 GB in a second. That must add no more than a twentieth to its peak.
  return std::chrono::milliseconds(std::clamp<size_t>(needed_resident_ / 20 / 4'000'000, 4, 100));
}

size_t Decay::Surplus(Clock::time_point now, size_t resident, Clock::duration work) {
  NoteUse(0);
  was_idle_ |= pages_.idle_bytes() >= kLeastIdleBytes;
  size_t surplus = Crowding(resident);
  may_sleep_ = false;
  if (now >= interval_end_) {
    interval_end_ = now + kDecayInterval;
    current_.work = work - std::exchange(work_, work);
    past_.push_front(std::exchange(current_, {}));
    past_.resize(std::min(past_.size(), kMostPatience));
    if (regret_intervals_ > 0) --regret_intervals_;
    may_sleep_ = !std::exchange(was_idle_, false);
    surplus = std::max(surplus, Unneeded());
  }
  if (surplus > 0) {
    for (Interval& interval : past_) {
      interval.least_idle = ExcessOver(interval.least_idle, surplus);
      interval.least_movable = ExcessOver(interval.least_movable, surplus);
    }
    last_held_ = most_held_ = ExcessOver(last_held_, std::min(surplus, pages_.idle_bytes()));
  }
  return surplus;
}

Decay::Interval Decay::Last(size_t count) const {
  if (past_.size() < count) return {0, 0, 0};
  Interval all;
  for (size_t i = 0; i < count; ++i) {
    all.least_idle = std::min(all.least_idle, past_[i].least_idle);
    all.least_movable = std::min(all.least_movable, past_[i].least_movable);
    all.traffic += past_[i].traffic;
    all.work += past_[i].work;
  }
  return all;
}

// What stayed idle all the while was not needed. A loop whose steps are longer than that needs it
// again, and so earns more patience, which lasts until the program rests. One long op
// allocates nothing either, but is no rest.
size_t Decay::Unneeded() {
  if (const Interval recent = Last(kLeastPatience);
      recent.IsQuiet() && recent.work < kLeastPatience * kDecayInterval / 32) {
    patience_ = kLeastPatience;
    regret_intervals_ = 0;
    return recent.least_idle;
  }
  const Interval all = Last(patience_);
  const size_t slack = all.IsQuiet() ? 0 : pages_.slack_bytes();
  const size_t unneeded = std::max(all.least_movable, ExcessOver(all.least_idle, slack));
  if (unneeded > 0 && regret_intervals_ == 0) regret_held_ = pages_.held_bytes() - unneeded / 2;
  if (unneeded > 0) regret_intervals_ = kMostPatience;
  return unneeded;
}

// The arena grows only when it has no idle memory that would serve, so its own growth is needed.
// Any other growth past the peak is paid for with idle memory while there is some.
size_t Decay::Crowding(size_t resident) {
  const size_t allowed = needed_resident_ + (most_held_ - std::min(most_held_, last_held_));
  if (resident == 0) return 0;
  last_held_ = most_held_ = pages_.held_bytes();
  needed_resident_ = std::max(
      {needed_resident_, std::min(resident, allowed), ExcessOver(resident, pages_.idle_bytes())});
  const size_t excess = ExcessOver(resident, needed_resident_);
  // Twice over, to keep ahead of the growth.
  return excess > 2 * kHugePageBytes + needed_resident_ / 32 ? 2 * excess : 0;
}

}  // namespace aliquot::internal
