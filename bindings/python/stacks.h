// The Python stack of a thread that allocates.
#pragma once

#include <string>

#include "aliquot/allocator/trace/recorder.h"

namespace aliquot::python {

// Frames from files whose names start with this are left out. Needs the GIL.
void HideFramesFrom(std::string prefix);

// Up to `depth` frames, valid until the thread's next call; none on a thread that Python does not
// know. It takes the GIL if the thread does not hold it, as PyTorch's own recorder does.
Stack CurrentStack(size_t depth);

}  // namespace aliquot::python
