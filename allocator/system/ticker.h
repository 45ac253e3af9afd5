// A thread that does a little work now and then.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

namespace aliquot::internal {

// It takes no signals. Its owner must end it before `fork`, or else leak it in the child.
class Ticker {
 public:
  // Says how long to wait before the next call, or nothing to end the thread.
  using Tick = std::function<std::optional<std::chrono::nanoseconds>()>;

  // Calls `tick` at once. Null if no thread can be had, or if address space is too scarce for its
  // stack and its share of malloc.
  static std::unique_ptr<Ticker> Start(Tick tick);

  // Ends the thread, and waits for a call that is under way.
  ~Ticker();
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;

 private:
  explicit Ticker(Tick tick);
  static void* Run(void* ticker);

  const Tick tick_;
  sem_t stop_{};
  std::optional<pthread_t> thread_;
};

}  // namespace aliquot::internal
