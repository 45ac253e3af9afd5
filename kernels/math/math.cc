// The coefficient-wise and row-wise loops of simd.h.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/math/math.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// After those two, once for each target.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using D = hn::CappedTag<float, kMaxLanes>;
using V = hn::Vec<D>;

HWY_INLINE V All(float value) { return hn::Set(D(), value); }
HWY_INLINE int64_t Width() { return static_cast<int64_t>(hn::Lanes(D())); }

// A tail goes through the same arithmetic as the rest. Without masks for memory it goes through a
// buffer, which is several times slower. Some processors may fault on a page that a mask hides.
HWY_INLINE bool CanMask(const float* at) {
  constexpr uintptr_t kLeastPage = 4096;
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 &&
         reinterpret_cast<uintptr_t>(at) % kLeastPage <= kLeastPage - sizeof(V);
}

HWY_NOINLINE V LoadThroughBuffer(const float* x, int64_t count, float fill) {
  float buffer[kMaxLanes];
  hn::StoreU(All(fill), D(), buffer);
  std::memcpy(buffer, x, count * sizeof(float));
  return hn::LoadU(D(), buffer);
}

HWY_NOINLINE void StoreThroughBuffer(V value, float* y, int64_t count) {
  float buffer[kMaxLanes];
  hn::StoreU(value, D(), buffer);
  std::memcpy(y, buffer, count * sizeof(float));
}

HWY_INLINE V LoadTail(const float* x, int64_t count, float fill) {
  if (!CanMask(x)) return LoadThroughBuffer(x, count, fill);
  const auto mask = hn::FirstN(D(), count);
  return hn::IfThenElse(mask, hn::MaskedLoad(mask, D(), x), All(fill));
}

HWY_INLINE void StoreTail(V value, float* y, int64_t count) {
  CanMask(y) ? hn::BlendedStore(value, hn::FirstN(D(), count), D(), y)
             : StoreThroughBuffer(value, y, count);
}

// Calls `body(load, store)` for each vector of `count` elements. `load(pointer, fill)` gives that
// vector of an array, with `fill` past its end.
template <typename Body>
HWY_INLINE void ForEachVector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + Width() <= count; i += Width()) {
    body([i](const float* x, float = 0) HWY_ATTR { return hn::LoadU(D(), x + i); },
         [i](V value, float* y) HWY_ATTR { hn::StoreU(value, D(), y + i); });
  }
  if (i == count) return;
  body([=](const float* x, float fill = 0) HWY_ATTR { return LoadTail(x + i, count - i, fill); },
       [=](V value, float* y) HWY_ATTR { StoreTail(value, y + i, count - i); });
}

// Each `function` is a long chain, so four run side by side.
template <typename Function>
HWY_INLINE void Map(const float* x, float* y, int64_t count, const Function& function) {
  const int64_t width = Width();
  for (; count >= 4 * width; count -= 4 * width, x += 4 * width, y += 4 * width) {
    V results[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) results[i] = function(hn::LoadU(D(), x + i * width));
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) hn::StoreU(results[i], D(), y + i * width);
  }
  ForEachVector(count, [&](auto load, auto store) HWY_ATTR { store(function(load(x)), y); });
}

// NaN stays NaN. On x86, the maximum and the minimum give their second operand if either is NaN.
HWY_INLINE V Clip(V x, V low, V high) {
  if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3) return hn::Min(high, hn::Max(low, x));
  x = hn::IfThenElse(hn::Lt(x, low), low, x);
  return hn::IfThenElse(hn::Gt(x, high), high, x);
}

// The coefficients start at the constant term.
template <typename... Rest>
HWY_INLINE V Polynomial(V x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return All(first);
  } else {
    return hn::MulAdd(Polynomial(x, rest...), x, All(first));
  }
}

