// Finds the owners whose memory keeps rising.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace aliquot::tools::trace {

// Keeps a few dozen evenly spaced samples of the bytes of each owner, however long the run.
class Growth {
 public:
  struct Rise {
    uint64_t bytes = 0;
    uint64_t periods = 0;  // Over which it happened.
  };

  // A period is whatever the caller counts: a step, or an allocation. `live` is by owner.
  void EndPeriod(const std::vector<uint64_t>& live) {
    if (++periods_ % stride_ == 0) Sample(live);
  }

  // Optional: makes a sample the least since the one before. That hides the ups and downs of a loop
  // whose iterations are not the periods.
  void Fell(size_t owner, uint64_t live) {
    if (owner < least_.size() && live < least_[owner]) least_[owner] = live;
    tracks_least_ = true;
  }

  // Counts only bytes that never came back. They must have risen `least_rises` times, over half of
  // the run, which leaves out warming up.
  std::optional<Rise> RiseOf(size_t owner, int least_rises) const;

 private:
  void Sample(const std::vector<uint64_t>& live);

  uint64_t periods_ = 0;
  uint64_t stride_ = 1;
  bool tracks_least_ = false;
  std::vector<uint64_t> least_;
  std::vector<std::vector<uint64_t>> samples_;
};

}  // namespace aliquot::tools::trace
