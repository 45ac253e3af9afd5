// The threads that OpenMP, and so oneDNN, gives a thread's kernels.
#pragma once

namespace aliquot::internal {

// The size of the team that a parallel region would get here and now.
int TeamSize();

// Sets it until the end of the scope, as far as OpenMP allows. oneDNN divides its work by the
// number that was asked for, so a team must never turn out smaller than that.
class ThreadCount {
 public:
  explicit ThreadCount(int threads);
  ~ThreadCount();
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;

 private:
  int threads_before_;
  int dynamic_before_;
};

}  // namespace aliquot::internal
