#include "kernels/product/narrow.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/target.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product/narrow.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::narrow::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Full = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Full>;
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(Full()));

// The formats that are no C++ type.
enum class Half : uint16_t {};
enum class Brain : uint16_t {};
enum class Nibbles : uint8_t {};

template <typename D, typename T>
HWY_INLINE auto LoadInts(D /*floats*/, const T* x) {
  const auto narrow = hn::LoadU(hn::Rebind<T, D>(), x);
  if constexpr (sizeof(T) == 4) {
    return narrow;
  } else {
    return hn::PromoteTo(hn::RebindToSigned<D>(), narrow);
  }
}

template <typename D, typename T>
HWY_INLINE hn::Vec<D> LoadFloats(D d, const T* x) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::LoadU(d, x);
  } else if constexpr (std::is_same_v<T, Brain>) {
    return hn::BitCast(d, hn::ShiftLeft<16>(LoadInts(d, reinterpret_cast<const uint16_t*>(x))));
  } else if constexpr (std::is_same_v<T, Half>) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
    return hn::PromoteTo(
        d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), reinterpret_cast<const hwy::float16_t*>(x)));
#else  // Highway's own emulation loses infinity and NaN.
    const hn::RebindToSigned<D> integers;
    const auto bits = hn::ShiftLeft<16>(LoadInts(d, reinterpret_cast<const uint16_t*>(x)));
    const auto moved = hn::ShiftRight<3>(hn::And(bits, hn::Set(integers, 0x7fffffff)));
    const auto size = hn::Mul(hn::BitCast(d, moved), hn::Set(d, 0x1p112f));
    const auto special = hn::Or(size, hn::BitCast(d, hn::Set(integers, 0x7f800000)));
    return hn::CopySignToAbs(hn::IfThenElse(hn::Lt(size, hn::Set(d, 0x1p16f)), size, special),
                             hn::BitCast(d, bits));
#endif
  } else {
    return hn::ConvertTo(d, LoadInts(d, x));
  }
}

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

void DotRows(const int16_t* x, const int8_t* rows, int64_t length, int32_t* y, int64_t count) {
  for (int64_t row = 0; row < count; ++row, rows += length) {
    uint32_t sum = 0;
    int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
    const hn::RebindToSigned<Full> d;
    const hn::Repartition<int16_t, Full> pairs;
    const hn::Rebind<int8_t, decltype(pairs)> bytes;
    auto some = hn::Zero(d), others = hn::Zero(d);
#pragma GCC unroll 4
    for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
      const auto weights = hn::PromoteTo(pairs, hn::LoadU(bytes, rows + i));
      some = hn::ReorderWidenMulAccumulate(d, hn::LoadU(pairs, x + i), weights, some, others);
    }
    sum = hn::GetLane(hn::SumOfLanes(d, hn::Add(some, others)));
#endif
    for (; i < length; ++i) sum += x[i] * rows[i];
    y[row] = static_cast<int32_t>(sum);
  }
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

// The scales and zeros of one block of a panel.
struct BlockTerms {
  explicit BlockTerms(const Panel& panel) {
    std::fill_n(scales, kPanelColumns, 1.0f);
    std::fill_n(zeros, kPanelColumns, panel.zero);
  }

  HWY_INLINE void Load(const Panel& panel, int64_t block) {
    const int64_t first = block * kPanelColumns;
    if (panel.scales.data != nullptr) {
      HWY_NAMESPACE::Widen(panel.scales + first, 0, 1, scales, kPanelColumns);
    }
    if (panel.zeros.data != nullptr) {
      HWY_NAMESPACE::Widen(panel.zeros + first, 0, 1, zeros, kPanelColumns);
    }
  }

  alignas(64) float scales[kPanelColumns];
  alignas(64) float zeros[kPanelColumns];
};

template <typename T>
HWY_INLINE Vector LoadCodes(const Panel& panel, int64_t row, int64_t column) {
  const Full d;
  if constexpr (std::is_same_v<T, Nibbles>) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(panel.codes.data);
    const auto both = LoadInts(d, bytes + (row >> 1) * kPanelColumns + column);
    return hn::ConvertTo(d, (row & 1) != 0
                                ? hn::ShiftRight<4>(both)
                                : hn::And(both, hn::Set(hn::RebindToSigned<Full>(), 15)));
  } else {
    return LoadFloats(d,
                      reinterpret_cast<const T*>(panel.codes.data) + row * kPanelColumns + column);
  }
}

