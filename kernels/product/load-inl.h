// Loads vectors of floats from narrower numbers.
// Include it after <hwy/highway.h>, once for each target.
#if defined(ALIQUOT_LOAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ALIQUOT_LOAD_INL_H
#undef ALIQUOT_LOAD_INL_H
#else
#define ALIQUOT_LOAD_INL_H
#endif

#include <cstdint>
#include <type_traits>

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
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || HWY_ARCH_ARM_A64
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

}  // namespace aliquot::ops::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
