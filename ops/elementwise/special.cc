// The rarer coefficient-wise ops: trigonometry, IsInf, and those on bits.
#include <cmath>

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
    {"Cosh", coshf, cosh},    {"Sinh", sinhf, sinh},    {"Tan", tanf, tan}};

absl::StatusOr<ElementLoop> IsInfLoop(const PrepareContext& node) {
  const bool negative = node.attribute<int64_t>("detect_negative") != 0;
  const bool positive = node.attribute<int64_t>("detect_positive") != 0;
  return LoopFor<1>(node, Reals(),
                    [=](auto x) { return std::isinf(x) && (x < 0 ? negative : positive); });
}

enum class BitOp : uint8_t { kAnd, kOr, kXor, kNot, kLeft, kRight };

template <typename T>
void CombineBits(BitOp op, const ElementRun& run) {
  T* y = reinterpret_cast<T*>(run.output);
  for (int64_t i = 0; i < run.count; ++i) {
    const uint64_t a = run.input<T>(0)[i * run.steps[0]];
    const uint64_t b = op == BitOp::kNot ? UINT64_MAX : run.input<T>(1)[i * run.steps[1]];
    y[i] = static_cast<T>(op == BitOp::kAnd    ? a & b
                          : op == BitOp::kOr   ? a | b
                          : op <= BitOp::kNot  ? a ^ b
                          : b >= 8 * sizeof(T) ? 0
                          : op == BitOp::kLeft ? a << b
                                               : a >> b);
  }
}

absl::StatusOr<ElementLoop> BitLoop(const PrepareContext& node, BitOp op) {
  const DType dtype = node.input(0).dtype;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  const std::string_view name = NameOf(dtype);
  if (!name.starts_with("uint") && (op >= BitOp::kLeft || !name.starts_with("int"))) {
    return UnsupportedType(dtype);
  }
  const size_t size = SizeOf(dtype);
  const auto combine = size == 1   ? CombineBits<uint8_t>
                       : size == 2 ? CombineBits<uint16_t>
                       : size == 4 ? CombineBits<uint32_t>
                                   : CombineBits<uint64_t>;
  return ElementLoop{dtype, [=](const ElementRun& run) { combine(op, run); }};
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
