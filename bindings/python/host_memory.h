// The memory that the hooks of a Python process share.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "allocator/arena/block_table.h"
#include "allocator/arena/host_arena.h"
#include "bindings/python/job_tally.h"
#include "bindings/python/model_host.h"
#include "bindings/python/tracing/model_tracer.h"
#include "bindings/python/tracing/tracer.h"

namespace aliquot::python {

// Nothing in it is ever destroyed, so a tensor may outlive its installation and the interpreter.
// The methods before Install may be called from any thread, and the rest need the GIL.
class HostMemory {
 public:
  static HostMemory& Get();

  // Null while aliquot is not installed.
  Allocator* installed() const { return installed_.load(std::memory_order_acquire); }
  Allocator& InstalledOrDefault() const;

  // False while aliquot is not installed. Otherwise sets `block`, to null if there is no memory.
  [[gnu::always_inline]] bool Allocate(size_t bytes, size_t alignment, internal::Wish wish,
                                       void** block) {
    internal::HostArena* arena = direct_.load(std::memory_order_acquire);
    if (arena != nullptr && wish == internal::Wish::kNone && !is_job_worker) {
      *block = arena->MallocCached(bytes, alignment);
      if (*block != nullptr) return true;
    }
    return AllocateInFull(bytes, alignment, wish, block);
  }

  // Whether malloc should give such a block. Never if it would escape a limit, a trace or a check.
  bool LeavesToMalloc(size_t bytes) const {
    return internal::MallocTrimmer::HasHolesFor(bytes) && !sees_every_block_;
  }

  // For a host that has no other allocator to turn to.
  void* AllocateEvenIfUninstalled(size_t bytes);

  // These know the blocks of every installation. A foreign pointer is left alone.
  [[gnu::always_inline]] bool Free(void* block) {
    return internal::HostArena::FreeCached(block) || FreeInFull(block);
  }
  bool Owns(void* block) { return internal::HostArena::Owns(block) || table_.Owns(block); }
  void* Reallocate(void* block, size_t bytes);

  // As GrowingScope::Meter, for the installation of the moment. Needs the GIL, but its result may
  // be dropped on any thread.
  std::shared_ptr<const void> Charge(const void* pages, size_t bytes);

  // Null while aliquot is not installed.
  ModelHost* model_host() {
    return installed() != nullptr ? &installations_.back()->for_models : nullptr;
  }

  absl::Status Install(size_t limit, const std::optional<std::string>& trace, bool check);

  struct Ending {
    size_t faults = 0;
    absl::Status trace;
  };
  Ending Uninstall();

  // Of the current installation, or else of the last.
  AllocatorStats Stats() const;
  void RestartStats();
  size_t Trim();
  void MarkStep();

 private:
  struct Installation {
    internal::HostArena* arena = nullptr;
    Allocator* outermost = nullptr;
    std::unique_ptr<TraceRecorder> recorder;
    std::optional<Tracer> tracer;
    std::optional<ModelTracer> model_tracer;
    ModelHost for_models;
  };

  bool AllocateInFull(size_t bytes, size_t alignment, internal::Wish wish, void** block);
  bool FreeInFull(void* block);
  bool AllocateThroughAdaptors(size_t bytes, size_t alignment, internal::Wish wish, void** block);

  std::atomic<Allocator*> installed_ = nullptr;
  std::atomic<internal::HostArena*> direct_ = nullptr;  // The same, if it is a bare arena.
  std::atomic<bool> checking_ = false;
  std::atomic<bool> sees_every_block_ = false;
  internal::BlockTable table_;  // Of the blocks that did not come from `direct_`.
  std::map<internal::ArenaSettings, internal::HostArena> arenas_;
  std::vector<std::unique_ptr<Installation>> installations_;
};

}  // namespace aliquot::python
