// The demo's networks, with seeded weights. Each function throws std::bad_alloc without memory.
#pragma once

#include "aliquot/runtime/graph.h"

namespace aliquot::tools::demo {

// A transformer that reads "tokens", of the shape [1, count, kDecoderWidth]. Its first output is
// the last token's. Its other inputs and outputs are the cache before and after, in one order.
inline constexpr int64_t kDecoderWidth = 256;
Graph Decoder();

// These two read "image", which has three channels.
Graph Denoiser(const Shape& image);
Graph DenseNet121(const Shape& image);

Tensor SeededFloats(Shape shape, uint64_t seed, double scale = 1);

}  // namespace aliquot::tools::demo
