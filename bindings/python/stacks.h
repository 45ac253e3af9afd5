// The Python stack of a thread that allocates. Reading it neither needs nor takes the GIL.
#pragma once

#include <string>

#include "aliquot/allocator/trace/recorder.h"

namespace aliquot::python {

// Gets ready to read stacks, and leaves out frames from files whose names start with `prefix`.
// Needs the GIL.
void HideFramesFrom(std::string prefix);

// Up to `depth` frames, valid until the thread's next call; none on a thread that Python does not
// know.
Stack CurrentStack(size_t depth);

// The innermost frame outside installed packages, or else the innermost, or null. It stays valid.
const StackFrame* CurrentLine();

}  // namespace aliquot::python
