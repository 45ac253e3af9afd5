#include "kernels/product/panels.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product/panels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/product/dot-inl.h"
#include "kernels/product/load-inl.h"

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::narrow::HWY_NAMESPACE {

using simd::PanelProduct;
enum class Nibbles : int32_t {};

// A core reads three streams half as fast again as one, unless they are in its caches.
constexpr int64_t kMostStreams = 3;
constexpr int64_t kLeastStreamedBytes = 96 << 10;
constexpr int64_t kLineBytes = 64;
constexpr int64_t kMostNibbleRows = 8;

using Sums = float[kPanelWidth];

// The bytes need not exist.
template <int64_t kBytes, int64_t kLeadBytes = 512>
HWY_INLINE void FetchAheadOf(const void* address) {
#pragma GCC unroll 16
  for (int64_t at = kLeadBytes; at < kLeadBytes + kBytes; at += kLineBytes) {
    // NOLINTNEXTLINE(*-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + at));
  }
}

// Calls `multiply(panels, count, sums)` for each few panels, which adds to `sums[panel][row]`.
template <int64_t kMostRows, typename Multiply>
HWY_INLINE void ForEachStreams(const Panels& panels, const PanelProduct& product,
                               int64_t slice_depth, const Multiply& multiply) {
  const int64_t count = CeilDiv(product.columns, kPanelWidth);
  const bool is_far = panels.BytesOfRows(product.depth) * count >= kLeastStreamedBytes;
  const int64_t streams = is_far ? EvenPart(count, kMostStreams) : 1;
  HWY_ALIGN Sums sums[kMostStreams][kMostRows];
  for (int64_t first = 0; first < count; first += streams) {
    const int64_t some = std::min(streams, count - first);
    for (int64_t begin = 0; begin < product.depth; begin += slice_depth) {
      for (int64_t i = 0; i < some; ++i) std::memset(sums[i], 0, product.rows * sizeof(Sums));
      multiply(panels.From(first), some, begin, std::min(begin + slice_depth, product.depth), sums);
      for (int64_t i = 0; i < some; ++i) {
        const int64_t column = (first + i) * kPanelWidth;
        const float* bias = begin == 0 && product.bias != nullptr ? product.bias + column : nullptr;
        for (int64_t row = 0; row < product.rows; ++row) {
          simd::FinishRow(sums[i][row], bias, begin > 0 || product.adds,
                          product.y + row * product.y_stride + column,
                          std::min(kPanelWidth, product.columns - column));
        }
      }
    }
  }
}

// Adds the terms of `kDepth` rows of each of `count` panels, which are `stride` apart.
template <int kRows, int kDepth, typename T>
HWY_INLINE void AddTerms(const float* a, int64_t a_stride, const T* b, int64_t stride,
                         int64_t count, Sums (*sums)[kRows]) {
  const Full d;
  Vector left[kRows][kDepth];
#pragma GCC unroll 12
  for (int at = 0; at < kRows * kDepth; ++at) {
    left[at / kDepth][at % kDepth] = hn::Set(d, a[at / kDepth * a_stride + at % kDepth]);
  }
  for (int64_t panel = 0; panel < count; ++panel, b += stride) {
    FetchAheadOf<kDepth * kPanelWidth * sizeof(T)>(b);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kPanelWidth; j += kLanes) {
      Vector right[kDepth];
#pragma GCC unroll 4
      for (int k = 0; k < kDepth; ++k) right[k] = LoadFloats(d, b + k * kPanelWidth + j);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        Vector sum = hn::Load(d, sums[panel][i] + j);
#pragma GCC unroll 4
        for (int k = 0; k < kDepth; ++k) sum = hn::MulAdd(left[i][k], right[k], sum);
        hn::Store(sum, d, sums[panel][i] + j);
      }
    }
  }
}

