// The random cuts of fractional pooling.
#pragma once

#include <cstdint>
#include <span>

namespace aliquot::ops {

// Draws the cuts that TensorFlow draws from the same seeds. Its generator is Philox 4x32-10
// (Salmon, Moraes, Dror and Shaw, 2011).
class PoolingSequences {
 public:
  PoolingSequences(uint64_t seed, uint64_t seed2, bool pseudo_random)
      : seed_(seed), seed2_(seed2), pseudo_random_(pseudo_random) {}

  // Fills `cuts` with rising numbers from 0 to `extent`. It has from 2 to `extent + 1` elements.
  void Draw(int64_t extent, std::span<int64_t> cuts);

 private:
  // The `index`th number from the start of the current block on.
  uint32_t Number(uint64_t index) const;

  uint64_t seed_;
  uint64_t seed2_;
  bool pseudo_random_;
  uint64_t block_ = 0;
};

}  // namespace aliquot::ops
