// A caller offers its job to workers that are free, and starts on it itself. When no share is left
// it takes back the offers that were not taken up, so it never waits for a worker to wake.
#include "kernels/threads.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <exception>
#include <utility>
#include <vector>

#include <absl/container/inlined_vector.h>

#include "allocator/system/fork_safe_mutex.h"

namespace aliquot::internal {
namespace {

// Longer than the pause between two kernels of a step, and about what it costs to be woken.
constexpr std::chrono::microseconds kSpinTime{50};

thread_local int team_size = 1;
thread_local bool in_job = false;

class Job {
 public:
  Job(int64_t count, int shares, absl::FunctionRef<void(int64_t, int64_t)> run)
      : count_(count), shares_(shares), run_(run) {}

  // Runs shares until none is left.
  void Work() {
    in_job = true;
    for (int share = next_++; share < shares_; share = next_++) {
      try {
        run_(count_ * share / shares_, count_ * (share + 1) / shares_);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
    in_job = false;
  }

  // Once nobody works on it any more.
  void Rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  const int64_t count_;
  const int shares_;
  const absl::FunctionRef<void(int64_t, int64_t)> run_;
  std::atomic<int> next_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
};

void PauseProcessor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class alignas(64) Worker {
 public:
  // False if the system has no thread to give. Signals are left to the program's own threads.
  bool Start() {
    state_ = kFree;
    sleepers_ = 0;
    sigset_t all, original;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &original);
    pthread_t thread{};
    const bool started = pthread_create(&thread, nullptr, Serve, this) == 0;
    pthread_sigmask(SIG_SETMASK, &original, nullptr);
    if (started) pthread_detach(thread);
    return started;
  }

  // If this is true, the caller has the worker until it calls Release.
  bool Offer(Job& job) {
    if (state_.load(std::memory_order_relaxed) != kFree || !Change(kFree, kReserved)) return false;
    job_ = &job;
    Announce(kOffered);
    return true;
  }

  void Release() {
    if (Change(kOffered, kFree)) return;
    Await(kDone);
    state_ = kFree;
  }

 private:
  enum State : int { kFree, kReserved, kOffered, kBusy, kDone };

  static void* Serve(void* worker) {
    pthread_setname_np(pthread_self(), "aliquot-worker");
    for (auto& self = *static_cast<Worker*>(worker);;) {
      self.Await(kOffered);
      if (!self.Change(kOffered, kBusy)) continue;
      self.job_->Work();
      self.Announce(kDone);
    }
  }

  bool Change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  void Announce(State state) {
    state_ = state;
    if (sleepers_ > 0) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 2, nullptr, nullptr, 0);
  }

  // Not atomic::wait, which would go straight back to sleep if an offer has come and gone.
  void Await(State wanted) {
    while (true) {
      const auto end = std::chrono::steady_clock::now() + kSpinTime;
      State seen = state_;
      for (; seen != wanted && std::chrono::steady_clock::now() < end; seen = state_) {
        PauseProcessor();
      }
      if (seen == wanted) return;
      ++sleepers_;
      syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
      --sleepers_;
    }
  }

  std::atomic<State> state_ = kFree;
  std::atomic<int> sleepers_ = 0;
  Job* job_ = nullptr;
};

int MostWorkers() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return std::max(known ? CPU_COUNT(&allowed) : CPU_SETSIZE, 2) - 1;
}

class WorkerPool {
 public:
  void Run(Job& job, size_t helpers) {
    absl::InlinedVector<Worker*, 16> hired;
    hired.reserve(helpers);
    for (int i = 0; hired.size() < helpers && (i < started_ || Grow(i)); ++i) {
      if (workers_[i].Offer(job)) hired.push_back(&workers_[i]);
    }
    job.Work();
    for (Worker* worker : hired) worker->Release();
  }

 private:
  // Whether the worker at `index`, which follows the last that the caller saw, is running now.
  bool Grow(int index) {
    if (index >= std::ssize(workers_)) return false;
    const Lock lock(mutex_);
    if (index == started_ && workers_[index].Start()) ++started_;
    return index < started_;
  }

  std::vector<Worker> workers_ = std::vector<Worker>(MostWorkers());
  std::atomic<int> started_ = 0;
  ForkSafeMutex mutex_{{.in_child = [this] { started_ = 0; }}};
};

WorkerPool& ThePool() {
  static auto* const pool = new WorkerPool;
  return *pool;
}

// So that no fork can come in the middle of that.
[[maybe_unused]] const WorkerPool& kMadeAtLoad = ThePool();

}  // namespace

int TeamSize() { return in_job ? 1 : team_size; }

ThreadCount::ThreadCount(int threads) : threads_before_(std::exchange(team_size, threads)) {}

ThreadCount::~ThreadCount() { team_size = threads_before_; }

}  // namespace aliquot::internal

namespace aliquot::ops {

void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> run) {
  constexpr double kLeastWork = 16384;  // Handing work to a thread costs about as much.
  if (count <= 0) return;
  const auto shares = static_cast<int>(std::min<int64_t>(internal::TeamSize(), count));
  if (shares <= 1 || static_cast<double>(count) * static_cast<double>(cost) < kLeastWork) {
    return run(0, count);
  }
  internal::Job job(count, shares, run);
  internal::ThePool().Run(job, shares - 1);
  job.Rethrow();
}

}  // namespace aliquot::ops
