#include "tools/trace/growth.h"

#include <algorithm>

namespace aliquot::tools::trace {
namespace {

constexpr size_t kMaxSamples = 32;

uint64_t BytesIn(const std::vector<uint64_t>& sample, size_t owner) {
  return owner < sample.size() ? sample[owner] : 0;
}

}  // namespace

void Growth::Sample(const std::vector<uint64_t>& live) {
  samples_.push_back(tracks_least_ ? least_ : live);
  least_ = live;
  if (samples_.size() < kMaxSamples) return;
  for (size_t i = 0; i < kMaxSamples / 2; ++i) {
    std::vector<uint64_t> merged = std::move(samples_[2 * i + 1]);
    for (size_t owner = 0; tracks_least_ && owner < merged.size(); ++owner) {
      merged[owner] = std::min(merged[owner], BytesIn(samples_[2 * i], owner));
    }
    samples_[i] = std::move(merged);
  }
  samples_.resize(kMaxSamples / 2);
  stride_ *= 2;
}

std::optional<Growth::Rise> Growth::RiseOf(size_t owner, int least_rises) const {
  if (samples_.empty()) return std::nullopt;
  const uint64_t last = BytesIn(samples_.back(), owner);
  uint64_t kept = last;  // The least from sample `i` on.
  int rises = 0;
  size_t rising_from = 0;
  size_t rising_to = 0;
  for (size_t i = samples_.size() - 1; i-- > 0;) {
    const uint64_t bytes = BytesIn(samples_[i], owner);
    if (bytes >= kept) continue;
    kept = bytes;
    rising_from = i;
    if (rises++ == 0) rising_to = i + 1;
  }
  if (rises < least_rises || 2 * (rising_to - rising_from) < samples_.size()) return std::nullopt;
  return Rise{last - kept, (samples_.size() - 1 - rising_from) * stride_};
}

}  // namespace aliquot::tools::trace
