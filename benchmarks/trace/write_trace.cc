// Records a training loop of ten million events, and says what each event cost. The loop keeps
// 2,000 activations of mixed sizes, frees them in reverse, and leaks a block in each step.
//
//   write_trace FILE [EVENTS]
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include <absl/strings/numbers.h>

#include "aliquot/allocator/trace/recorder.h"

namespace {

using aliquot::EventKind;

constexpr int kActivations = 2000;
constexpr int kStackDepth = 12;

struct Activation {
  uintptr_t address = 0;
  size_t bytes = 0;
  std::vector<aliquot::StackFrame> stack;
};

Activation At(uintptr_t address, size_t bytes, int line) {
  std::vector<aliquot::StackFrame> stack(kStackDepth, {"/site-packages/nn/module.py", "call", 1});
  stack[1] = {"train.py", "forward", line};
  return {address, bytes, stack};
}

int64_t RecordLoop(aliquot::TraceRecorder& recorder, int64_t events) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): every run records the same loop.
  std::mt19937 random(1);
  std::vector<Activation> activations;
  uintptr_t top = uintptr_t{1} << 40;
  for (int i = 0; i < kActivations; ++i) {
    activations.push_back(At(top, size_t{64} << random() % 16, i % 200));
    top += activations.back().bytes;
  }
  std::ranges::shuffle(activations, random);
  int64_t recorded = 0;
  const auto record = [&](EventKind kind, const Activation& block) {
    recorder.Record(
        {.kind = kind, .address = reinterpret_cast<void*>(block.address), .bytes = block.bytes},
        kind == EventKind::kAllocate ? block.stack : aliquot::Stack());
    ++recorded;
  };
  for (; recorded < events; top += 64) {
    recorder.MarkStep();
    for (int i = 0; i < kActivations; ++i) record(EventKind::kAllocate, activations[i]);
    record(EventKind::kAllocate, At(top, 64, 999));
    for (int i = kActivations; i-- > 0;) record(EventKind::kRelease, activations[i]);
  }
  return recorded;
}

int Fail(const absl::Status& status) {
  std::cerr << status.message() << '\n';
  return 2;
}

}  // namespace

int main(int argc, char** argv) {
  int64_t events = 10'000'000;
  if (argc < 2 || (argc > 2 && !absl::SimpleAtoi(argv[2], &events))) {
    return Fail(absl::InvalidArgumentError("usage: write_trace FILE [EVENTS]"));
  }
  const auto recorder = aliquot::TraceRecorder::Open(argv[1]);
  if (!recorder.ok()) return Fail(recorder.status());
  const auto start = std::chrono::steady_clock::now();
  events = RecordLoop(**recorder, events);
  if (const absl::Status status = (*recorder)->Close(); !status.ok()) return Fail(status);
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
  std::cout << events << " events, " << took.count() / events << " ns each\n";
}