// 2^n * exp(r), with |r| at most ln(2) / 2. Results that would be subnormal, and slow, are zero.
HWY_INLINE V Exp(V x) {
  const hn::RebindToSigned<D> integers;
  x = Clip(x, All(-87.4f), All(89.0f));
  // Adding this rounds to a whole number, and leaves the exponent of 2^(n - 1) in the lowest bits.
  const V rounder = All(0x1.8p23f + 126);
  const V rounded = hn::MulAdd(x, All(1.44269504f), rounder);
  const V n = hn::Sub(rounded, rounder);
  const V r = hn::NegMulAdd(n, All(-2.12194440e-4f), hn::NegMulAdd(n, All(0.693359375f), x));
  const V twice = Polynomial(r, 2.0f, 2.0f, 1.0f, 1 / 3.0f, 1 / 12.0f, 1 / 60.0f, 1 / 360.0f);
  return hn::Mul(twice, hn::BitCast(D(), hn::ShiftLeft<23>(hn::BitCast(integers, rounded))));
}

HWY_INLINE V Sigmoid(V x) { return hn::Div(All(1), hn::Add(All(1), Exp(hn::Neg(x)))); }

// The normal distribution's tail beyond |x|, within 1e-7. The polynomial is a weighted minimax fit
// to its logarithm, and falls without end.
HWY_INLINE V NormalTail(V x) {
  return Exp(Polynomial(hn::Abs(x), -0.693147152f, -0.79788653f, -0.318288378f, -0.0364224031f,
                        0.00495098584f, -0.000140338906f, -0.000109020574f, 2.28522992e-05f,
                        -1.57756062e-06f));
}

// Near zero these two use Taylor's series, where a difference from 1 would lose the digits.
HWY_INLINE V Erf(V x) {
  const V series =
      Polynomial(hn::Mul(x, x), 1.12837917f, -0.37612639f, 0.11283792f, -0.02686617f, 0.00522398f);
  return hn::IfThenElse(
      hn::Lt(hn::Abs(x), All(0.4f)), hn::Mul(x, series),
      hn::CopySign(hn::NegMulAdd(All(2), NormalTail(hn::Mul(x, All(1.41421356f))), All(1)), x));
}

HWY_INLINE V Tanh(V x) {
  const V series =
      Polynomial(hn::Mul(x, x), 1.0f, -1 / 3.0f, 2 / 15.0f, -17 / 315.0f, 62 / 2835.0f);
  return hn::IfThenElse(hn::Lt(hn::Abs(x), All(0.3f)), hn::Mul(x, series),
                        hn::MulSub(All(2), Sigmoid(hn::Add(x, x)), All(1)));
}

HWY_INLINE V Gelu(V x) {
  const V tail = NormalTail(x);
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, All(0)), tail, hn::Sub(All(1), tail)));
}

HWY_INLINE V GeluTanh(V x) {
  return hn::Mul(x, Sigmoid(hn::Mul(x, Polynomial(hn::Mul(x, x), 1.59576912f, 0.07135482f))));
}

// Highway's sine and cosine hold only up to this size, so larger angles go one by one.
constexpr float kMaxAngle = 39000;

HWY_NOINLINE V MendLargeAngles(V x, V result, bool cosine) {
  float angles[kMaxLanes];
  float results[kMaxLanes];
  hn::StoreU(x, D(), angles);
  hn::StoreU(result, D(), results);
  for (int64_t i = 0; i < Width(); ++i) {
    if (std::abs(angles[i]) <= kMaxAngle) continue;
    results[i] = cosine ? std::cos(angles[i]) : std::sin(angles[i]);
  }
  return hn::LoadU(D(), results);
}

void Sine(const float* from, bool cosine, float* y, int64_t count) {
  ForEachVector(count, [=](auto load, auto store) HWY_ATTR {
    const V x = load(from);
    const auto is_small = hn::Le(hn::Abs(x), All(kMaxAngle));
    const V small = hn::IfThenElseZero(is_small, x);
    // Highway's may pass 1 by a rounding, which an arcsine or a root would turn into NaN.
    const V result = Clip(cosine ? hn::Cos(D(), small) : hn::Sin(D(), small), All(-1), All(1));
    store(hn::AllTrue(D(), is_small) ? result : MendLargeAngles(x, result, cosine), y);
  });
}

