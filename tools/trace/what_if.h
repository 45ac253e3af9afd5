// What the peak would have been, had some bytes not been live.
#pragma once

#include <vector>

#include "tools/trace/replay.h"

namespace aliquot::tools::trace {

// Bytes of one block that need not have been live in [from, to).
struct Spare {
  Tick born = 0;  // Tells the block.
  Tick from = 0;
  Tick to = 0;
  uint64_t bytes = 0;
};

// Remembers the live bytes after each allocation. Of a long trace it keeps only the parts round the
// peak and at the end, which in a loop stand for the rest.
class WhatIf {
 public:
  // True if it has just forgotten a part.
  bool Add(Tick tick, uint64_t live);

  // Whether it still knows any moment of the span.
  bool Covers(const Spare& spare) const;

  // How far the peak falls without all of these. A block that is named twice counts once.
  // `extras` are live instead in their spans.
  uint64_t Saving(std::vector<Spare> spares, const std::vector<Spare>& extras = {}) const;

 private:
  struct Point {
    Tick tick = 0;
    uint64_t live = 0;
  };

  size_t FirstFrom(Tick tick) const;

  std::vector<Point> points_;
};

}  // namespace aliquot::tools::trace
