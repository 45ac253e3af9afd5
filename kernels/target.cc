#include "kernels/target.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include <absl/strings/ascii.h>
#include <hwy/targets.h>

#if HWY_ARCH_X86_64
#include <cpuid.h>
#elif HWY_ARCH_ARM_A64
#include <sys/auxv.h>
#endif

namespace aliquot::ops {
namespace {

struct KnownTarget {
  Target target;
  int64_t highway;  // The bit of the loops that it runs.
  bool runs;
};

// From the least to the best.
std::vector<KnownTarget> KnownTargets() {
  constexpr int64_t kBaseLanes = HWY_STATIC_TARGET == HWY_SCALAR ? 1 : 4;
#if HWY_ARCH_X86_64
  const int64_t supported = hwy::SupportedTargets();
  const auto has = [&](int64_t bit) { return (supported & HWY_TARGETS & bit) != 0; };
  const auto leaf_seven = [](unsigned subleaf) {
    struct {
      unsigned a = 0, b = 0, c = 0, d = 0;
    } bits;
    __get_cpuid_count(7, subleaf, &bits.a, &bits.b, &bits.c, &bits.d);
    return bits;
  };
  const bool narrow_dot = (leaf_seven(1).a & bit_AVXVNNI) != 0;
  const bool wide_dot = (leaf_seven(0).c & bit_AVX512VNNI) != 0;
  constexpr int64_t kPortable = HWY_TARGETS & (HWY_EMU128 | HWY_SCALAR);
  return {{{"portable", kBaseLanes, 2, false}, kPortable, kPortable != 0},
          {{"sse4", 4, 2, false}, HWY_SSE4, has(HWY_SSE4)},
          {{"avx2", 8, 2, false}, HWY_AVX2, has(HWY_AVX2)},
          {{"avx2_vnni", 8, 2, true}, HWY_AVX2, has(HWY_AVX2) && narrow_dot},
          {{"avx512", 16, 4, false}, HWY_AVX3, has(HWY_AVX3)},
          {{"avx512_vnni", 16, 4, true}, HWY_AVX3, has(HWY_AVX3) && wide_dot}};
#elif HWY_ARCH_ARM_A64
  const bool dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  return {{{"neon", kBaseLanes, 4, false}, HWY_STATIC_TARGET, true},
          {{"neon_dot", kBaseLanes, 4, true}, HWY_STATIC_TARGET, dot}};
#else
  return {{{"portable", kBaseLanes, 2, false}, HWY_STATIC_TARGET, true}};
#endif
}

struct TargetChoice {
  TargetChoice() {
    for (const KnownTarget& each : known) {
      if (each.runs) runnable.push_back(each.target);
    }
    current = runnable.back();
    const char* cap = std::getenv(kTargetVariable);
    if (cap == nullptr || *cap == '\0' || CapAt(absl::AsciiStrToLower(cap))) return;
    error = std::string(kTargetVariable) + " is '" + cap + "', not one of";
    for (const KnownTarget& each : known) error.append(" ").append(each.target.name);
  }

  // False if no target has that name.
  bool CapAt(std::string_view name) {
    const auto is_named = [&](const KnownTarget& each) { return each.target.name == name; };
    const auto cap = std::ranges::find_if(known, is_named);
    if (cap == known.end()) return false;
    const KnownTarget* best = &*std::ranges::find_if(known, &KnownTarget::runs);
    for (auto each = known.begin(); each <= cap; ++each) best = each->runs ? &*each : best;
    current = best->target;
    hwy::DisableTargets(best->highway - 1);  // Highway's better targets have lower bits.
    return true;
  }

  const std::vector<KnownTarget> known = KnownTargets();
  std::vector<Target> runnable;
  Target current;
  std::string error;
};

TargetChoice& TheChoice() {
  static auto* const choice = new TargetChoice;
  return *choice;
}

// Highway must know of a cap before any loop runs.
[[maybe_unused]] const Target& kChosenAtLoad = CurrentTarget();

}  // namespace

const Target& CurrentTarget() { return TheChoice().current; }

std::string_view TargetVariableError() { return TheChoice().error; }

std::span<const Target> RunnableTargets() { return TheChoice().runnable; }

void UseTarget(std::string_view name) { TheChoice().CapAt(name); }

}  // namespace aliquot::ops