template <typename T, int kRows = kTileRows>
void StreamFloats(const Panels& panels, const PanelProduct& product) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return StreamFloats<T, kRows - 1>(panels, product);
  }
  constexpr int kDepth = kRows <= 2 ? 4 : 2;
  const float* const a = product.a;
  const int64_t a_stride = product.a_stride, stride = panels.rows * kPanelWidth;
  const auto multiply = [=](const Panels& some, int64_t count, int64_t k, int64_t end,
                            Sums(*sums)[kRows]) HWY_ATTR {
    const T* const b = reinterpret_cast<const T*>(some.codes.data);
    for (; k + kDepth <= end; k += kDepth) {
      AddTerms<kRows, kDepth>(a + k, a_stride, b + k * kPanelWidth, stride, count, sums);
    }
    for (; k < end; ++k) {
      AddTerms<kRows, 1>(a + k, a_stride, b + k * kPanelWidth, stride, count, sums);
    }
  };
  ForEachStreams<kRows>(panels, product, SliceDepth(product.depth), multiply);
}

// The scales and zeros of one block of the first panel.
class BlockTerms {
 public:
  HWY_INLINE BlockTerms(const Panels& panels, int64_t block)
      : scales(Read(panels.scales, block, 1, own_scales_)),
        zeros(Read(panels.zeros, block, panels.zero, own_zeros_)) {}
  BlockTerms(const BlockTerms&) = delete;
  BlockTerms& operator=(const BlockTerms&) = delete;

  const float* const scales;
  const float* const zeros;

 private:
  static HWY_INLINE const float* Read(Codes all, int64_t block, float otherwise, float* own) {
    if (all.data == nullptr) {
      for (int64_t j = 0; j < kPanelWidth; j += kLanes)
        hn::Store(hn::Set(Full(), otherwise), Full(), own + j);
      return own;
    }
    const Codes row = all + block * kPanelWidth;
    FetchAheadOf<kPanelWidth * sizeof(float)>(row.data);
    if (row.dtype == DType::kFloat32) return reinterpret_cast<const float*>(row.data);
    narrow::Widen(row, 0, 1, own, kPanelWidth);
    return own;
  }

  HWY_ALIGN Sums own_scales_;
  HWY_ALIGN Sums own_zeros_;
};

HWY_INLINE void AddBlock(const BlockTerms& terms, int64_t column, Vector sum, Vector factor,
                         float* sums) {
  const Full d;
  sum = hn::Mul(sum, factor);
  hn::Store(hn::MulAdd(sum, hn::LoadU(d, terms.scales + column), hn::Load(d, sums + column)), d,
            sums + column);
}

// Each block's scale and zero are applied to its sums.
template <typename T>
void AddRowByBytes(const Panels& panel, const float* x, int64_t depth, float* y) {
  // All the columns if their sums fit the registers, so that memory is read in order.
  constexpr int kVectors = std::min<int64_t>(kPanelWidth / kLanes, 8);
  const Full d;
  const T* const codes = reinterpret_cast<const T*>(panel.codes.data);
  for (int64_t block = 0, begin = 0; begin < depth; ++block, begin += panel.block) {
    const int64_t end = std::min(begin + panel.block, depth);
    const BlockTerms terms(panel, block);
    for (int64_t column = 0; column < kPanelWidth; column += kVectors * kLanes) {
      Vector sums[kVectors], total = hn::Zero(d);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[v] = hn::Zero(d);
      for (int64_t row = begin; row < end; ++row) {
        const Vector factor = hn::Set(d, x[row]);
        const T* const b = codes + row * kPanelWidth + column;
        FetchAheadOf<kLineBytes>(b);
        total = hn::Add(total, factor);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          sums[v] = hn::MulAdd(factor, LoadFloats(d, b + v * kLanes), sums[v]);
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = column + v * kLanes;
        AddBlock(terms, at, hn::NegMulAdd(total, hn::LoadU(d, terms.zeros + at), sums[v]),
                 hn::Set(d, 1), y);
      }
    }
  }
}

template <typename T>
void StreamBytes(const Panels& panels, const PanelProduct& product) {
  const auto multiply = [&](const Panels& some, int64_t count, int64_t, int64_t depth,
                            Sums(*sums)[2]) HWY_ATTR {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t row = 0; row < product.rows; ++row) {
        AddRowByBytes<T>(some.From(i), product.a + row * product.a_stride, depth, sums[i][row]);
      }
    }
  };
  ForEachStreams<2>(panels, product, product.depth, multiply);
}