// One row, straight from the codes. Each block's scale and zero are applied to its sums.
template <typename T>
void MultiplyRowOf(const Panel& given, const float* x, float* y) {
  // All the columns if their sums fit the registers, so that memory is read in order.
  constexpr int kVectors = std::min<int64_t>(kPanelColumns / kLanes, 8);
  const Panel panel = given;
  const Full d;
  BlockTerms terms(panel);
  std::fill_n(y, kPanelColumns, 0.0f);
  for (int64_t block = 0, begin = 0; begin < panel.depth; ++block, begin += panel.block) {
    const int64_t end = std::min(begin + panel.block, panel.depth);
    terms.Load(panel, block);
    for (int64_t column = 0; column < kPanelColumns; column += kVectors * kLanes) {
      Vector sums[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[v] = hn::Zero(d);
      Vector total = hn::Zero(d);
      const auto add = [&](int64_t row) HWY_ATTR __attribute__((always_inline)) {
        const Vector factor = hn::Set(d, x[row]);
        if constexpr (sizeof(T) == 1) total = hn::Add(total, factor);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          sums[v] = hn::MulAdd(factor, LoadCodes<T>(panel, row, column + v * kLanes), sums[v]);
        }
      };
      if constexpr (std::is_same_v<T, Nibbles>) {
        for (int64_t pair = begin / 2; pair < end / 2; ++pair) {
          add(2 * pair);
          add(2 * pair + 1);
        }
        if (end % 2 != 0) add(end - 1);
      } else {
        for (int64_t row = begin; row < end; ++row) add(row);
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = column + v * kLanes;
        const Vector sum = hn::NegMulAdd(total, hn::Load(d, terms.zeros + at), sums[v]);
        hn::StoreU(hn::MulAdd(sum, hn::Load(d, terms.scales + at), hn::LoadU(d, y + at)), d,
                   y + at);
      }
    }
  }
}

template <typename T>
void WidenRowsOf(const Panel& given, int64_t begin, int64_t end, float* y) {
  const Panel panel = given;
  const Full d;
  BlockTerms terms(panel);
  for (int64_t row = begin; row < end;) {
    const int64_t block = row / panel.block;
    terms.Load(panel, block);
    for (; row < std::min(end, (block + 1) * panel.block); ++row, y += kPanelColumns) {
#pragma GCC unroll 4
      for (int64_t at = 0; at < kPanelColumns; at += kLanes) {
        const Vector code = hn::Sub(LoadCodes<T>(panel, row, at), hn::Load(d, terms.zeros + at));
        hn::StoreU(hn::Mul(code, hn::Load(d, terms.scales + at)), d, y + at);
      }
    }
  }
}

struct PanelLoops {
  void (*multiply_row)(const Panel&, const float*, float*);
  void (*widen_rows)(const Panel&, int64_t, int64_t, float*);
};

template <typename T>
PanelLoops LoopsOf() {
  return {MultiplyRowOf<T>, WidenRowsOf<T>};
}

PanelLoops LoopsFor(const Panel& panel) {
  // clang-format off
  switch (panel.codes.dtype) {
    case DType::kFloat16: return LoopsOf<Half>();
    case DType::kBfloat16: return LoopsOf<Brain>();
    case DType::kInt8: return LoopsOf<int8_t>();
    default: return panel.nibbles ? LoopsOf<Nibbles>() : LoopsOf<uint8_t>();
  }
  // clang-format on
}

void MultiplyRow(const Panel& panel, const float* x, float* y) {
  LoopsFor(panel).multiply_row(panel, x, y);
}

void WidenRows(const Panel& panel, int64_t begin, int64_t end, float* y) {
  LoopsFor(panel).widen_rows(panel, begin, end, y);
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
HWY_EXPORT(DotRows);
HWY_EXPORT(SumTaps);
HWY_EXPORT(MultiplyRow);
HWY_EXPORT(WidenRows);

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

void DotRows(const int16_t* x, const int8_t* rows, int64_t length, int32_t* y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(DotRows)(x, rows, length, y, count);
}

void SumTaps(const uint8_t* x, const int32_t* weights, int64_t taps, int32_t* y, int64_t channels) {
  HWY_DYNAMIC_DISPATCH(SumTaps)(x, weights, taps, y, channels);
}

void MultiplyRow(const Panel& panel, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(MultiplyRow)(panel, x, y);
}

void WidenRows(const Panel& panel, int64_t begin, int64_t end, float* y) {
  HWY_DYNAMIC_DISPATCH(WidenRows)(panel, begin, end, y);
}

}  // namespace aliquot::ops::narrow
#endif
