#include "ops/elementwise/activation.h"

#include <cmath>
#include <map>
#include <numbers>

#include "ops/elementwise/elementwise.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {
namespace {

template <typename T>
T Clip(T x, T low, T high) {
  return std::min(std::max(x, low), high);
}

double Evaluate(Activation activation, double x) {
  const double alpha = activation.alpha;
  const double beta = activation.beta;
  const auto sigmoid = [](double value) { return 1 / (1 + std::exp(-value)); };
  // clang-format off
  switch (activation.function) {
    case Function::kNone: return x;
    case Function::kClip: return Clip(x, alpha, beta);
    case Function::kLeakyRelu: return x < 0 ? alpha * x : x;
    case Function::kElu: return beta * (x < 0 ? alpha * std::expm1(x) : x);
    case Function::kHardSigmoid: return Clip(alpha * x + beta, 0.0, 1.0);
    case Function::kHardSwish: return x * Clip(x / 6 + 0.5, 0.0, 1.0);
    case Function::kSigmoid: return sigmoid(x);
    case Function::kSilu: return x * sigmoid(x);
    case Function::kTanh: return std::tanh(x);
    case Function::kGelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Function::kGeluTanh:
      return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x));
    case Function::kExp: return std::exp(x);
    case Function::kErf: return std::erf(x);
    case Function::kSqrt: return std::sqrt(x);
    case Function::kAbs: return std::abs(x);
    case Function::kNeg: return -x;
    case Function::kReciprocal: return 1 / x;
    case Function::kFloor: return std::floor(x);
    case Function::kCeil: return std::ceil(x);
    case Function::kRound: return std::nearbyint(x);
    case Function::kSin: return std::sin(x);
    case Function::kCos: return std::cos(x);
  }
  // clang-format on
  return x;
}

// An op whose `alpha` and `beta` are the attributes of those names, or else the values here.
struct Definition {
  Activation activation;
  Attributes attributes = {};
  std::string beta_name = "beta";
};

const std::map<std::string, Definition, std::less<>>& Definitions() {
  static const auto* const definitions = new std::map<std::string, Definition, std::less<>>{
      {"Abs", {{Function::kAbs}}},
      {"Ceil", {{Function::kCeil}}},
      {"Cos", {{Function::kCos}}},
      {"Elu", {{Function::kElu, 1, 1}, {{"alpha", 1.0f}}}},
      {"Erf", {{Function::kErf}}},
      {"Exp", {{Function::kExp}}},
      {"Floor", {{Function::kFloor}}},
      {"Gelu", {{Function::kGelu}, {{"approximate", "none"}}}},
      {"HardSigmoid", {{Function::kHardSigmoid}, {{"alpha", 0.2f}, {"beta", 0.5f}}}},
      {"HardSwish", {{Function::kHardSwish}}},
      {"LeakyRelu", {{Function::kLeakyRelu}, {{"alpha", 0.01f}}}},
      {"Neg", {{Function::kNeg}}},
      {"Reciprocal", {{Function::kReciprocal}}},
      {"Relu", {{Function::kClip, 0, kInfinity}}},
      {"Round", {{Function::kRound}}},
      {"Selu", {{Function::kElu}, {{"alpha", 1.6732632f}, {"gamma", 1.0507010f}}, "gamma"}},
      {"Sigmoid", {{Function::kSigmoid}}},
      {"Sin", {{Function::kSin}}},
      {"Sqrt", {{Function::kSqrt}}},
      {"Tanh", {{Function::kTanh}}},
      {"_Silu", {{Function::kSilu}}},
  };
  return *definitions;
}

absl::StatusOr<Activation> Resolve(const Definition& definition, const Attributes& attributes) {
  Activation activation = definition.activation;
  if (attributes.Find("alpha") != nullptr) activation.alpha = attributes.Get<float>("alpha");
  if (attributes.Find(definition.beta_name) != nullptr) {
    activation.beta = attributes.Get<float>(definition.beta_name);
  }
  if (activation.function != Function::kGelu) return activation;
  const auto& approximate = attributes.Get<std::string>("approximate");
  if (approximate == "tanh") return Activation{Function::kGeluTanh};
  if (approximate == "none") return activation;
  return Invalid("'approximate' is '", approximate, "', not 'none' or 'tanh'");
}

absl::StatusOr<ElementLoop> ActivationLoop(const PrepareContext& node, Activation activation) {
  if (node.input(0).dtype == DType::kFloat32) {
    return ElementLoop{DType::kFloat32, [activation](const ElementRun& run) {
                         simd::Activate(activation, run.input<float>(0),
                                        reinterpret_cast<float*>(run.output), run.count);
                       }};
  }
  const Function function = activation.function;
  if (node.input(0).dtype == DType::kFloat64 ||
      (function != Function::kAbs && function != Function::kNeg && function != Function::kClip)) {
    return LoopFor<1>(node, Types<double>(), [=](double x) { return Evaluate(activation, x); });
  }
  return LoopFor<1>(node, Types<int8_t, int16_t, int32_t, int64_t>(), [=]<typename T>(T x) {
    const auto negated = static_cast<T>(0 - static_cast<uint64_t>(x));
    if (function == Function::kClip) return std::max<T>(x, 0);
    return function == Function::kNeg || x < 0 ? negated : x;
  });
}