// Some elements of a row, each as `unit` times an integer of `kDigits` signed bytes, the lowest
// first. The bytes are in the order of a word's nibbles: those of its even rows, and then of its
// odd.
constexpr int kMiddleCode = 8;
constexpr int64_t kPartWords = 4;
constexpr int64_t kPartElements = kPartWords * kNibblesInWord;
template <int kDigits>
struct Digits {
  HWY_INLINE void Set(const float* given, int64_t count) {
    constexpr float kLargest = 127 << 8 * (kDigits - 1);
    const Full d;
    HWY_ALIGN float x[kPartElements] = {};
    if (count == kPartElements) {
#pragma GCC unroll 32
      for (int64_t i = 0; i < kPartElements; ++i) x[PlaceOf(i)] = given[i];
    } else {
      for (int64_t i = 0; i < count; ++i) x[PlaceOf(i)] = given[i];
    }
    Vector most = hn::Zero(d), poison = hn::Zero(d);  // NaN if an element is not finite.
    for (int64_t i = 0; i < kPartElements; i += kLanes) {
      most = hn::Max(most, hn::Abs(hn::Load(d, x + i)));
      poison = hn::MulAdd(hn::Load(d, x + i), hn::Zero(d), poison);
    }
    most = hn::MaxOfLanes(d, most);
    unit = hn::GetLane(most) / kLargest + hn::GetLane(hn::SumOfLanes(d, poison));
    Quads sum = hn::Zero(Words());
    for (int64_t i = 0; i < kPartElements; i += kLanes) {
      const Vector share = unit > 0 ? hn::Div(hn::Load(d, x + i), most) : hn::Zero(d);
      Quads rest = hn::NearestInt(hn::Mul(share, hn::Set(d, kLargest)));
      sum = hn::Add(sum, rest);
      for (auto& digit : bytes) {
        const Quads lowest = hn::ShiftRight<24>(hn::ShiftLeft<24>(rest));
        const hn::Rebind<int8_t, Words> narrow;
        hn::StoreU(hn::DemoteTo(narrow, lowest), narrow, digit + i);
        rest = hn::ShiftRight<8>(hn::Sub(rest, lowest));
      }
    }
    const int32_t whole = hn::GetLane(hn::SumOfLanes(Words(), sum));
    total = static_cast<float>(whole);
    middle = kMiddleCode * whole;
  }

  static constexpr int64_t PlaceOf(int64_t i) {
    return i - i % kNibblesInWord + i % 2 * 4 + i % kNibblesInWord / 2;
  }

  int8_t bytes[kDigits][kPartElements];
  float unit, total;
  int32_t middle;  // What they would sum to with kMiddleCode.
};

HWY_INLINE Quads Broadcast(const int8_t* quad) {
  int32_t word = 0;
  std::memcpy(&word, quad, sizeof word);
  return hn::Set(Words(), word);
}

