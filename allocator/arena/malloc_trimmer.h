// Keeps malloc's idle memory from adding to an arena's.
#pragma once

#include <atomic>
#include <cstddef>

namespace aliquot::internal {

// Had the arena's blocks come from malloc, they would have filled the holes in its heap. So those
// go back to the system whenever the arena's growth is about to raise the peak of the process by a
// sixteenth, which happens only a few dozen times in its life. Thread-safe.
class MallocTrimmer {
 public:
  // Call it before the new memory is touched, and with no lock held.
  void NoteGrowth(size_t bytes);

  // Whether much of malloc's heap was last found in holes too small to give back. A host that can
  // should then take blocks of such sizes from malloc, which fills them.
  static bool HasHolesFor(size_t bytes) {
    return has_small_holes_.load(std::memory_order_relaxed) && bytes >= kLeastHoleBytes &&
           bytes <= kSmallHoleBytes;
  }

 private:
  static constexpr size_t kLeastHoleBytes = 128, kSmallHoleBytes = 8192;

  static inline std::atomic<bool> has_small_holes_ = false;
  std::atomic<size_t> unchecked_bytes_ = 0;
  std::atomic<size_t> trimmed_at_ = 0;  // The resident set that was then expected.
};

}  // namespace aliquot::internal
