// Cuts a problem into parts that can be planned apart.
#pragma once

#include <cstdint>
#include <vector>

#include "allocator/plan/problem.h"

namespace aliquot::internal {

struct Part {
  Problem problem;
  std::vector<int> items;  // The index in the whole of each of its items.
  int64_t base = 0;        // Where its offset 0 is.
};

// The lowest plans of the parts make a lowest plan of the whole. Cuts fall where nothing is live on
// both sides; and a rectangle that lives through a whole part goes to its bottom, which may allow
// more cuts. Such rectangles are in no part, and their entries in `offsets` are set. Takes the
// items out of `whole`.
std::vector<Part> CutIntoParts(Problem& whole, Offsets& offsets);

}  // namespace aliquot::internal