template <bool kHasDot, int kDigits>
HWY_INLINE void AddRowByNibbles(const int32_t* codes, int64_t words, const Digits<kDigits>& x,
                                const BlockTerms& terms, float* sums) {
  const Words d;
  const Quads mask = hn::Set(d, 0x0f0f0f0f);
  for (int64_t column = 0; column < kPanelWidth; column += kLanes) {
    FetchAheadOf<kPartWords * kLanes * sizeof(int32_t), kPartWords * kPanelWidth * sizeof(int32_t)>(
        codes + column * words);
    Quads parts[kDigits];
#pragma GCC unroll 3
    for (Quads& part : parts) part = hn::Zero(d);
#pragma GCC unroll 4
    for (int64_t i = 0; i < kPartWords; ++i) {
      if (i == words) break;
      const Quads both = hn::LoadU(d, codes + i * kPanelWidth + column);
      const Quads halves[] = {hn::And(both, mask), hn::And(hn::ShiftRight<4>(both), mask)};
#pragma GCC unroll 6
      for (int at = 0; at < 2 * kDigits; ++at) {
        const Quads digits = Broadcast(x.bytes[at / 2] + i * kNibblesInWord + at % 2 * 4);
        parts[at / 2] = AddSmallDots<kHasDot>(parts[at / 2], halves[at % 2], digits);
      }
    }
    // Less the middle code times the total, the sum of three digits fits 32 bits.
    Quads sum = hn::Zero(d);
#pragma GCC unroll 3
    for (int i = kDigits - 1; i >= 0; --i)
      sum = hn::Add(hn::ShiftLeft<8>(sum), EndSmallDots<kHasDot>(parts[i]));
    sum = hn::Sub(sum, hn::Set(d, x.middle));
    const Vector total = hn::Set(Full(), x.total);
    const Vector zero =
        hn::Sub(hn::LoadU(Full(), terms.zeros + column), hn::Set(Full(), kMiddleCode));
    AddBlock(terms, column, hn::NegMulAdd(total, zero, hn::ConvertTo(Full(), sum)),
             hn::Set(Full(), x.unit), sums);
  }
}

// In integers, with each few elements of a row rounded to a fixed point.
template <bool kHasDot, int kDigits>
void StreamNibblesWith(const Panels& panels, const PanelProduct& whole) {
  constexpr int64_t kMostParts = 512;  // Of all rows, at a time.
  const int64_t part = std::gcd(panels.block, kPartElements);
  const int64_t parts = kMostParts / whole.rows;
  Digits<kDigits> digits[kMostParts];
  PanelProduct product = whole;
  for (int64_t start = 0; start < whole.depth; start += parts * part) {
    product.depth = std::min(parts * part, whole.depth - start);
    for (int64_t k = 0, at = 0; k < product.depth; k += part) {
      for (int64_t row = 0; row < whole.rows; ++row) {
        digits[at++].Set(whole.a + row * whole.a_stride + start + k,
                         std::min(part, product.depth - k));
      }
    }
    const auto multiply = [&](const Panels& some, int64_t count, int64_t, int64_t depth,
                              Sums(*sums)[kMostNibbleRows]) HWY_ATTR {
      const Panels each[kMostStreams] = {some, some.From(count / 2), some.From(count - 1)};
      const Digits<kDigits>* x = digits;
      for (int64_t k = start; k < start + depth; k += part, x += whole.rows) {
        const int64_t words = CeilDiv(std::min(part, start + depth - k), kNibblesInWord);
        const int64_t block = k / panels.block;
        for (int64_t i = 0; i < count; ++i) {
          const BlockTerms terms(each[i], block);
          const auto* codes = reinterpret_cast<const int32_t*>(each[i].codes.data) +
                              k / kNibblesInWord * kPanelWidth;
          for (int64_t row = 0; row < whole.rows; ++row) {
            words == kPartWords
                ? AddRowByNibbles<kHasDot>(codes, kPartWords, x[row], terms, sums[i][row])
                : AddRowByNibbles<kHasDot>(codes, words, x[row], terms, sums[i][row]);
          }
        }
      }
    };
    ForEachStreams<kMostNibbleRows>(panels, product, product.depth, multiply);
    product.bias = nullptr;
    product.adds = true;
  }
}

void StreamNibbles(const Panels& panels, const PanelProduct& product) {
  if (CurrentTarget().has_dot_product) {
    (panels.allows_16_bits ? StreamNibblesWith<true, 2> : StreamNibblesWith<true, 3>)(panels,
                                                                                      product);
  } else {
    (panels.allows_16_bits ? StreamNibblesWith<false, 2> : StreamNibblesWith<false, 3>)(panels,
                                                                                        product);
  }
}

template <typename T>
void WidenFloats(const Panels& panels, int64_t begin, int64_t end, float* y) {
  const T* const codes = reinterpret_cast<const T*>(panels.codes.data) + begin * kPanelWidth;
#pragma GCC unroll 4
  for (int64_t i = 0; i < (end - begin) * kPanelWidth; i += kLanes) {
    hn::StoreU(LoadFloats(Full(), codes + i), Full(), y + i);
  }
}

