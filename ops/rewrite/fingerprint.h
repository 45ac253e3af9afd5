// A hash that is the same in every process, unlike Abseil's, so that ranks can compare theirs.
#pragma once

#include <cstdint>

#include <absl/types/span.h>

namespace aliquot::internal {

class Fingerprint {
 public:
  void Add(absl::Span<const int64_t> words) {
    for (const int64_t word : words) Mix(word);
    Mix(words.size());
  }
  uint64_t value() const { return value_; }

 private:
  void Mix(uint64_t word) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    value_ = (value_ + word + 1) * kGoldenRatio;
    value_ ^= value_ >> 29;
  }

  uint64_t value_ = 0;
};

}  // namespace aliquot::internal
