// The threads of a step. All models share one pool of workers, which has fewer of them than the
// process has processors. They start when they are first needed, also in a forked child, and sleep
// when they have been idle for some microseconds.
#pragma once

#include <cstdint>

#include <absl/functional/function_ref.h>

namespace aliquot::internal {

// The number of shares into which ParallelFor would cut work here and now: 1 outside a ThreadCount,
// and inside another ParallelFor.
int TeamSize();

// Sets that number for the calling thread, until the end of the scope.
class ThreadCount {
 public:
  explicit ThreadCount(int threads);
  ~ThreadCount();
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;

 private:
  int threads_before_;
};

}  // namespace aliquot::internal

namespace aliquot::ops {

// Calls `run(begin, end)` on ranges that make up [0, count): TeamSize() of them if there is enough
// work. `cost` is about the number of elements that one item touches. The caller takes whatever no
// worker is free for, so a range must never wait for another. An exception from `run` is thrown
// again here.
void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> run);

}  // namespace aliquot::ops
