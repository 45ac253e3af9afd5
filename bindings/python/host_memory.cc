#include "bindings/python/host_memory.h"

#include <cstdlib>

#include "aliquot/allocator/status.h"
#include "allocator/guard/poison.h"
#include "bindings/python/check/checker.h"
#include "bindings/python/job_tally.h"

namespace aliquot::python {

HostMemory& HostMemory::Get() {
  static auto* const memory = new HostMemory;
  return *memory;
}

Allocator& HostMemory::InstalledOrDefault() const {
  Allocator* allocator = installed();
  return allocator != nullptr ? *allocator : DefaultAllocator();
}

bool HostMemory::AllocateInFull(size_t bytes, size_t alignment, internal::Wish wish, void** block) {
  internal::HostArena* arena = direct_.load(std::memory_order_acquire);
  if (arena == nullptr) return AllocateThroughAdaptors(bytes, alignment, wish, block);
  *block = arena->Malloc(bytes, alignment, wish);
  if (is_job_worker) TallyAllocation(*arena, bytes, *block == nullptr);
  return true;
}

bool HostMemory::FreeInFull(void* block) {
  return internal::HostArena::Free(block) || table_.Free(block);
}

bool HostMemory::AllocateThroughAdaptors(size_t bytes, size_t alignment, internal::Wish wish,
                                         void** block) {
  Allocator* allocator = installed();
  // An installation that is beginning or ending has no adaptors for its blocks to be known by.
  if (allocator == nullptr || dynamic_cast<internal::HostArena*>(allocator) != nullptr)
    return false;
  const bool refilled = checking_;  // By the guard, whatever the arena put there.
  const internal::HostArena::WishScope scope(refilled ? internal::Wish::kNone : wish);
  *block = table_.Allocate(*allocator, bytes, alignment);
  if (refilled && wish == internal::Wish::kZeros && *block != nullptr) {
    internal::ZeroLazily(*block, bytes);
    internal::Reveal(*block, bytes);
  }
  if (is_job_worker) TallyAllocation(*allocator, bytes, *block == nullptr);
  return true;
}

void* HostMemory::AllocateEvenIfUninstalled(size_t bytes) {
  void* block = nullptr;
  if (Allocate(bytes, kAlignment, internal::Wish::kNone, &block)) return block;
  return table_.Allocate(DefaultAllocator(), bytes);
}

void* HostMemory::Reallocate(void* block, size_t bytes) {
  return internal::HostArena::Owns(block) ? internal::HostArena::Reallocate(block, bytes)
                                          : table_.Reallocate(block, bytes);
}

std::shared_ptr<const void> HostMemory::Charge(const void* pages, size_t bytes) {
  if (installed() == nullptr) return {std::shared_ptr<void>(), pages};
  Installation* const now = installations_.back().get();
  const bool fits = now->arena->Charge(bytes);
  if (is_job_worker) TallyAllocation(*now->outermost, bytes, !fits);
  if (now->tracer) now->tracer->Mapped(fits ? pages : nullptr, bytes);
  if (!fits) return nullptr;
  return {pages, [now, bytes](const void* gone) {
            now->arena->Discharge(bytes);
            if (now->tracer) now->tracer->Unmapped(gone, bytes);
          }};
}

absl::Status HostMemory::Install(size_t limit, const std::optional<std::string>& trace,
                                 bool check) {
  const char* huge_pages = std::getenv("NUMPY_MADVISE_HUGEPAGE");
  const internal::ArenaSettings settings{
      .limit = limit,
      .frugal = true,
      .huge_pages = huge_pages == nullptr || std::string_view(huge_pages) != "0",
      .all_blocks_are_written = check,
      .in_size_map = !trace && !check};
  auto next = std::make_unique<Installation>();
  next->outermost = next->arena = &arenas_.try_emplace(settings, settings).first->second;
  if (trace) {
    ALIQUOT_ASSIGN_OR_RETURN(next->recorder, TraceRecorder::Open(*trace));
  }
  if (check) next->outermost = &StartChecks(*next->outermost);
  if (trace) {
    Tracer& tracer = next->tracer.emplace(*next->outermost, *next->recorder);
    ModelTracer& for_models = next->model_tracer.emplace(*next->outermost, tracer);
    next->for_models = {.arenas = &for_models, .events = &for_models};
    next->outermost = &tracer;
  }
  next->for_models.allocator = next->outermost;
  next->arena->RestartStats();
  checking_ = check;
  sees_every_block_ = limit != SIZE_MAX || trace || check;
  if (settings.in_size_map) direct_ = next->arena;
  installed_ = installations_.emplace_back(std::move(next))->outermost;
  return absl::OkStatus();
}

HostMemory::Ending HostMemory::Uninstall() {
  Ending ending;
  direct_ = nullptr;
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

void HostMemory::RestartStats() {
  if (installed() != nullptr) installations_.back()->arena->RestartStats();
}

size_t HostMemory::Trim() {
  size_t bytes = InstalledOrDefault().Trim();
  for (auto& [settings, arena] : arenas_) bytes += arena.Trim();
  return bytes;
}

void HostMemory::MarkStep() {
  if (installed() != nullptr && installations_.back()->tracer) {
    installations_.back()->tracer->MarkStep();
  }
}

}  // namespace aliquot::python
