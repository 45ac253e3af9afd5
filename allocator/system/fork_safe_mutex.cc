#include "allocator/system/fork_safe_mutex.h"

#include <pthread.h>

#include <chrono>
#include <set>
#include <thread>
#include <utility>

namespace aliquot::internal {

class ForkSafeMutex::Registry {
 public:
  static Registry& Get() {
    static Registry* const registry = [] {
      pthread_atfork([] { Get().LockAll(); }, [] { Get().UnlockAll(); },
                     [] { Get().UnlockAllInChild(); });
      return new Registry;
    }();
    return *registry;
  }

  void Add(ForkSafeMutex* member) {
    const Lock lock(mutex_);
    members_.insert(member);
  }

  void Remove(ForkSafeMutex* member) {
    const Lock lock(mutex_);
    members_.erase(member);
  }

 private:
  static constexpr std::chrono::milliseconds kPatience{10};

  // Nobody declares the order in which the mutexes nest. So if one does not come free, its holder
  // may be waiting for one that we have, and we let go of all of them and start again.
  void LockAll() {
    while (!TryLockAll()) std::this_thread::sleep_for(kPatience / 10);
  }

  // These three hand locks from one handler to the next, which the analysis cannot follow.
  bool TryLockAll() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    mutex_.lock();
    for (ForkSafeMutex* member : members_) {
      if (member->handlers_.before) member->handlers_.before();
    }
    for (auto next = members_.begin(); next != members_.end(); ++next) {
      // ThreadSanitizer understands a wait by the system's clock only.
      if ((*next)->mutex_.try_lock_until(std::chrono::system_clock::now() + kPatience)) continue;
      for (auto held = members_.begin(); held != next; ++held) (*held)->mutex_.unlock();
      mutex_.unlock();
      return false;
    }
    return true;
  }

  void UnlockAll() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (ForkSafeMutex* member : members_) member->mutex_.unlock();
    mutex_.unlock();
  }

  void UnlockAllInChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (ForkSafeMutex* member : members_) {
      if (member->handlers_.in_child) member->handlers_.in_child();
    }
    UnlockAll();
  }

  Mutex mutex_;  // Held from one fork handler to the next.
  std::set<ForkSafeMutex*> members_ ALIQUOT_GUARDED_BY(mutex_);
};

ForkSafeMutex::ForkSafeMutex(ForkHandlers handlers) : handlers_(std::move(handlers)) {
  Registry::Get().Add(this);
}

ForkSafeMutex::~ForkSafeMutex() { Registry::Get().Remove(this); }

}  // namespace aliquot::internal
