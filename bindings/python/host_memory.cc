#include "bindings/python/host_memory.h"

#include <cstdio>

#include "aliquot/allocator/status.h"
#include "bindings/python/job_tally.h"
#include "bindings/python/stacks.h"

namespace aliquot::python {
namespace {

constexpr size_t kTracedFrames = 256;

// The innermost line outside installed packages, since `np.ones` is of no help to anyone.
std::string AllocatingLine() {
  const Stack stack = CurrentStack(kTracedFrames);
  if (stack.empty()) return "";
  auto frame = std::ranges::find_if(stack, [](const StackFrame& candidate) {
    return candidate.file.find("-packages/") == std::string_view::npos;
  });
  if (frame == stack.end()) frame = stack.begin();
  return Text(frame->file, ":", frame->line);
}

void ReportGuardFault(const GuardFault& fault) {
  std::fputs(Text("aliquot: ", fault, '\n').c_str(), stderr);
  TallyFault();
}

}  // namespace

HostMemory& HostMemory::Get() {
  static auto* const memory = new HostMemory;
  return *memory;
}

Allocator& HostMemory::InstalledOrDefault() const {
  Allocator* allocator = installed();
  return allocator != nullptr ? *allocator : DefaultAllocator();
}

absl::Status HostMemory::Install(const ArenaOptions& options,
                                 const std::optional<std::string>& trace, bool check) {
  auto next = std::make_unique<Installation>();
  next->outermost = &arenas_.try_emplace(options.limit, options).first->second;
  if (check) {
    next->outermost =
        &next->guard.emplace(*next->outermost, GuardOptions{.report_leaks = false,
                                                            .origin = AllocatingLine,
                                                            .on_fault = ReportGuardFault});
  }
  if (trace) {
    ALIQUOT_ASSIGN_OR_RETURN(next->recorder, TraceRecorder::Open(*trace));
    next->outermost = &next->recording.emplace(*next->outermost, *next->recorder,
                                               [] { return CurrentStack(kTracedFrames); });
  }
  installed_ = installations_.emplace_back(std::move(next))->outermost;
  return absl::OkStatus();
}

HostMemory::Ending HostMemory::Uninstall() {
  Ending ending;
  if (installed_.exchange(nullptr) == nullptr) return ending;
  Installation& last = *installations_.back();
  if (last.recorder) ending.trace = last.recorder->Close();
  if (last.guard) last.guard->Verify();
  last.outermost->Trim();
  TallyStats(last.outermost->Stats());
  if (last.guard) ending.faults = last.guard->fault_count();
  return ending;
}

AllocatorStats HostMemory::Stats() const {
  return installations_.empty() ? AllocatorStats{} : installations_.back()->outermost->Stats();
}

size_t HostMemory::Trim() {
  size_t bytes = InstalledOrDefault().Trim();
  for (auto& [limit, arena] : arenas_) bytes += arena.Trim();
  return bytes;
}

void HostMemory::MarkStep() {
  if (installed() != nullptr && installations_.back()->recorder) {
    installations_.back()->recorder->MarkStep();
  }
}

}  // namespace aliquot::python
