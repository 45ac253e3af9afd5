// A mutex that a child process can still take.
#pragma once

#include <mutex>

namespace aliquot::internal {

// `fork` waits for every such mutex, so the child gets each one unlocked and what it guards whole.
// Never take one, or make or destroy one, while holding another.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

}  // namespace aliquot::internal
