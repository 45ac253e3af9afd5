#include "allocator/system/fork_safe_mutex.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <thread>

#include <gtest/gtest.h>

namespace aliquot::internal {
namespace {

TEST(ForkSafeMutexTest, NestsInEitherOrderAndTellsTheChild) {
  for (const int outer : {0, 1}) {
    bool in_child = false;
    const ForkSafeMutex listener({.in_child = [&] { in_child = true; }});
    std::array<ForkSafeMutex, 2> mutexes;
    std::atomic<int> rounds = 0;
    const std::jthread busy([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        const Lock first(mutexes[outer]);
        ++rounds;
        std::this_thread::sleep_for(std::chrono::milliseconds(3));
        const Lock second(mutexes[1 - outer]);
        const ForkSafeMutex made_meanwhile;
      }
    });
    while (rounds == 0) std::this_thread::yield();
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      for (ForkSafeMutex& mutex : mutexes) const Lock lock(mutex);
      _exit(in_child ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_FALSE(in_child);
  }
}

}  // namespace
}  // namespace aliquot::internal
