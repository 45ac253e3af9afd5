// The rarer coefficient-wise ops: trigonometry, Expm1, Log1p, IsInf, and those on bits.
#include <cmath>
#include <utility>

#include "ops/elementwise/elementwise.h"

namespace aliquot::ops {
namespace {

struct RealFunction {
  const char* op;
  float (*single)(float);
  double (*twofold)(double);
};

constexpr RealFunction kRealFunctions[] = {
    {"Acos", acosf, acos},    {"Acosh", acoshf, acosh}, {"Asin", asinf, asin},
    {"Asinh", asinhf, asinh}, {"Atan", atanf, atan},    {"Atanh", atanhf, atanh},
    {"Cosh", coshf, cosh},    {"Sinh", sinhf, sinh},    {"Tan", tanf, tan},
    {"Expm1", expm1f, expm1}, {"Log1p", log1pf, log1p}};

absl::StatusOr<ElementLoop> IsInfLoop(const PrepareContext& node) {
  const bool negative = node.attribute<int64_t>("detect_negative") != 0;
  const bool positive = node.attribute<int64_t>("detect_positive") != 0;
  return LoopFor<1>(node, Reals(),
                    [=](auto x) { return std::isinf(x) && (x < 0 ? negative : positive); });
}

enum class BitOp : uint8_t { kAnd, kOr, kXor, kNot, kLeft, kRight };

// A signed `a` has its sign in all its upper bits, and a negative `b` counts as a large one.
template <typename T>
void CombineBits(BitOp op, const ElementRun& run) {
  T* y = reinterpret_cast<T*>(run.output);
  for (int64_t i = 0; i < run.count; ++i) {
    const T a = run.input<T>(0)[i * run.steps[0]];
    const auto bits = static_cast<uint64_t>(+a);
    const auto b =
        op == BitOp::kNot ? UINT64_MAX : static_cast<uint64_t>(+run.input<T>(1)[i * run.steps[1]]);
    const bool stays = b < 8 * sizeof(T);
    y[i] = static_cast<T>(op == BitOp::kAnd    ? bits & b
                          : op == BitOp::kOr   ? bits | b
                          : op <= BitOp::kNot  ? bits ^ b
                          : op == BitOp::kLeft ? (stays ? bits << b : 0)
                          : stays              ? a >> b
                                               : -int{std::cmp_less(a, 0)});
  }
}

absl::StatusOr<ElementLoop> BitLoop(const PrepareContext& node, BitOp op) {
  using Integers = Types<int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>;
  const DType dtype = node.input(0).dtype;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  return Dispatch(Integers(), dtype, [&]<typename T>(T) {
    return ElementLoop{dtype, [op](const ElementRun& run) { CombineBits<T>(op, run); }};
  });
}

absl::StatusOr<ElementLoop> ShiftLoop(const PrepareContext& node) {
  const std::string& direction = node.attribute<std::string>("direction");
  if (direction != "LEFT" && direction != "RIGHT") {
    return Invalid("'direction' is '", direction, "', not LEFT or RIGHT");
  }
  return BitLoop(node, direction == "LEFT" ? BitOp::kLeft : BitOp::kRight);
}

}  // namespace

void RegisterSpecialFunctions() {
  for (const RealFunction& each : kRealFunctions) {
    RegisterElementwise(each.op, {1}, {},
                        [&each](const PrepareContext& node) -> absl::StatusOr<ElementLoop> {
                          if (node.input(0).dtype == DType::kFloat32)
                            return LoopOf<float>(each.single);
                          return LoopFor<1>(node, Types<double>(), each.twofold);
                        });
  }
  RegisterElementwise("IsInf", {1}, {{"detect_negative", 1}, {"detect_positive", 1}}, IsInfLoop);
  constexpr const char* kBitOps[] = {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"};
  for (int i = 0; i < std::ssize(kBitOps); ++i) {
    const auto op = static_cast<BitOp>(i);
    RegisterElementwise(kBitOps[i], {op == BitOp::kNot ? 1 : 2}, {},
                        [op](const PrepareContext& node) { return BitLoop(node, op); });
  }
  RegisterElementwise("BitShift", {2}, {{"direction", ""}}, ShiftLoop);
}

}  // namespace aliquot::ops
