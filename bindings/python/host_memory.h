// The memory that the hooks of a Python process share.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "aliquot/allocator/arena.h"
#include "aliquot/allocator/trace/recorder.h"
#include "allocator/arena/heap.h"

namespace aliquot::python {

// Nothing in it is ever destroyed, so a tensor may outlive its installation and the interpreter.
// The first three methods may be called from any thread, and the rest need the GIL.
class HostMemory {
 public:
  static HostMemory& Get();

  // Null while aliquot is not installed.
  Allocator* installed() const { return installed_.load(std::memory_order_acquire); }
  Allocator& InstalledOrDefault() const;

  // Knows the blocks of every installation.
  internal::Heap& heap() { return heap_; }

  absl::Status Install(const ArenaOptions& options, const std::optional<std::string>& trace,
                       bool check);

  struct Ending {
    size_t faults = 0;
    absl::Status trace;
  };
  Ending Uninstall();

  // Of the current installation, or else of the last.
  AllocatorStats Stats() const;
  size_t Trim();
  void MarkStep();

 private:
  struct Installation {
    Allocator* outermost = nullptr;
    std::unique_ptr<TraceRecorder> recorder;
    std::optional<RecordingAllocator> recording;
  };

  std::atomic<Allocator*> installed_ = nullptr;
  internal::Heap heap_;
  std::map<size_t, Arena> arenas_;  // By limit.
  std::vector<std::unique_ptr<Installation>> installations_;
};

}  // namespace aliquot::python
