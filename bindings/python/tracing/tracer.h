// The allocator of a traced Python process. It records each block with what its thread is doing,
// and with what the observers of the hosts later learn of it.
#pragma once

#include <atomic>
#include <span>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "allocator/system/fork_safe_mutex.h"
#include "allocator/trace/entry.h"

namespace aliquot::python {

// A parameter, a gradient or some state, as Python sees it.
struct NamedTensor {
  const void* block = nullptr;  // Of its storage.
  const void* address = nullptr;
  size_t bytes = 0;
  internal::trace::Role role{};
  std::string_view name;
  std::string_view module;
  std::string_view dtype;
  std::vector<int64_t> shape;
};

// Thread-safe but where it says otherwise, and it never takes the GIL. It must not be destroyed:
// observers may call the latest one at any time.
class Tracer final : public Allocator {
 public:
  // Both must outlive it.
  Tracer(Allocator& upstream, TraceRecorder& recorder);

  // Null until a process has traced.
  static Tracer* Latest() { return latest_.load(std::memory_order_acquire); }

  [[nodiscard]] void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override;
  AllocatorStats Stats() const override { return recording_.Stats(); }
  size_t Trim() override { return recording_.Trim(); }

  // Records pages that did not come from Allocate as a block. Null pages were refused.
  void Mapped(const void* pages, size_t bytes);
  void Unmapped(const void* pages, size_t bytes);

  void Record(const internal::trace::Entry& entry);
  // Notes what the upstream allocator holds now.
  void RecordHeld() { internal::trace::RecorderAccess::RecordHeld(recording_); }
  void WriteThrough();

  // Says that only views of `viewed_bytes`, the first made at `line`, hold the block.
  void Pin(const void* block, size_t viewed_bytes, const StackFrame* line);

  // A step begins with the first forward pass after an optimizer's step. So the first iteration is
  // step 0, several optimizers share a step, and no empty step follows the last.
  void MarkStep();
  void BeginStepIfDue();
  void BeginOptimizer(uintptr_t optimizer);
  void EndOptimizer() { step_is_due_ = true; }

  // `tensors` are all that `owner` holds now. Those outside the allocator count as live until no
  // owner lists them. Needs the GIL.
  void Name(uintptr_t owner, std::span<const NamedTensor> tensors);

  // Whether each of these starts a block, or lies outside, and has been named. Needs the GIL.
  bool AreNamed(std::span<const void* const> addresses);

 private:
  struct OutsideBlock {
    size_t bytes = 0;
    Place place{};
    size_t owners = 0;
  };

  enum class Naming : uint8_t { kOutside, kNew, kKnown };
  Naming NoteName(const NamedTensor& tensor);

  static inline std::atomic<Tracer*> latest_ = nullptr;

  TraceRecorder& recorder_;
  RecordingAllocator recording_;
  std::atomic<bool> step_is_due_ = true;
  std::atomic<uintptr_t> first_optimizer_ = 0;  // Of the current step.

  internal::ForkSafeMutex mutex_;
  // The live blocks, each with the tensors in it that have been named.
  absl::flat_hash_map<const void*, absl::flat_hash_set<const void*>> blocks_
      ALIQUOT_GUARDED_BY(mutex_);

  // The GIL guards these two.
  absl::flat_hash_map<const void*, OutsideBlock> outside_;
  absl::flat_hash_map<uintptr_t, std::vector<const void*>> outside_by_owner_;
};

}  // namespace aliquot::python