void Activate(Activation activation, const float* from, float* y, int64_t count) {
  const V alpha = All(activation.alpha);
  const V beta = All(activation.beta);
  const V zero = All(0);
  const V one = All(1);
#define ALIQUOT_CASE(name, expression) \
  case Function::name:                 \
    return Map(from, y, count,         \
               [=](V x) HWY_ATTR __attribute__((always_inline)) { return expression; })
  switch (activation.function) {
    ALIQUOT_CASE(kNone, x);
    ALIQUOT_CASE(kClip, Clip(x, alpha, beta));
    ALIQUOT_CASE(kLeakyRelu, hn::IfThenElse(hn::Lt(x, zero), hn::Mul(alpha, x), x));
    ALIQUOT_CASE(
        kElu, hn::Mul(beta, hn::IfThenElse(hn::Lt(x, zero), hn::MulSub(alpha, Exp(x), alpha), x)));
    ALIQUOT_CASE(kHardSigmoid, Clip(hn::MulAdd(alpha, x, beta), zero, one));
    ALIQUOT_CASE(kHardSwish, hn::Mul(x, Clip(Polynomial(x, 0.5f, 1 / 6.0f), zero, one)));
    ALIQUOT_CASE(kSigmoid, Sigmoid(x));
    ALIQUOT_CASE(kSilu, hn::Mul(x, Sigmoid(x)));
    ALIQUOT_CASE(kTanh, Tanh(x));
    ALIQUOT_CASE(kGelu, Gelu(x));
    ALIQUOT_CASE(kGeluTanh, GeluTanh(x));
    ALIQUOT_CASE(kExp, Exp(x));
    ALIQUOT_CASE(kErf, Erf(x));
    ALIQUOT_CASE(kSqrt, hn::Sqrt(x));
    ALIQUOT_CASE(kAbs, hn::Abs(x));
    ALIQUOT_CASE(kNeg, hn::Neg(x));
    ALIQUOT_CASE(kReciprocal, hn::Div(one, x));
    ALIQUOT_CASE(kFloor, hn::Floor(x));
    ALIQUOT_CASE(kCeil, hn::Ceil(x));
    ALIQUOT_CASE(kRound, hn::Round(x));
    case Function::kSin:
    case Function::kCos:
      return Sine(from, activation.function == Function::kCos, y, count);
  }
#undef ALIQUOT_CASE
}

void Combine(Arithmetic arithmetic, const float* left, int64_t left_step, const float* right,
             int64_t right_step, float* y, int64_t count) {
  const V first_left = All(*left);
  const V first_right = All(*right);
#define ALIQUOT_CASE(name, expression)                                \
  case Arithmetic::name:                                              \
    return ForEachVector(count, [=](auto load, auto store) HWY_ATTR { \
      const V a = left_step == 0 ? first_left : load(left);           \
      const V b = right_step == 0 ? first_right : load(right);        \
      store(expression, y);                                           \
    })
  switch (arithmetic) {
    ALIQUOT_CASE(kAdd, hn::Add(a, b));
    ALIQUOT_CASE(kSub, hn::Sub(a, b));
    ALIQUOT_CASE(kMul, hn::Mul(a, b));
    ALIQUOT_CASE(kDiv, hn::Div(a, b));
    ALIQUOT_CASE(kMax, hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b));
    ALIQUOT_CASE(kMin, hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b));
  }
#undef ALIQUOT_CASE
}

void Affine(const float* x, const float* scale, const float* shift, int lanes,
            Activation activation, float* y, int64_t count) {
  const bool clips = activation.function == Function::kClip;
  const V low = All(clips ? activation.alpha : -kInfinity);
  const V high = All(clips ? activation.beta : kInfinity);
  float scales[kMaxLanes];
  float shifts[kMaxLanes];
  for (int lane = 0; lane < kMaxLanes; ++lane) {
    scales[lane] = scale[lane & (lanes - 1)];
    shifts[lane] = shift[lane & (lanes - 1)];
  }
  int64_t lane = 0;
  ForEachVector(count, [&, x, y](auto load, auto store) HWY_ATTR {
    const V sum = hn::MulAdd(load(x), hn::LoadU(D(), scales + lane), hn::LoadU(D(), shifts + lane));
    store(Clip(sum, low, high), y);
    lane = (lane + Width()) & (kMaxLanes - 1);
  });
  if (!clips && activation.function != Function::kNone) {
    HWY_NAMESPACE::Activate(activation, y, y, count);
  }
}