template <typename T>
HWY_INLINE Vector LoadCodes(const std::byte* codes, int64_t row, int64_t column) {
  if constexpr (std::is_same_v<T, Nibbles>) {
    const auto* words =
        reinterpret_cast<const int32_t*>(codes) + row / kNibblesInWord * kPanelWidth;
    const auto shift = static_cast<int>(row % kNibblesInWord * 4);
    const Quads code = hn::ShiftRightSame(hn::LoadU(Words(), words + column), shift);
    return hn::ConvertTo(Full(), hn::And(code, hn::Set(Words(), 15)));
  } else {
    return LoadFloats(Full(), reinterpret_cast<const T*>(codes) + row * kPanelWidth + column);
  }
}

template <typename T>
void WidenIntegers(const Panels& given, int64_t begin, int64_t end, float* y) {
  const Panels panels = given;  // No store can alias a copy.
  const Full d;
  for (int64_t row = begin; row < end;) {
    const int64_t block = row / panels.block;
    const BlockTerms terms(panels, block);
    for (; row < std::min(end, (block + 1) * panels.block); ++row, y += kPanelWidth) {
#pragma GCC unroll 4
      for (int64_t at = 0; at < kPanelWidth; at += kLanes) {
        const Vector code =
            hn::Sub(LoadCodes<T>(panels.codes.data, row, at), hn::LoadU(d, terms.zeros + at));
        hn::StoreU(hn::Mul(code, hn::LoadU(d, terms.scales + at)), d, y + at);
      }
    }
  }
}

struct Format {
  DType dtype;
  bool nibbles;
  int64_t most_rows_to_stream;  // With more, widening a slice once costs less.
  void (*stream)(const Panels&, const PanelProduct&);
  void (*widen)(const Panels&, int64_t, int64_t, float*);
};

constexpr Format kFormats[] = {
    {DType::kFloat32, false, kTileRows, StreamFloats<float>, WidenFloats<float>},
    {DType::kBfloat16, false, kTileRows, StreamFloats<Brain>, WidenFloats<Brain>},
    {DType::kFloat16, false, kTileRows, StreamFloats<Half>, WidenFloats<Half>},
    {DType::kInt8, false, 2, StreamBytes<int8_t>, WidenIntegers<int8_t>},
    {DType::kUint8, false, 2, StreamBytes<uint8_t>, WidenIntegers<uint8_t>},
    {DType::kUint8, true, kMostNibbleRows, StreamNibbles, WidenIntegers<Nibbles>},
};

const Format& FormatOf(const Panels& panels) {
  const Format* format = kFormats;
  while (format->dtype != panels.codes.dtype || format->nibbles != panels.nibbles) ++format;
  return *format;
}

void WidenRows(const Panels& panels, int64_t begin, int64_t end, float* y) {
  FormatOf(panels).widen(panels, begin, end, y);
}

int64_t MostRowsToStream(const Panels& panels) {
  const bool splits_words = panels.nibbles && panels.block % kNibblesInWord != 0;
  return splits_words ? 0 : FormatOf(panels).most_rows_to_stream;
}

void StreamPanels(const Panels& panels, const PanelProduct& product) {
  FormatOf(panels).stream(panels, product);
}

}  // namespace aliquot::ops::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops::narrow {

HWY_EXPORT(WidenRows);
HWY_EXPORT(MostRowsToStream);
HWY_EXPORT(StreamPanels);

void WidenRows(const Panels& panels, int64_t begin, int64_t end, float* y) {
  HWY_DYNAMIC_DISPATCH(WidenRows)(panels, begin, end, y);
}

int64_t MostRowsToStream(const Panels& panels) {
  return HWY_DYNAMIC_DISPATCH(MostRowsToStream)(panels);
}

void StreamPanels(const Panels& panels, const simd::PanelProduct& product) {
  HWY_DYNAMIC_DISPATCH(StreamPanels)(panels, product);
}

}  // namespace aliquot::ops::narrow
#endif
