// The instruction set that the loops run on, and the sizes that follow from it. A source that
// includes Highway includes this first, and so is compiled for just these targets.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

// Each further target costs build time, and vectors of unknown size cannot be kept in an array.
#ifdef __x86_64__
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

// The vectors in a row of a tile, for the target that is being compiled. With kTileRows rows, the
// sums and their operands fill 29 of 32 registers, or 15 of 16.
#define ALIQUOT_TILE_VECTORS (HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2)

namespace aliquot::ops {

inline constexpr int kTileRows = 6;
// The columns in a panel of a product's weights, on every target.
inline constexpr int64_t kPanelWidth = 64;

struct Target {
  std::string_view name;
  int64_t lanes = 0;             // The floats in a vector.
  int64_t tile_vectors = 0;      // ALIQUOT_TILE_VECTORS.
  bool has_dot_product = false;  // Of four bytes, in one instruction.
};

// Names the best target that may be used. It is read once, when the library is loaded.
inline constexpr const char* kTargetVariable = "ALIQUOT_MAX_TARGET";

// The best that the processor has and the variable allows.
const Target& CurrentTarget();
// The channels in a block of a blocked image.
inline int64_t BlockSize() { return CurrentTarget().lanes; }

// What is wrong with the variable; empty if nothing is.
std::string_view TargetVariableError();

// For tests: all that the processor can run, the best last, and a switch to one of them. No other
// thread may be in a loop meanwhile, and nothing that was packed before may be used after.
std::span<const Target> RunnableTargets();
void UseTarget(std::string_view name);

}  // namespace aliquot::ops
