// The dot product of the four bytes in each 32-bit lane, which Highway 1.0 lacks.
// Include it after <hwy/highway.h>, once for each target.
#if defined(ALIQUOT_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ALIQUOT_DOT_INL_H
#undef ALIQUOT_DOT_INL_H
#else
#define ALIQUOT_DOT_INL_H
#endif

#include <cstdint>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::narrow::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Words = hn::CappedTag<int32_t, 16>;
using Quads = hn::Vec<Words>;

// Adds to `sums` the products of `left` by the signed bytes of `right`. `left` is unsigned, but on
// Arm it is signed. `kHasInstruction` is Target::has_dot_product. Without that, x86 saturates the
// sum of each two neighbouring products to 16 bits.
template <bool kHasInstruction>
HWY_INLINE Quads AddDots(Quads sums, Quads left, Quads right);

// The same for `left` from 0 to 15, at most eight times from zero. EndSmallDots gives the sums.
template <bool kHasInstruction>
HWY_INLINE Quads AddSmallDots(Quads sums, Quads left, Quads right);
template <bool kHasInstruction>
HWY_INLINE Quads EndSmallDots(Quads sums);

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3

using Shorts = hn::Repartition<int16_t, Words>;

#if HWY_TARGET == HWY_AVX3
#define ALIQUOT_X86(name) _mm512_##name
#define ALIQUOT_VNNI(sums, a, b) asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#elif HWY_TARGET == HWY_AVX2
#define ALIQUOT_X86(name) _mm256_##name
#define ALIQUOT_VNNI(sums, a, b) asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#else
#define ALIQUOT_X86(name) _mm_##name
#define ALIQUOT_VNNI(sums, a, b) HWY_ABORT("no processor has VNNI without AVX2")
#endif

template <bool kHasInstruction>
HWY_INLINE Quads EndSmallDots(Quads sums) {
  if constexpr (kHasInstruction) return sums;
  return {ALIQUOT_X86(madd_epi16)(sums.raw, hn::Set(Shorts(), 1).raw)};
}

template <bool kHasInstruction>
HWY_INLINE Quads AddDots(Quads sums, Quads left, Quads right) {
  if constexpr (kHasInstruction) {
    ALIQUOT_VNNI(sums.raw, left.raw, right.raw);
  } else {
    sums = hn::Add(sums, EndSmallDots<false>({ALIQUOT_X86(maddubs_epi16)(left.raw, right.raw)}));
    asm("" : "+v"(sums.raw));  // Or GCC regroups the additions, and runs out of registers.
  }
  return sums;
}

template <bool kHasInstruction>
HWY_INLINE Quads AddSmallDots(Quads sums, Quads left, Quads right) {
  if constexpr (kHasInstruction) return AddDots<true>(sums, left, right);
  return {ALIQUOT_X86(add_epi16)(sums.raw, ALIQUOT_X86(maddubs_epi16)(left.raw, right.raw))};
}

#undef ALIQUOT_X86
#undef ALIQUOT_VNNI

#else

template <bool kHasInstruction>
HWY_INLINE Quads AddDots(Quads sums, Quads left, Quads right) {
#if HWY_ARCH_ARM_A64
  if constexpr (kHasInstruction) {
    asm(".arch armv8.2-a+crypto+dotprod\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums.raw)
        : "w"(left.raw), "w"(right.raw));
    return sums;
  }
  const int8x16_t a = vreinterpretq_s8_s32(left.raw), b = vreinterpretq_s8_s32(right.raw);
  return Quads(vaddq_s32(sums.raw, vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b))),
                                              vpaddlq_s16(vmull_high_s8(a, b)))));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    const Quads a = hn::And(hn::ShiftRightSame(left, shift), hn::Set(Words(), 255));
    sums = hn::Add(sums, hn::Mul(a, hn::ShiftRight<24>(hn::ShiftLeftSame(right, 24 - shift))));
  }
  return sums;
#endif
}

template <bool kHasInstruction>
HWY_INLINE Quads AddSmallDots(Quads sums, Quads left, Quads right) {
  return AddDots<kHasInstruction>(sums, left, right);
}

template <bool kHasInstruction>
HWY_INLINE Quads EndSmallDots(Quads sums) {
  return sums;
}

#endif

}  // namespace aliquot::ops::narrow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
