// What a trace can say beyond an Event, for the observers of a host such as PyTorch.
#pragma once

#include <string_view>

#include "aliquot/allocator/trace/recorder.h"
#include "allocator/trace/format.h"

namespace aliquot::internal::trace {

// The views need last only for the call that is given them.
struct Entry {
  Tag tag = Tag::kNone;
  Event event;  // The tag stands for its kind.
  Stack stack;
  std::string_view module;
  Role role = Role::kUnknown;
  Pass pass = Pass::kNone;
};

// The part of the recorder that is not public. It is as thread-safe as the rest.
struct RecorderAccess {
  static void Record(TraceRecorder& recorder, const Entry& entry);

  // From now on nothing is buffered, for a process that may end without closing its trace.
  static void WriteThrough(TraceRecorder& recorder);

  // As the adaptor's own methods. They fill in the tag and the range.
  static void* Allocate(RecordingAllocator& adaptor, size_t bytes, size_t alignment, Entry entry);
  static void Deallocate(RecordingAllocator& adaptor, void* block, size_t bytes, size_t alignment,
                         Entry entry);
  static void RecordHeld(RecordingAllocator& adaptor) { adaptor.RecordHeld(); }
};

}  // namespace aliquot::internal::trace
