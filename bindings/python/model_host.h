// What an installation gives the models that are made under it. It passes from `_core` to
// `_runtime`.
#pragma once

#include "aliquot/allocator/allocator.h"
#include "aliquot/allocator/events.h"

namespace aliquot::python {

// It and all that it points to live as long as the process.
struct ModelHost {
  static constexpr char kCapsule[] = "aliquot.ModelHost";

  Allocator* allocator = nullptr;
  // These two are null without a trace, which shows an arena as the tensors in it.
  Allocator* arenas = nullptr;
  EventSink* events = nullptr;
};

}  // namespace aliquot::python
