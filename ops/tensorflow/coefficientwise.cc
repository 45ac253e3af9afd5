// TensorFlow's coefficient-wise ops that ONNX lacks, and the gradients of the activations.
#include <cmath>

#include "ops/elementwise/elementwise.h"

namespace aliquot::ops {
namespace {

// Integers wrap around.
template <typename T>
T SquaredDifference(T a, T b) {
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  const Wide difference = static_cast<Wide>(a) - static_cast<Wide>(b);
  return static_cast<T>(difference * difference);
}

// A gradient's inputs have one shape, so its loop has no steps and the compiler can vectorise it.
template <typename Function>
absl::StatusOr<ElementLoop> GradientLoop(const PrepareContext& node, Function function) {
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, node.input(0).dtype));
  if (node.input(0).shape != node.input(1).shape) {
    return Invalid("its inputs have the shapes ", node.input(0).shape, " and ", node.input(1).shape,
                   ", which must be equal");
  }
  return Dispatch(Reals(), node.input(0).dtype, [&]<typename T>(T) {
    return ElementLoop{DTypeOf<T>(), [function](const ElementRun& run) {
                         const T* first = run.input<T>(0);
                         const T* second = run.input<T>(1);
                         T* output = reinterpret_cast<T*>(run.output);
#pragma omp simd
                         for (int64_t i = 0; i < run.count; ++i) {
                           output[i] = function(first[i], second[i]);
                         }
                       }};
  });
}

template <typename Function>
void RegisterGradient(std::string name, Function function) {
  RegisterElementwise(std::move(name), {2}, {},
                      [=](const PrepareContext& node) { return GradientLoop(node, function); });
}

}  // namespace

// In the gradients, x is the activation's input, y its output, and dy the gradient that arrives.
void RegisterCoefficientwise() {
  RegisterElementwise<1>("Rsqrt", Reals(), [](auto x) { return 1 / std::sqrt(x); });
  RegisterElementwise<1>("Square", Numbers(),
                         []<typename T>(T x) { return SquaredDifference(x, T(0)); });
  RegisterElementwise<2>("SquaredDifference", Numbers(),
                         [](auto a, auto b) { return SquaredDifference(a, b); });

  RegisterGradient("ReluGrad", []<typename T>(T dy, T x) { return dy * T(x > 0); });
  RegisterGradient("Relu6Grad", []<typename T>(T dy, T x) { return dy * T(x > 0 && x < 6); });
  RegisterGradient("EluGrad", [](auto dy, auto y) { return y < 0 ? dy * (y + 1) : dy; });
  RegisterGradient("SeluGrad", []<typename T>(T dy, T y) {
    constexpr T kScale = 1.0507009873554805;
    constexpr T kScaledAlpha = 1.7580993408473769;
    return dy * (y < 0 ? y + kScaledAlpha : kScale);
  });
  RegisterGradient("SoftplusGrad", [](auto dy, auto x) { return dy / (1 + std::exp(-x)); });
  RegisterGradient("SoftsignGrad",
                   [](auto dy, auto x) { return dy / ((1 + std::abs(x)) * (1 + std::abs(x))); });
  RegisterGradient("SigmoidGrad", [](auto y, auto dy) { return dy * y * (1 - y); });
  RegisterGradient("TanhGrad", [](auto y, auto dy) { return dy * (1 - y * y); });
  RegisterElementwise("LeakyReluGrad", {2}, {{"alpha", 0.2F}}, [](const PrepareContext& node) {
    const float alpha = node.attribute<float>("alpha");
    return GradientLoop(node, [=](auto dy, auto x) { return x > 0 ? dy : dy * alpha; });
  });
}

}  // namespace aliquot::ops
