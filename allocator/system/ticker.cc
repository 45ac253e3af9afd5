#include "allocator/system/ticker.h"

#include <csignal>
#include <ctime>
#include <new>
#include <utility>

#include "allocator/system/pages.h"

namespace aliquot::internal {

Ticker::Ticker(Tick tick) : tick_(std::move(tick)) { sem_init(&stop_, 0, 0); }

Ticker::~Ticker() {
  sem_post(&stop_);
  if (thread_) pthread_join(*thread_, nullptr);
  sem_destroy(&stop_);
}

std::unique_ptr<Ticker> Ticker::Start(Tick tick) {
  if (AddressSpaceLimit() < size_t{2} << 30) return nullptr;
  std::unique_ptr<Ticker> ticker(new (std::nothrow) Ticker(std::move(tick)));
  if (ticker == nullptr) return nullptr;
  sigset_t all, original;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &original);
  if (pthread_t thread{}; pthread_create(&thread, nullptr, Run, ticker.get()) == 0) {
    ticker->thread_ = thread;
  }
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
  return ticker->thread_ ? std::move(ticker) : nullptr;
}

void* Ticker::Run(void* ticker) {
  auto& self = *static_cast<Ticker*>(ticker);
  pthread_setname_np(pthread_self(), "aliquot");
  while (const std::optional<std::chrono::nanoseconds> wait = self.tick_()) {
    timespec end{};
    clock_gettime(CLOCK_MONOTONIC, &end);
    const int64_t nanoseconds = end.tv_nsec + wait->count();
    end = {end.tv_sec + nanoseconds / std::nano::den, nanoseconds % std::nano::den};
    if (sem_clockwait(&self.stop_, CLOCK_MONOTONIC, &end) == 0) break;
  }
  return nullptr;
}

}  // namespace aliquot::internal
