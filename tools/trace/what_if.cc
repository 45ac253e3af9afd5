#include "tools/trace/what_if.h"

#include <algorithm>

namespace aliquot::tools::trace {

bool WhatIf::Add(Tick tick, uint64_t live) {
  constexpr ptrdiff_t kWindow = 50'000;
  points_.push_back({tick, live});
  if (std::ssize(points_) < 4 * kWindow) return false;
  const ptrdiff_t peak = std::ranges::max_element(points_, {}, &Point::live) - points_.begin();
  const ptrdiff_t kept = std::clamp(peak - kWindow / 2, ptrdiff_t{0}, 2 * kWindow);
  points_.erase(points_.begin() + kept + kWindow, points_.end() - kWindow);
  points_.erase(points_.begin(), points_.begin() + kept);
  return true;
}

size_t WhatIf::FirstFrom(Tick tick) const {
  return std::ranges::lower_bound(points_, tick, {}, &Point::tick) - points_.begin();
}

bool WhatIf::Covers(const Spare& spare) const {
  return FirstFrom(spare.from) < FirstFrom(spare.to);
}

uint64_t WhatIf::Saving(std::vector<Spare> spares) const {
  std::ranges::sort(spares, {}, [](const Spare& spare) {
    return std::pair(
        spare.born, -static_cast<double>(spare.bytes) * static_cast<double>(spare.to - spare.from));
  });
  std::vector<uint64_t> changes(points_.size() + 1);
  for (size_t i = 0; i < spares.size(); ++i) {
    if (i > 0 && spares[i].born == spares[i - 1].born) continue;
    changes[FirstFrom(spares[i].from)] += spares[i].bytes;
    changes[FirstFrom(spares[i].to)] -= spares[i].bytes;
  }
  uint64_t spared = 0;
  uint64_t before = 0;
  uint64_t after = 0;
  for (size_t i = 0; i < points_.size(); ++i) {
    spared += changes[i];
    before = std::max(before, points_[i].live);
    after = std::max(after, points_[i].live - std::min(spared, points_[i].live));
  }
  return before - after;
}

}  // namespace aliquot::tools::trace
