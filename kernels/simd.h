// Vector loops over floats, for the best instruction set that the CPU has. None needs alignment,
// touches a byte outside its ranges, or gives an element a value that depends on its address. An
// output may be the same range as an input, except where a comment says otherwise.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "kernels/target.h"

namespace aliquot::ops {

// Graphs carry these numbers in attributes, but are never stored with them.
enum class Function : uint8_t {
  kNone,
  kClip,         // To [alpha, beta].
  kLeakyRelu,    // alpha * x below 0.
  kElu,          // alpha * (exp(x) - 1) below 0, and all times beta.
  kHardSigmoid,  // alpha * x + beta, clipped to [0, 1].
  kHardSwish,
  kSigmoid,
  kSilu,
  kTanh,
  kGelu,
  kGeluTanh,
  kExp,
  kErf,
  kSqrt,
  kAbs,
  kNeg,
  kReciprocal,
  kFloor,
  kCeil,
  kRound,
  kSin,
  kCos,
};

struct Activation {
  Function function = Function::kNone;
  float alpha = 0;
  float beta = 0;

  auto operator<=>(const Activation&) const = default;
};

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum class Arithmetic : uint8_t { kAdd, kSub, kMul, kDiv, kMax, kMin };

namespace simd {

void Activate(Activation activation, const float* x, float* y, int64_t count);

// A step is 1, or 0 for one value throughout.
void Combine(Arithmetic arithmetic, const float* a, int64_t a_step, const float* b, int64_t b_step,
             float* y, int64_t count);

// y = activation(x * scale + shift), where `scale` and `shift` repeat every `lanes` elements.
// `lanes` is 1, or a power of two up to kMaxLanes.
inline constexpr int kMaxLanes = 16;
void Affine(const float* x, const float* scale, const float* shift, int lanes,
            Activation activation, float* y, int64_t count);

// Each of these takes one row.
void Softmax(const float* x, float* y, int64_t count, bool logarithm);
struct Moments {
  float mean;
  float inverse_deviation;
};
// `shift` may be null.
Moments Normalize(const float* x, const float* scale, const float* shift, float epsilon, float* y,
                  int64_t count);

// The rest read and write planes of blocked images, with `lanes` floats a pixel: 4, 8 or 16. Their
// outputs overlap no input.

// The input coordinates `first + i * dilation`, for i below `count`, that one output reads.
struct Taps {
  int64_t first = 0;
  int64_t count = 0;
  int64_t divisor = 0;  // This axis's factor of an average's divisor.
};
struct PoolPlane {
  bool average = false;
  int lanes = 0;
  int64_t width = 0;  // Of the input.
  int64_t row_dilation = 1;
  int64_t column_dilation = 1;
  std::span<const Taps> rows, columns;
};
void Pool(const PoolPlane& plane, const float* x, float* y);

// Lane i of each output pixel is lane `from[i]` of the same pixel of `plane`, unless it is
// negative.
struct LaneSource {
  const float* plane;
  const int32_t* from;
};
// Lanes that no source gives are zero.
void GatherLanes(std::span<const LaneSource> sources, int lanes, float* y, int64_t pixels);

// y[c * y_stride + r] = x[r * x_stride + c], for elements of any type with four bytes.
void Transpose(const float* x, int64_t x_stride, float* y, int64_t y_stride, int64_t rows,
               int64_t columns);

}  // namespace simd
}  // namespace aliquot::ops
