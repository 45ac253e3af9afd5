// The statistics of an allocator that takes no lock.
#pragma once

#include <algorithm>
#include <atomic>

#include "aliquot/allocator/allocator.h"

namespace aliquot::internal {

inline void RaiseTo(std::atomic<size_t>& peak, size_t value) {
  size_t seen = peak.load();
  while (seen < value && !peak.compare_exchange_weak(seen, value)) {
  }
}

class Counters {
 public:
  // Calls `allocate` unless the block would take the live bytes past `limit`, and counts the
  // result.
  template <typename Function>
  void* Allocate(size_t bytes, size_t limit, Function allocate) {
    size_t live = live_bytes_.load();
    do {
      if (bytes > limit - live) return Fail();
    } while (!live_bytes_.compare_exchange_weak(live, live + bytes));
    void* block = allocate();
    if (block == nullptr) {
      live_bytes_ -= bytes;
      return Fail();
    }
    RaiseTo(peak_live_bytes_, live + bytes);
    ++allocations_;
    return block;
  }

  void Release(size_t bytes) {
    live_bytes_ -= bytes;
    ++releases_;
  }

  // Counts as held exactly what is live.
  AllocatorStats Stats() const {
    const uint64_t releases = releases_;
    const size_t live = live_bytes_;
    const size_t peak = std::max(live, peak_live_bytes_.load());
    return {live, live, peak, peak, allocations_, releases, failures_};
  }

 private:
  void* Fail() {
    ++failures_;
    return nullptr;
  }

  std::atomic<size_t> live_bytes_ = 0;
  std::atomic<size_t> peak_live_bytes_ = 0;
  std::atomic<uint64_t> allocations_ = 0;
  std::atomic<uint64_t> releases_ = 0;
  std::atomic<uint64_t> failures_ = 0;
};

}  // namespace aliquot::internal
