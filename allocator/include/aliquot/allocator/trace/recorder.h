// Writes events to a trace file, for `aliquot trace` to read.
//
//   ALIQUOT_ASSIGN_OR_RETURN(auto recorder, TraceRecorder::Open("run.trace"));
//   RecordingAllocator allocator(DefaultAllocator(), *recorder);
//   for (...) {
//     recorder->MarkStep();
//     Train(allocator);
//   }
//   return recorder->Close();
//
// To record a model, give the recorder as `RunOptions::events`. Do not also wrap that model's
// allocator: its arena would then be both one block and the tensors inside it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <absl/status/statusor.h>

#include "aliquot/allocator/abseil.h"
#include "aliquot/allocator/allocator.h"
#include "aliquot/allocator/events.h"

namespace aliquot {

namespace internal::trace {
struct RecorderAccess;
}

struct StackFrame {
  std::string_view file;
  std::string_view function;
  int line = 0;
};

// Innermost call first. A trace keeps the innermost 256.
using Stack = std::span<const StackFrame>;

// Thread-safe, and bounded in memory. Recording never fails the program: after an error, such as a
// full disk, events are dropped and Close() reports it. A forked child that records gets a file of
// its own, named with its process id: `run.trace` becomes `run.1234.trace`.
class TraceRecorder final : public EventSink {
 public:
  // Creates or replaces the file.
  static absl::StatusOr<std::unique_ptr<TraceRecorder>> Open(const std::string& path);

  // Closes the trace, ignoring any error.
  ~TraceRecorder() override;

  void Record(const Event& event) override { Record(event, {}); }
  void Record(const Event& event, Stack stack);

  // For a program without steps of its own: ends the current step, if any, and begins the next,
  // counting from 0. Events that name no step belong to it.
  void MarkStep();

  // Finishes the file and returns the first error that writing met. Later events are ignored.
  absl::Status Close();

 private:
  friend struct internal::trace::RecorderAccess;
  class State;

  explicit TraceRecorder(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

// Records the blocks of `upstream`, its failures, and how much it holds by its own Stats(). Use one
// adaptor for each upstream, or what that holds is counted twice. Both must outlive the adaptor.
class RecordingAllocator final : public Allocator {
 public:
  // Gives the stack of the calling thread, which must stay valid until that thread's next call. It
  // runs inside Allocate(), with no lock held.
  using StackSource = std::function<Stack()>;

  RecordingAllocator(Allocator& upstream, TraceRecorder& recorder, StackSource stacks = nullptr)
      : upstream_(upstream), recorder_(recorder), stacks_(std::move(stacks)) {}

  [[nodiscard]] void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override;
  AllocatorStats Stats() const override { return upstream_.Stats(); }
  size_t Trim() override;
  DeviceAccess* device_access() const override { return upstream_.device_access(); }

 private:
  friend struct internal::trace::RecorderAccess;

  void RecordHeld();

  Allocator& upstream_;
  TraceRecorder& recorder_;
  StackSource stacks_;
  std::atomic<size_t> held_ = 0;  // As last recorded.
};

}  // namespace aliquot
