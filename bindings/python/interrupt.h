// Lets Ctrl-C stop the runtime. Python's own handler only leaves a note for the main thread.
#pragma once

#include <stop_token>

#include "bindings/python/interop.h"

namespace aliquot::python {

// Call it once, before the rest.
void FindMainThread();

// While one lives on Python's main thread, SIGINT also stops `source`, which must outlive it. It
// does nothing on other threads, or if the signal has no handler. It needs no GIL.
class InterruptRelay {
 public:
  explicit InterruptRelay(std::stop_source& source);
  ~InterruptRelay();
  InterruptRelay(const InterruptRelay&) = delete;
  InterruptRelay& operator=(const InterruptRelay&) = delete;

 private:
  bool is_relaying_ = false;
};

// Calls `attempt` without the GIL, with a token that `stop` or Ctrl-C stops, and returns its value
// or raises its error. If the signal's handler raises nothing, the attempt is made again.
template <typename Attempt>
auto Interruptibly(const std::stop_token& stop, Attempt attempt) {
  while (true) {
    std::stop_source source;
    const std::stop_callback pass_on(stop, [&] { source.request_stop(); });
    auto result = WithoutGil([&] {
      const InterruptRelay relay(source);
      return attempt(source.get_token());
    });
    if (!absl::IsCancelled(result.status()) || !source.stop_requested() || stop.stop_requested()) {
      return ValueOrRaise(std::move(result));
    }
    if (PyErr_CheckSignals() != 0) throw Raised();
  }
}

}  // namespace aliquot::python
