#include "ops/tensorflow/pooling_sequence.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace aliquot::ops {
namespace {

uint32_t Low(uint64_t word) { return static_cast<uint32_t>(word); }
uint32_t High(uint64_t word) { return static_cast<uint32_t>(word >> 32); }

}  // namespace

uint32_t PoolingSequences::Number(uint64_t index) const {
  const uint64_t block = block_ + index / 4;
  std::array words = {Low(block), High(block), Low(seed2_), High(seed2_)};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
    words = {High(second) ^ words[1] ^ (Low(seed_) + round * 0x9E3779B9), Low(second),
             High(first) ^ words[3] ^ (High(seed_) + round * 0xBB67AE85), Low(first)};
  }
  return words[index % 4];
}

void PoolingSequences::Draw(int64_t extent, std::span<int64_t> cuts) {
  const int64_t cells = std::ssize(cuts) - 1;
  const int64_t narrow = extent / cells;
  cuts[0] = 0;
  if (pseudo_random_) {
    // Evenly spaced, with one random shift that keeps the outer cells within one of the others.
    const double ratio = static_cast<double>(extent) / cells;
    const double most =
        std::min((narrow + 2) / ratio - 1, (extent + 1 - narrow) / ratio - (cells - 1));
    const uint64_t bits = (uint64_t{Number(0) & 0xFFFFF} << 32) | Number(1);
    const double shift = std::ldexp(static_cast<double>(bits), -52) * most;
    for (int64_t i = 1; i < cells; ++i) {
      cuts[i] = static_cast<int64_t>(std::ceil(ratio * (i + shift))) - 1;
    }
    cuts[cells] = extent;
    block_ += 1;
    return;
  }
  // The narrow and the wide cells, shuffled.
  const std::span<int64_t> widths = cuts.subspan(1);
  for (int64_t i = 0; i < cells; ++i) widths[i] = narrow + (i < extent % cells ? 1 : 0);
  for (int64_t i = 0; i + 1 < cells; ++i) std::swap(widths[i], widths[i + Number(i) % (cells - i)]);
  std::partial_sum(cuts.begin(), cuts.end(), cuts.begin());
  block_ += (cells + 3) / 4;
}

}  // namespace aliquot::ops
