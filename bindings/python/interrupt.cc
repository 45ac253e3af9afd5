#include "bindings/python/interrupt.h"

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <thread>

namespace aliquot::python {
namespace {

std::atomic<pthread_t> main_thread;

// Only the main thread writes these two. The signal may be handled on any.
struct sigaction displaced_action;
std::atomic<std::stop_source*> relayed_to = nullptr;
std::atomic<int> running_relays = 0;

bool IsHandled(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

// Python's handler goes first, so that its note is there when the attempt has stopped.
void RelayInterrupt(int signal, siginfo_t* about, void* context) {
  ++running_relays;
  if ((displaced_action.sa_flags & SA_SIGINFO) != 0) {
    displaced_action.sa_sigaction(signal, about, context);
  } else if (IsHandled(displaced_action)) {
    displaced_action.sa_handler(signal);
  }
  if (std::stop_source* source = relayed_to) source->request_stop();
  --running_relays;
}

// As in Python, the thread that forks is the child's main thread. The step of another is gone.
void ResetInChild() {
  main_thread = pthread_self();
  running_relays = 0;
  if (relayed_to.exchange(nullptr) != nullptr) sigaction(SIGINT, &displaced_action, nullptr);
}

}  // namespace

void FindMainThread() {
  const Object threading = Own(PyImport_ImportModule("threading"));
  const Object thread = Own(PyObject_CallMethod(threading.get(), "main_thread", nullptr));
  main_thread = PyLong_AsUnsignedLong(Own(PyObject_GetAttrString(thread.get(), "ident")).get());
  pthread_atfork(nullptr, nullptr, ResetInChild);
}

InterruptRelay::InterruptRelay(std::stop_source& source) {
  if (pthread_equal(pthread_self(), main_thread) == 0) return;
  struct sigaction relay = {};
  relay.sa_sigaction = RelayInterrupt;
  relay.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGINT, &relay, &displaced_action);
  is_relaying_ = IsHandled(displaced_action);
  if (is_relaying_) {
    relayed_to = &source;
  } else {
    sigaction(SIGINT, &displaced_action, nullptr);
  }
}

InterruptRelay::~InterruptRelay() {
  if (!is_relaying_) return;
  sigaction(SIGINT, &displaced_action, nullptr);
  relayed_to = nullptr;
  while (running_relays > 0) std::this_thread::yield();
}

}  // namespace aliquot::python
