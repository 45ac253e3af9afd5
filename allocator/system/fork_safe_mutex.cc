#include "allocator/system/fork_safe_mutex.h"

#include <pthread.h>

#include <set>

namespace aliquot::internal {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<std::mutex*> members;
};

Registry& TheRegistry();

void LockAll() {
  TheRegistry().mutex.lock();
  for (std::mutex* member : TheRegistry().members) member->lock();
}

void UnlockAll() {
  for (std::mutex* member : TheRegistry().members) member->unlock();
  TheRegistry().mutex.unlock();
}

Registry& TheRegistry() {
  static Registry* const registry = [] {
    pthread_atfork(LockAll, UnlockAll, UnlockAll);
    return new Registry;
  }();
  return *registry;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard lock(TheRegistry().mutex);
  TheRegistry().members.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard lock(TheRegistry().mutex);
  TheRegistry().members.erase(this);
}

}  // namespace aliquot::internal