// The sum of `term(at, load, store)` over the vectors of `count` elements, where `at` is to be
// added to the pointers. It goes by runs that are added up in double, so that a long sum does not
// drift.
template <typename Term>
HWY_INLINE double Sum(int64_t count, const Term& term) {
  constexpr int64_t kRun = 4096;
  double total = 0;
  for (int64_t at = 0; at < count; at += kRun) {
    V sum = All(0);
    ForEachVector(std::min(kRun, count - at), [&](auto load, auto store) HWY_ATTR {
      sum = hn::Add(sum, term(at, load, store));
    });
    total += hn::GetLane(hn::SumOfLanes(D(), sum));
  }
  return total;
}

void Softmax(const float* x, float* y, int64_t count, bool logarithm) {
  V top = All(-kInfinity);
  ForEachVector(count, [&](auto load, auto) HWY_ATTR { top = hn::Max(top, load(x, -kInfinity)); });
  top = hn::MaxOfLanes(D(), top);
  const auto sum = static_cast<float>(Sum(count, [=](int64_t at, auto load, auto store) HWY_ATTR {
    const V shifted = hn::Sub(load(x + at, -kInfinity), top);
    const V power = Exp(shifted);
    store(logarithm ? shifted : power, y + at);
    return power;
  }));
  const V scale = All(logarithm ? 1 : 1 / sum);
  const V shift = All(logarithm ? -std::log(sum) : 0);
  ForEachVector(
      count, [=](auto load, auto store) HWY_ATTR { store(hn::MulAdd(load(y), scale, shift), y); });
}

Moments Normalize(const float* x, const float* scale, const float* shift, float epsilon, float* y,
                  int64_t count) {
  const auto terms = static_cast<double>(count);
  const double sum = Sum(count, [=](int64_t at, auto load, auto) HWY_ATTR { return load(x + at); });
  const auto mean = static_cast<float>(sum / terms);
  const double squares = Sum(count, [=](int64_t at, auto load, auto) HWY_ATTR {
    const V centred = hn::Sub(load(x + at, mean), All(mean));
    return hn::Mul(centred, centred);
  });
  const float inverse = 1 / std::sqrt(static_cast<float>(squares / terms) + epsilon);
  ForEachVector(count, [=](auto load, auto store) HWY_ATTR {
    const V unit = hn::Mul(hn::Sub(load(x), All(mean)), All(inverse));
    store(hn::MulAdd(unit, load(scale), shift != nullptr ? load(shift) : All(0)), y);
  });
  return {mean, inverse};
}

}  // namespace aliquot::ops::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops::simd {

HWY_EXPORT(Activate);
HWY_EXPORT(Combine);
HWY_EXPORT(Affine);
HWY_EXPORT(Softmax);
HWY_EXPORT(Normalize);

void Activate(Activation activation, const float* x, float* y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(Activate)(activation, x, y, count);
}

void Combine(Arithmetic arithmetic, const float* a, int64_t a_step, const float* b, int64_t b_step,
             float* y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(Combine)(arithmetic, a, a_step, b, b_step, y, count);
}

void Affine(const float* x, const float* scale, const float* shift, int lanes,
            Activation activation, float* y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(Affine)(x, scale, shift, lanes, activation, y, count);
}

void Softmax(const float* x, float* y, int64_t count, bool logarithm) {
  HWY_DYNAMIC_DISPATCH(Softmax)(x, y, count, logarithm);
}

Moments Normalize(const float* x, const float* scale, const float* shift, float epsilon, float* y,
                  int64_t count) {
  return HWY_DYNAMIC_DISPATCH(Normalize)(x, scale, shift, epsilon, y, count);
}

}  // namespace aliquot::ops::simd
#endif
