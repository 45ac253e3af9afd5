// Coefficient-wise ops with several inputs.
#include <cmath>
#include <stdexcept>

#include "kernels/simd.h"
#include "ops/elementwise/elementwise.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {
namespace {

using AllNumbers =
    Types<float, double, int32_t, int64_t, int8_t, uint8_t, int16_t, uint16_t, uint32_t, uint64_t>;
using AllAndBool = Types<float, double, int32_t, int64_t, int8_t, uint8_t, int16_t, uint16_t,
                         uint32_t, uint64_t, bool>;
using AllButFloat =
    Types<double, int32_t, int64_t, int8_t, uint8_t, int16_t, uint16_t, uint32_t, uint64_t>;

// Integers wrap around, as they do in NumPy.
template <typename Operation>
struct Wrapping {
  template <typename T>
  T operator()(T a, T b) const {
    using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
    return static_cast<T>(Operation()(static_cast<Wide>(a), static_cast<Wide>(b)));
  }
};

template <typename T>
T Divide(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0) throw std::domain_error("an integer is divided by zero");
    if (std::cmp_equal(b, -1)) return Wrapping<std::minus<>>()(T(0), a);
  }
  return static_cast<T>(a / b);
}

// With the sign of `a` if `truncated`, and otherwise of `b`.
template <typename T>
T Remainder(T a, T b, bool truncated) {
  T rest;
  if constexpr (std::is_integral_v<T>) {
    rest = Wrapping<std::minus<>>()(a, Wrapping<std::multiplies<>>()(Divide(a, b), b));
  } else {
    rest = std::fmod(a, b);
    if (!truncated && rest == 0) return std::copysign(rest, b);
  }
  return !truncated && rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename T, typename Exponent>
T Power(T base, Exponent exponent) {
  if constexpr (std::is_floating_point_v<T>) {
    return exponent == 2 ? base * base : std::pow(base, static_cast<T>(exponent));
  } else {
    // A long double holds every int64.
    const long double power = std::pow(static_cast<long double>(base), exponent);
    if (power >= std::numeric_limits<T>::min() && power <= std::numeric_limits<T>::max()) {
      return static_cast<T>(power);
    }
    throw std::domain_error("a power does not fit its integer type");
  }
}

template <typename Function>
void RegisterVectorized(std::string name, Arithmetic arithmetic, Function function) {
  RegisterElementwise(
      std::move(name), {2}, {}, [=](const PrepareContext& node) -> absl::StatusOr<ElementLoop> {
        if (!CheckInputTypes(node, DType::kFloat32).ok()) {
          return LoopFor<2>(node, AllButFloat(), function);
        }
        return ElementLoop{DType::kFloat32, [arithmetic](const ElementRun& run) {
                             simd::Combine(arithmetic, run.input<float>(0), run.steps[0],
                                           run.input<float>(1), run.steps[1],
                                           reinterpret_cast<float*>(run.output), run.count);
                           }};
      });
}

absl::StatusOr<ElementLoop> PowLoop(const PrepareContext& node) {
  if (CheckInputTypes(node, DType::kFloat32).ok()) {
    return ElementLoop{
        DType::kFloat32,
        [any = LoopOf<float, float>(Power<float, float>).run](const ElementRun& run) {
          const float* x = run.input<float>(0);
          float* y = reinterpret_cast<float*>(run.output);
          if (run.steps[1] != 0 || *run.input<float>(1) != 2) return any(run);
          simd::Combine(Arithmetic::kMul, x, run.steps[0], x, run.steps[0], y, run.count);
        }};
  }
  return Dispatch(Numbers(), node.input(0).dtype, [&]<typename T>(T) {
    return Dispatch(Numbers(), node.input(1).dtype, []<typename Exponent>(Exponent) {
      return LoopOf<T, Exponent>(Power<T, Exponent>);
    });
  });
}

absl::StatusOr<ElementLoop> ModLoop(const PrepareContext& node) {
  const bool truncated = node.attribute<int64_t>("fmod") != 0;
  return LoopFor<2>(node, AllNumbers(), [=](auto a, auto b) { return Remainder(a, b, truncated); });
}

absl::StatusOr<ElementLoop> WhereLoop(const PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kBool, 0, 1));
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, node.input(1).dtype, 1));
  return Dispatch(AllAndBool(), node.input(1).dtype, []<typename T>(T) {
    return LoopOf<bool, T, T>([](bool condition, T a, T b) { return condition ? a : b; });
  });
}

}  // namespace

// Sum, Mean, Max and Min of any number of inputs become chains of ops with two, so that each step
// can work in place and each input can go as soon as it is used.
void ChainVariadicOp(Rewriter& at) {
  const std::string& op = at.node().op;
  const bool is_mean = op == "Mean";
  const bool adds = is_mean || op == "Sum";
  if (!adds && ((op != "Max" && op != "Min") || at.node().inputs.size() == 2)) return;
  const std::vector<ValueId> terms = at.node().inputs;
  if (terms.empty()) return at.Fail(Invalid("it has no inputs"));
  if (terms.size() == 1) return at.Finish("Identity", terms, at.node().attributes);
  const std::string binary = adds ? "Add" : op;
  ValueId partial = terms[0];
  for (size_t i = 1; i + 1 < terms.size(); ++i) partial = at.Add(binary, {partial, terms[i]});
  if (!is_mean) return at.Finish(binary, {partial, terms.back()}, at.node().attributes);
  const ValueId sum = at.Add(binary, {partial, terms.back()}, at.node().attributes);
  at.Finish("Div", {sum, at.AddScalar(static_cast<float>(terms.size()), sum)});
}

void RegisterArithmetic() {
  RegisterVectorized("Add", Arithmetic::kAdd, Wrapping<std::plus<>>());
  RegisterVectorized("Sub", Arithmetic::kSub, Wrapping<std::minus<>>());
  RegisterVectorized("Mul", Arithmetic::kMul, Wrapping<std::multiplies<>>());
  RegisterVectorized("Div", Arithmetic::kDiv, [](auto a, auto b) { return Divide(a, b); });
  RegisterVectorized("Max", Arithmetic::kMax,
                     [](auto a, auto b) { return a > b || std::isnan(a) ? a : b; });
  RegisterVectorized("Min", Arithmetic::kMin,
                     [](auto a, auto b) { return a < b || std::isnan(a) ? a : b; });
  RegisterElementwise("Pow", {2}, {}, PowLoop);
  RegisterElementwise("Mod", {2}, {{"fmod", 0}}, ModLoop);
  RegisterElementwise("Where", {3}, {}, WhereLoop);
  RegisterElementwise<2>("PRelu", Numbers(), [](auto x, auto slope) {
    return x < 0 ? Wrapping<std::multiplies<>>()(x, slope) : x;
  });
  RegisterElementwise<2>("Equal", AllAndBool(), std::equal_to<>());
  RegisterElementwise<2>("Greater", AllNumbers(), std::greater<>());
  RegisterElementwise<2>("GreaterOrEqual", AllNumbers(), std::greater_equal<>());
  RegisterElementwise<2>("Less", AllNumbers(), std::less<>());
  RegisterElementwise<2>("LessOrEqual", AllNumbers(), std::less_equal<>());
  RegisterElementwise<2>("And", Bools(), std::logical_and<>());
  RegisterElementwise<2>("Or", Bools(), std::logical_or<>());
  RegisterElementwise<2>("Xor", Bools(), std::not_equal_to<>());
}

}  // namespace aliquot::ops
