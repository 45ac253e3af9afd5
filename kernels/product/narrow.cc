#include "kernels/product/narrow.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/target.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product/narrow.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/product/load-inl.h"

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::narrow::HWY_NAMESPACE {

// Calls `body(tag, index)` on whole vectors, and then on single lanes.
template <typename Body>
HWY_INLINE void ForEachLanes(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(Full(), i);
  for (; i < count; ++i) body(hn::CappedTag<float, 1>(), i);
}

template <typename T>
void WidenAll(const std::byte* from, float zero, float scale, float* y, int64_t count) {
  const T* x = reinterpret_cast<const T*>(from);
  ForEachLanes(count, [=](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Mul(hn::Sub(LoadFloats(d, x + i), hn::Set(d, zero)), hn::Set(d, scale)), d,
               y + i);
  });
}

void Widen(Codes x, float zero, float scale, float* y, int64_t count) {
  // clang-format off
  switch (x.dtype) {
    case DType::kFloat16: return WidenAll<Half>(x.data, zero, scale, y, count);
    case DType::kBfloat16: return WidenAll<Brain>(x.data, zero, scale, y, count);
    case DType::kInt8: return WidenAll<int8_t>(x.data, zero, scale, y, count);
    case DType::kUint8: return WidenAll<uint8_t>(x.data, zero, scale, y, count);
    case DType::kInt16: return WidenAll<int16_t>(x.data, zero, scale, y, count);
    case DType::kUint16: return WidenAll<uint16_t>(x.data, zero, scale, y, count);
    case DType::kInt32: return WidenAll<int32_t>(x.data, zero, scale, y, count);
    default: return WidenAll<float>(x.data, zero, scale, y, count);
  }
  // clang-format on
}

template <typename T>
void QuantizeAll(const float* x, float scale, float zero, bool rectify, std::byte* to,
                 int64_t count) {
  const float low = rectify ? 0 : static_cast<float>(std::numeric_limits<T>::min()) - zero;
  const float high = static_cast<float>(std::numeric_limits<T>::max()) - zero;
  T* y = reinterpret_cast<T*>(to);
  ForEachLanes(count, [=](auto d, int64_t i) HWY_ATTR {
    auto value = hn::LoadU(d, x + i);
    if (scale != 1) value = hn::Div(value, hn::Set(d, scale));
    value = hn::IfThenElse(hn::Gt(value, hn::Set(d, low)), value, hn::Set(d, low));
    const auto code = hn::Add(hn::NearestInt(hn::Min(value, hn::Set(d, high))),
                              hn::Set(hn::RebindToSigned<decltype(d)>(), static_cast<int>(zero)));
    const hn::Rebind<T, decltype(d)> narrow;
    hn::StoreU(hn::DemoteTo(narrow, code), narrow, y + i);
  });
}

void Quantize(const float* x, float scale, float zero, bool rectify, DType dtype, std::byte* y,
              int64_t count) {
  (dtype == DType::kUint8    ? QuantizeAll<uint8_t>
   : dtype == DType::kInt8   ? QuantizeAll<int8_t>
   : dtype == DType::kUint16 ? QuantizeAll<uint16_t>
                             : QuantizeAll<int16_t>)(x, scale, zero, rectify, y, count);
}

void ExtendRange(const float* x, int64_t count, float& low, float& high) {
  const Full d;
  Vector lows = hn::Set(d, low);
  Vector highs = hn::Set(d, high);
  for (int64_t i = 0; i < count;) {
    const bool whole = i + kLanes <= count;
    const Vector value = whole ? hn::LoadU(d, x + i) : hn::Set(d, x[i]);
    lows = hn::IfThenElse(hn::Lt(value, lows), value, lows);
    highs = hn::IfThenElse(hn::Gt(value, highs), value, highs);
    i += whole ? kLanes : 1;
  }
  low = hn::GetLane(hn::MinOfLanes(d, lows));
  high = hn::GetLane(hn::MaxOfLanes(d, highs));
}

void FinishRow(const RowTerms& given, int32_t row_sum, int32_t* row, int64_t count) {
  ForEachLanes(count, [=, terms = given](auto d, int64_t i) HWY_ATTR {
    const hn::RebindToSigned<decltype(d)> integers;
    auto sum = hn::Add(LoadInts(d, row + i), LoadInts(d, terms.offsets + i));
    if (row_sum != 0) {
      sum = hn::Sub(sum, hn::Mul(hn::Set(integers, row_sum), LoadInts(d, terms.weight_zeros + i)));
    }
    if (terms.scales != nullptr) {
      sum = hn::BitCast(integers, hn::MulAdd(hn::ConvertTo(d, sum), hn::LoadU(d, terms.scales + i),
                                             hn::LoadU(d, terms.biases + i)));
    }
    hn::StoreU(sum, integers, row + i);
  });
}

int32_t SumBytes(const uint8_t* x, int64_t count) {
  uint32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += x[i];
  return static_cast<int32_t>(sum);
}

void SumTaps(const uint8_t* x, const int32_t* weights, int64_t taps, int32_t* y, int64_t channels) {
  ForEachLanes(channels, [=](auto d, int64_t i) HWY_ATTR {
    const hn::RebindToSigned<decltype(d)> integers;
    auto sum = hn::Zero(integers);
    for (int64_t at = i; at < taps * channels; at += channels) {
      sum = hn::Add(sum, hn::Mul(LoadInts(d, x + at), LoadInts(d, weights + at)));
    }
    hn::StoreU(sum, integers, y + i);
  });
}

}  // namespace aliquot::ops::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops::narrow {

HWY_EXPORT(Widen);
HWY_EXPORT(Quantize);
HWY_EXPORT(ExtendRange);
HWY_EXPORT(FinishRow);
HWY_EXPORT(SumBytes);
HWY_EXPORT(SumTaps);

void Widen(Codes x, float zero, float scale, float* y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(Widen)(x, zero, scale, y, count);
}

void Quantize(const float* x, float scale, float zero, bool rectify, DType dtype, std::byte* y,
              int64_t count) {
  HWY_DYNAMIC_DISPATCH(Quantize)(x, scale, zero, rectify, dtype, y, count);
}

void ExtendRange(const float* x, int64_t count, float& low, float& high) {
  HWY_DYNAMIC_DISPATCH(ExtendRange)(x, count, low, high);
}

void FinishRow(const RowTerms& terms, int32_t row_sum, int32_t* row, int64_t count) {
  HWY_DYNAMIC_DISPATCH(FinishRow)(terms, row_sum, row, count);
}

int32_t SumBytes(const uint8_t* x, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(SumBytes)(x, count);
}

void SumTaps(const uint8_t* x, const int32_t* weights, int64_t taps, int32_t* y, int64_t channels) {
  HWY_DYNAMIC_DISPATCH(SumTaps)(x, weights, taps, y, channels);
}

}  // namespace aliquot::ops::narrow
#endif
