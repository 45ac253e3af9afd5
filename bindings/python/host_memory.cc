#include "bindings/python/host_memory.h"

#include "aliquot/allocator/status.h"
#include "bindings/python/check/checker.h"
#include "bindings/python/job_tally.h"
#include "bindings/python/stacks.h"

namespace aliquot::python {
namespace {

constexpr size_t kTracedFrames = 256;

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
  if (trace) {
    ALIQUOT_ASSIGN_OR_RETURN(next->recorder, TraceRecorder::Open(*trace));
  }
  if (check) next->outermost = &StartChecks(*next->outermost);
  if (trace) {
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
  ending.faults = FinishChecks();
  last.outermost->Trim();
  TallyStats(last.outermost->Stats());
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
