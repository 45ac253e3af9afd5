// Convolutions of float32 images of any size, on the step's threads. No output depends on the
// threads, or on the other samples and output channels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/simd.h"

namespace aliquot::ops {

// One entry for each spatial axis.
struct Window {
  std::vector<int64_t> kernel, strides, dilations, pads_before, pads_after;
  std::vector<int64_t> output;

  auto operator<=>(const Window&) const = default;
};

struct Convolution {
  // How the operands lie in memory. b is BlockSize().
  enum Form : uint8_t {
    kPlain,       // Plain images of any rank; weights [O, I/groups, k...].
    kTransposed,  // The same; weights [I, O/groups, k...].
    kBlocked,     // Blocked images; weights [O/b, I/groups/b, h, w, b inputs, b outputs].
    kFirst,       // A plain source and a blocked destination; weights [O/b, h, w, I, b].
    kDepthwise,   // Blocked images; weights [C/b, h, w, b].
  };

  Form form{};
  int64_t batch = 1;
  int64_t inputs = 0;  // Channels.
  int64_t outputs = 0;
  std::vector<int64_t> size;  // Of the source's spatial axes.
  int64_t groups = 1;
  Window window;
  // These two are for blocked destinations only.
  bool accumulates = false;  // Adds what the destination holds, before the activation.
  Activation activation;
  int threads = 1;             // The most for which there is scratch.
  bool saves_scratch = false;  // At some cost in time, and with the same bits.
  int64_t tile_shift = 0;      // Winograd's first tiles begin so many rows above the image.
};

struct ConvolutionOperands {
  const float* x = nullptr;
  const float* w = nullptr;
  const float* bias = nullptr;  // May be null.
  float* y = nullptr;
  float* scratch = nullptr;  // Aligned to 64 bytes.
};

// For blocked destinations. An output does not depend on its place in the image.
void ConvolveDirectly(const Convolution& problem, const ConvolutionOperands& operands);

// For kPlain and kTransposed. An output does not depend on its place in the image.
size_t ScratchToUnfold(const Convolution& problem);
void ConvolveByUnfolding(const Convolution& problem, const ConvolutionOperands& operands);

// Winograd's method, for kBlocked with one group and a dense 3×3 window that moves by 1. It makes
// square tiles, from the image's first column on, and an output's rounding depends on all that its
// tile reads. NaN and infinity reach only the outputs whose windows have them.
inline constexpr int64_t kWinogradTile = 4;
// The fewest pixels for which it is estimated to be the faster; 0 if it never is.
int64_t LeastPixelsForWinograd(int64_t inputs, int64_t outputs);
size_t ScratchForWinograd(const Convolution& problem);
void ConvolveByWinograd(const Convolution& problem, const ConvolutionOperands& operands);

}  // namespace aliquot::ops
