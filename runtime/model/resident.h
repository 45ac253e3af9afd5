// This process's memory, as the system sees it.
#pragma once

#include <cstddef>

namespace aliquot::internal {

// The most that has been resident since the program began. Thread-safe, and cheap enough for every
// step.
size_t PeakResidentBytes();

// Gives back the holes that parsing, folding and planning leave, which no size would count.
void ReleaseHoles();

}  // namespace aliquot::internal