absl::StatusOr<ElementLoop> ClipLoop(const PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, node.input(0).dtype));
  for (const int bound : {1, 2}) {
    if (node.has_input(bound) && (node.input(bound).shape.elements() != 1 ||
                                  node.input(bound).shape.rank() > node.input(0).shape.rank())) {
      return Invalid("a bound has the shape ", node.input(bound).shape, ", but must be a scalar");
    }
  }
  return Dispatch(NumbersAndBytes(), node.input(0).dtype, [&]<typename T>(T) {
    return ElementLoop{DTypeOf<T>(), [](const ElementRun& run) {
                         using Limits = std::numeric_limits<T>;
                         const T top = Limits::has_infinity ? Limits::infinity() : Limits::max();
                         const T bottom = Limits::has_infinity ? -top : Limits::lowest();
                         const T low = run.inputs[1] != nullptr ? *run.input<T>(1) : bottom;
                         const T high = run.inputs[2] != nullptr ? *run.input<T>(2) : top;
                         const T* x = run.input<T>(0);
                         T* y = reinterpret_cast<T*>(run.output);
                         if constexpr (std::is_same_v<T, float>) {
                           simd::Activate({Function::kClip, low, high}, x, y, run.count);
                         } else {
                           for (int64_t i = 0; i < run.count; ++i) y[i] = Clip(x[i], low, high);
                         }
                       }};
  });
}

}  // namespace

void RegisterActivations() {
  for (const auto& [name, definition] : Definitions()) {
    RegisterElementwise(
        name, {1}, definition.attributes,
        [&of = definition](const PrepareContext& node) -> absl::StatusOr<ElementLoop> {
          ALIQUOT_ASSIGN_OR_RETURN(const Activation activation, Resolve(of, node.attributes()));
          return ActivationLoop(node, activation);
        });
  }
  RegisterElementwise("Clip", {1, 3}, {}, ClipLoop);
  RegisterElementwise<1>("Log", Reals(), [](auto x) { return std::log(x); });
  RegisterElementwise<1>("IsNaN", Reals(), [](auto x) { return std::isnan(x); });
  RegisterElementwise<1>("Not", Bools(), [](bool x) { return !x; });
  RegisterElementwise<1>("Softsign", Reals(), [](auto x) { return x / (1 + std::abs(x)); });
  RegisterElementwise<1>("Softplus", Reals(), []<typename T>(T x) {
    return std::max<T>(x, 0) + std::log1p(std::exp(-std::abs(x)));
  });
  RegisterElementwise<1>("Sign", NumbersAndBytes(), []<typename T>(T x) {
    return x > 0 ? T(1) : x < 0 ? T(-1) : x;
  });
}

std::optional<Activation> ActivationOf(const Rewriter& at, const Node& node) {
  if (node.op == "Clip") {
    float bounds[] = {-kInfinity, kInfinity};
    for (size_t i = 1; i < node.inputs.size(); ++i) {
      if (node.inputs[i] == kNoValue) continue;
      const std::optional<float> bound = at.LoneFloat(node.inputs[i]);
      if (!bound) return std::nullopt;
      bounds[i - 1] = *bound;
    }
    if (!(bounds[0] <= bounds[1])) return std::nullopt;
    return Activation{Function::kClip, bounds[0], bounds[1]};
  }
  const auto found = Definitions().find(node.op);
  if (found == Definitions().end()) return std::nullopt;
  const absl::StatusOr<Activation> activation = Resolve(found->second, node.attributes);
  return activation.ok() ? std::optional(*activation) : std::nullopt;
}

Attributes WithActivationAttributes(Attributes attributes) {
  Node node{.attributes = std::move(attributes)};
  SetFusedActivation(node, {});
  return std::move(node.attributes);
}

void SetFusedActivation(Node& node, Activation activation) {
  node.attributes.Set("activation", static_cast<int64_t>(activation.function));
  node.attributes.Set("activation_alpha", activation.alpha);
  node.attributes.Set("activation_beta", activation.beta);
}

bool HasFusedActivation(const Node& node) {
  return node.attributes.Get<int64_t>("activation") != static_cast<int64_t>(Function::kNone);
}

Activation FusedActivation(const PrepareContext& node) {
  return {static_cast<Function>(node.attribute<int64_t>("activation")),
          node.attribute<float>("activation_alpha"), node.attribute<float>("activation_beta")};
}

}  // namespace aliquot::ops
