// Puts the tensors of models, with their names, in the trace of a Python process.
#pragma once

#include "bindings/python/tracing/activity.h"
#include "bindings/python/tracing/tracer.h"

namespace aliquot::python {

// As an allocator it gives arenas, which are held but are no blocks of the trace. As the sink of
// the steps it records the tensors in them. Thread-safe. The tracer must outlive it.
class ModelTracer final : public Allocator, public EventSink {
 public:
  ModelTracer(Allocator& upstream, Tracer& tracer) : upstream_(upstream), tracer_(tracer) {}

  [[nodiscard]] void* Allocate(size_t bytes, size_t alignment) override {
    void* const block = upstream_.Allocate(bytes, alignment);
    block != nullptr ? tracer_.RecordHeld() : tracer_.Mapped(nullptr, bytes);
    return block;
  }
  void Deallocate(void* block, size_t bytes, size_t alignment) override {
    upstream_.Deallocate(block, bytes, alignment);
    tracer_.RecordHeld();
  }
  AllocatorStats Stats() const override { return upstream_.Stats(); }
  size_t Trim() override { return tracer_.Trim(); }

  void Record(const Event& event) override {
    namespace trace = internal::trace;
    const bool is_change = event.kind == EventKind::kAllocate || event.kind == EventKind::kRelease;
    if (!is_change || event.place == Place::kReadOnly) return;
    trace::Entry entry{.tag = trace::TagOf(event.kind)};
    if (event.place != Place::kArena) {  // The tracer has the block already.
      if (event.kind == EventKind::kRelease || event.tensor.empty()) return;
      entry.tag = trace::Tag::kDescribe;
    } else if (event.kind == EventKind::kAllocate) {
      entry.stack = Activity::OfThisThread().NewEntry().stack;
    }
    entry.event = event;
    entry.event.step = -1;
    entry.event.place = Place::kHeap;
    tracer_.Record(entry);
  }

 private:
  Allocator& upstream_;
  Tracer& tracer_;
};

}  // namespace aliquot::python
