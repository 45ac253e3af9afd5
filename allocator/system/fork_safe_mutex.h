// A mutex that a child process can still take, and the library's one way to act on `fork`.
#pragma once

#include <functional>

#include "allocator/system/mutex.h"

namespace aliquot::internal {

// Both run on the thread that forks, and must not make or destroy a ForkSafeMutex.
struct ForkHandlers {
  // In the parent, before the mutex is taken. One fork may call it more than once.
  std::function<void()> before;
  // In the child, while every ForkSafeMutex is held.
  std::function<void()> in_child;
};

// `fork` waits for every such mutex, so the child gets each one unlocked and what it guards whole.
// They may nest, but a thread must not fork while it holds one. Declare one that has handlers after
// the members that those use.
class ABSL_LOCKABLE ForkSafeMutex : public Mutex {
 public:
  ForkSafeMutex() : ForkSafeMutex(ForkHandlers()) {}
  explicit ForkSafeMutex(ForkHandlers handlers);
  ~ForkSafeMutex();

 private:
  class Registry;

  const ForkHandlers handlers_;
};

}  // namespace aliquot::internal
