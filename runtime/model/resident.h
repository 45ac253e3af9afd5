// What the system says of this process's memory.
#pragma once

#include <cstddef>

namespace aliquot::internal {

// The most that has been resident since the program began. Thread-safe, and cheap enough for every
// step.
size_t PeakResidentBytes();

}  // namespace aliquot::internal
