// Stands between the stages of a step and the caller's sink.
#pragma once

#include <map>
#include <optional>
#include <stop_token>

#include "aliquot/runtime/model.h"
#include "runtime/graph/prepare.h"

namespace aliquot::internal {

// Makes one step of the stages' events. To it, what a stage hands on is no output, but a tensor on
// the heap that lives until the last stage that reads it. Events come from destructors too, so if
// the caller's sink throws, it gets no more of them, and the step is stopped.
class OneStepSink final : public EventSink {
 public:
  OneStepSink(EventSink& sink, const std::stop_token& stop)
      : sink_(sink), relay_(stop, Relay{&stop_}) {}

  std::stop_token stop_token() const { return stop_.get_token(); }
  void BeginStage(bool is_last) { is_last_ = is_last; }

  // A stage lets go of its outputs as it ends, so they are told of again.
  void Carry(ValueId value, std::string_view name, const Tensor& tensor) {
    if (!step_ || tensor.bytes() == 0) return;
    Tell({EventKind::kHold, EventKind::kAllocate}, {.tensor = name,
                                                    .dtype = NameOf(tensor.dtype()),
                                                    .shape = tensor.shape(),
                                                    .address = tensor.raw(),
                                                    .bytes = tensor.bytes()});
    carried_[value] = {.address = tensor.raw(), .bytes = tensor.bytes()};
  }

  void Drop(ValueId value) {
    if (const auto entry = carried_.extract(value)) {
      Tell({EventKind::kRelease, EventKind::kDrop}, entry.mapped());
    }
  }

  // Ends the step, and gives what the caller's sink threw.
  absl::Status Finish() {
    while (!carried_.empty()) Drop(carried_.begin()->first);
    if (step_) Pass({.kind = EventKind::kStepEnd});
    return Annotate(failure_, "the event sink");
  }

  void Record(const Event& event) override {
    if (event.kind == EventKind::kStepEnd || (event.kind == EventKind::kStepBegin && step_)) return;
    if (!step_) step_ = event.step;
    Pass(event);
  }

 private:
  struct Relay {
    void operator()() const { to->request_stop(); }
    std::stop_source* to;
  };

  void Tell(std::initializer_list<EventKind> kinds, Event event) {
    for (const EventKind kind : kinds) {
      event.kind = kind;
      Pass(event);
    }
  }

  void Pass(Event event) {
    if (!failure_.ok()) return;
    event.step = *step_;
    if (!is_last_ && event.place == Place::kOutput) event.place = Place::kHeap;
    try {
      failure_ = Catching([&] { return sink_.Record(event), absl::OkStatus(); });
    } catch (...) {
      failure_ = absl::InternalError("it threw an exception");
    }
    if (!failure_.ok()) stop_.request_stop();
  }

  EventSink& sink_;
  std::stop_source stop_;
  const std::stop_callback<Relay> relay_;
  absl::Status failure_;
  std::optional<int64_t> step_;
  bool is_last_ = false;
  std::map<ValueId, Event> carried_;
};

}  // namespace aliquot::internal
