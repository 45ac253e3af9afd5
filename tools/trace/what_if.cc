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

uint64_t WhatIf::Saving(std::vector<Spare> spares, const std::vector<Spare>& extras) const {
  std::ranges::sort(spares, {}, [](const Spare& spare) {
    return std::pair(
        spare.born, -static_cast<double>(spare.bytes) * static_cast<double>(spare.to - spare.from));
  });
  std::vector<int64_t> changes(points_.size() + 1);
  const auto change = [&](const Spare& span, int64_t sign) {
    changes[FirstFrom(span.from)] += sign * static_cast<int64_t>(span.bytes);
    changes[FirstFrom(span.to)] -= sign * static_cast<int64_t>(span.bytes);
  };
  for (size_t i = 0; i < spares.size(); ++i) {
    if (i == 0 || spares[i].born != spares[i - 1].born) change(spares[i], -1);
  }
  for (const Spare& extra : extras) change(extra, 1);
  int64_t changed = 0, before = 0, after = 0;
  for (size_t i = 0; i < points_.size(); ++i) {
    const auto live = static_cast<int64_t>(points_[i].live);
    before = std::max(before, live);
    after = std::max(after, live + (changed += changes[i]));
  }
  return std::max<int64_t>(before - after, 0);
}

}  // namespace aliquot::tools::trace
