// A mutex whose use clang checks (-Wthread-safety).
//
//   Mutex mutex_;
//   int count_ ALIQUOT_GUARDED_BY(mutex_);
//   void Grow() ALIQUOT_REQUIRES(mutex_);
#pragma once

#include <mutex>

#include <absl/base/thread_annotations.h>

#define ALIQUOT_GUARDED_BY(mutex) ABSL_GUARDED_BY(mutex)
#define ALIQUOT_REQUIRES(...) ABSL_EXCLUSIVE_LOCKS_REQUIRED(__VA_ARGS__)

namespace aliquot::internal {

// Not absl::Mutex, which allocates, and whose waiters do not survive `fork`.
class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 protected:
  std::timed_mutex mutex_;
};

// Holds a Mutex, or a class derived from it, until the end of the scope.
class ABSL_SCOPED_LOCKABLE Lock {
 public:
  explicit Lock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) { mutex_.lock(); }
  ~Lock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

 private:
  Mutex& mutex_;
};

}  // namespace aliquot::internal
