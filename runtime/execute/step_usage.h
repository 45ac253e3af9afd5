// Counts the bytes that one step holds and covers, as its storages report them.
#pragma once

#include <optional>

#include "allocator/system/mutex.h"
#include "scoped/storage.h"

namespace aliquot::internal {

// Thread-safe, and may outlive the step, since a kernel may keep a tensor and drop it anywhere.
class StepUsage final : public StorageObserver {
 public:
  struct Counts {
    size_t live = 0;
    size_t peak_live = 0;
    size_t unplanned = 0;
    size_t peak_unplanned = 0;
  };

  // From now on, events go to `sink`, if not null, with the step and node of `context`.
  void Report(EventSink* sink, const Event& context) {
    const Lock lock(mutex_);
    sink_ = sink;
    context_ = context;
  }

  // Names the tensor that the next bytes are allocated for.
  void Expect(const Event& allocation) {
    const Lock lock(mutex_);
    expected_ = allocation;
  }

  // A nested step had this much from the heap at its peak.
  void AddNestedPeak(size_t unplanned) {
    const Lock lock(mutex_);
    counts_.peak_unplanned = std::max(counts_.peak_unplanned, counts_.unplanned + unplanned);
    counts_.peak_live = std::max(counts_.peak_live, counts_.live + unplanned);
  }

  Counts counts() {
    const Lock lock(mutex_);
    return counts_;
  }

  void Held(const Storage& storage) override {
    const Lock lock(mutex_);
    if (storage.place() == Place::kHeap) counts_.unplanned += storage.bytes();
    counts_.peak_unplanned = std::max(counts_.peak_unplanned, counts_.unplanned);
    if (sink_ != nullptr)
      Emit(context_, EventKind::kHold, storage, storage.data(), storage.bytes());
  }

  void Dropped(const Storage& storage) override {
    const Lock lock(mutex_);
    if (storage.place() == Place::kHeap) counts_.unplanned -= storage.bytes();
    if (sink_ != nullptr)
      Emit(context_, EventKind::kDrop, storage, storage.data(), storage.bytes());
  }

  void Occupied(const Storage& storage, const std::byte* data, size_t bytes) override {
    const Lock lock(mutex_);
    if (storage.place() != Place::kOutput) counts_.live += bytes;
    counts_.peak_live = std::max(counts_.peak_live, counts_.live);
    if (sink_ == nullptr) return;
    Emit(std::exchange(expected_, std::nullopt).value_or(context_), EventKind::kAllocate, storage,
         data, bytes);
  }

  void Vacated(const Storage& storage, const std::byte* data, size_t bytes) override {
    const Lock lock(mutex_);
    if (storage.place() != Place::kOutput) counts_.live -= bytes;
    if (sink_ != nullptr) Emit(context_, EventKind::kRelease, storage, data, bytes);
  }

 private:
  void Emit(Event event, EventKind kind, const Storage& storage, const std::byte* data,
            size_t bytes) ALIQUOT_REQUIRES(mutex_) {
    event.kind = kind;
    event.address = data;
    event.bytes = bytes;
    event.place = storage.place();
    sink_->Record(event);
  }

  Mutex mutex_;
  Counts counts_ ALIQUOT_GUARDED_BY(mutex_);
  EventSink* sink_ ALIQUOT_GUARDED_BY(mutex_) = nullptr;
  Event context_ ALIQUOT_GUARDED_BY(mutex_);
  std::optional<Event> expected_ ALIQUOT_GUARDED_BY(mutex_);
};

}  // namespace aliquot::internal
