// Merges runs of nodes into one, so that the data is passed over once.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/simd.h"
#include "ops/elementwise/activation.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {
namespace {

bool IsAbout(std::optional<double> value, double expected) {
  return value && std::abs(*value - expected) <= 1e-6 * expected;
}

// A product as a constant and its other factors, whatever the order of its Muls and Divs.
struct Product {
  double constant = 1;
  std::vector<ValueId> factors;

  void Absorb(const Rewriter& at, const Node& node, int depth = 0) {
    constexpr int kMaxDepth = 3;
    for (size_t i = 0; i < 2; ++i) {
      const ValueId value = node.inputs[i];
      const Node* inner = depth < kMaxDepth ? NodeOf(at, value) : nullptr;
      if (const std::optional<float> scalar = at.LoneFloat(value)) {
        constant *= node.op == "Div" && i == 1 ? 1.0 / *scalar : *scalar;
      } else if (inner != nullptr) {
        Absorb(at, *inner, depth + 1);
      } else {
        factors.push_back(value);
      }
    }
  }

  static const Node* NodeOf(const Rewriter& at, ValueId value) {
    const Node* division = at.SoleProducer(value, "Div");
    if (division != nullptr && at.LoneFloat(division->inputs[1])) return division;
    return at.SoleProducer(value, "Mul");
  }
};

// The other operand of a commutative node with a scalar operand, and that scalar.
std::pair<ValueId, std::optional<float>> BesideScalar(const Rewriter& at, const Node* node) {
  if (node == nullptr) return {kNoValue, std::nullopt};
  const int scalar = at.LoneFloat(node->inputs[0]) ? 0 : 1;
  return {node->inputs[1 - scalar], at.LoneFloat(node->inputs[scalar])};
}

// Whether `gate` is 1 + erf(x / sqrt(2)).
bool IsGeluGate(const Rewriter& at, ValueId gate, ValueId x) {
  const auto [error_function, one] = BesideScalar(at, at.SoleProducer(gate, "Add"));
  const Node* erf = at.SoleProducer(error_function, "Erf");
  const Node* scaling = erf != nullptr ? Product::NodeOf(at, erf->inputs[0]) : nullptr;
  if (one != 1 || scaling == nullptr) return false;
  Product argument;
  argument.Absorb(at, *scaling);
  return argument.factors == std::vector{x} && IsAbout(argument.constant, std::numbers::sqrt2 / 2);
}

// Whether `gate` is x + 3, clipped to [0, 6].
bool IsHardSwishGate(const Rewriter& at, ValueId gate, ValueId x) {
  const Node* clip = at.SoleProducer(gate, "Clip");
  if (clip == nullptr || clip->inputs.size() != 3) return false;
  const auto [shifted, shift] = BesideScalar(at, at.SoleProducer(clip->inputs[0], "Add"));
  return shifted == x && shift == 3 && at.LoneFloat(clip->inputs[1]) == 0 &&
         at.LoneFloat(clip->inputs[2]) == 6;
}

// x times a function of x: GELU, SiLU and HardSwish.
void FuseGate(Rewriter& at) {
  Product product;
  product.Absorb(at, at.node());
  if (product.factors.size() != 2) return;
  for (const int side : {0, 1}) {
    const ValueId x = product.factors[side];
    const ValueId gate = product.factors[1 - side];
    if (!at.HaveSameType(x, at.node().outputs[0])) continue;
    if (product.constant == 0.5 && IsGeluGate(at, gate, x)) return at.Finish("Gelu", {x});
    if (IsAbout(product.constant, 1.0 / 6) && IsHardSwishGate(at, gate, x)) {
      return at.Finish("HardSwish", {x});
    }
    if (product.constant != 1) continue;
    const Node* sigmoid = at.SoleProducer(gate, "Sigmoid");
    if (sigmoid != nullptr && sigmoid->inputs[0] == x) return at.Finish("_Silu", {x});
    const Node* hard = at.SoleProducer(gate, "HardSigmoid");
    if (hard != nullptr && hard->inputs[0] == x && hard->attributes.Get<float>("beta") == 0.5f &&
        IsAbout(hard->attributes.Get<float>("alpha"), 1.0 / 6)) {
      return at.Finish("HardSwish", {x});
    }
  }
}

// The input of the mean over the last axis that makes `value`.
ValueId RowMeanInput(Rewriter& at, ValueId value, int rank) {
  const Node* mean = at.SoleProducer(value, "ReduceMean");
  if (mean == nullptr || mean->inputs.size() < 2 ||
      mean->attributes.Get<int64_t>("keepdims") == 0) {
    return kNoValue;
  }
  const std::optional<Ints> axes = at.ints(mean->inputs[1]);
  return axes == Ints{-1} || axes == Ints{rank - 1} ? mean->inputs[0] : kNoValue;
}

// (x - mean) / sqrt(variance + epsilon) * scale + shift, as exporters wrote it before opset 17.
void FuseLayerNormalization(Rewriter& at, ValueId output) {
  const int rank = at.rank(output);
  const Node* scaled = at.SoleProducer(at.input(0), "Mul");
  if (scaled == nullptr || rank == 0) return;
  const int scale = at.is_constant(scaled->inputs[0]) ? 0 : 1;
  const Node* unit = at.SoleProducer(scaled->inputs[1 - scale], "Div");
  const Node* root = unit != nullptr ? at.SoleProducer(unit->inputs[1], "Sqrt") : nullptr;
  if (root == nullptr) return;
  const auto [variance, epsilon] = BesideScalar(at, at.SoleProducer(root->inputs[0], "Add"));
  const Node* square = at.SoleProducer(RowMeanInput(at, variance, rank), "Pow");
  const Node* centred = at.Producer(unit->inputs[0], "Sub");
  if (!epsilon || square == nullptr || centred == nullptr || square->inputs[0] != unit->inputs[0] ||
      at.LoneFloat(square->inputs[1]) != 2) {
    return;
  }
  const ValueId x = centred->inputs[0];
  if (RowMeanInput(at, centred->inputs[1], rank) != x || !at.HaveSameType(x, output)) return;
  at.Finish("LayerNormalization", {x, scaled->inputs[scale], at.input(1)}, {{"epsilon", *epsilon}});
}

// The convolution or product that makes `value` for one reader, and has no activation yet.
const Node* OpenPrimitive(const Rewriter& at, ValueId value) {
  const Node* node = at.SoleProducer(value, "_Conv");
  if (node == nullptr) node = at.SoleProducer(value, "_Linear");
  return node != nullptr && !HasFusedActivation(*node) ? node : nullptr;
}

// Puts `producer`, with other inputs, in the place of the node in hand.
void TakeOver(Rewriter& at, const Node& producer, std::vector<ValueId> inputs) {
  at.node().name = producer.name;
  at.Finish(producer.op, std::move(inputs), producer.attributes, producer.layout);
  at.node().origin = producer.origin;
}

// Of two convolutions, the later adds to the result of the earlier.
void FuseAddend(Rewriter& at, ValueId output) {
  const int later = at.index().producer(at.input(1)) > at.index().producer(at.input(0)) ? 1 : 0;
  for (const int side : {later, 1 - later}) {
    const Node* producer = OpenPrimitive(at, at.input(side));
    if (producer == nullptr || !at.HaveSameType(at.input(side), output)) continue;
    std::vector<ValueId> inputs = producer->inputs;
    inputs.resize(std::max<size_t>(inputs.size(), 4), kNoValue);
    const ValueId addend = at.input(1 - side);
    const Dims shape = at.dims(addend);
    const bool is_bias = producer->op == "_Linear" && inputs[2] == kNoValue && !shape.empty() &&
                         HasOneElement({shape.begin(), shape.end() - 1}) &&
                         shape.back() == at.dims(output).back();
    if (!is_bias && (inputs[3] != kNoValue || !at.HaveSameType(addend, output))) continue;
    inputs[is_bias ? 2 : 3] = addend;
    return TakeOver(at, *producer, std::move(inputs));
  }
}

}  // namespace

void FusePatterns(Rewriter& at) {
  const std::string& op = at.node().op;
  const bool scales = op == "Mul" || (op == "Div" && at.LoneFloat(at.input(1)));
  if (!scales && op != "Add") return;
  const ValueId output = at.node().outputs[0];
  if (at.dtype(output) != DType::kFloat32) return;
  if (!scales && at.HaveSameType(at.input(0), output)) {
    const std::optional<float> addend = at.LoneFloat(at.input(1));
    if (addend == 0 && std::signbit(*addend))
      return at.Finish("Identity", {at.input(0)});  // Exact.
  }
  scales ? FuseGate(at) : FuseLayerNormalization(at, output);
}

void FuseEpilogue(Rewriter& at) {
  const ValueId output = at.node().outputs[0];
  if (at.dtype(output) != DType::kFloat32) return;
  if (at.node().op == "Add") return FuseAddend(at, output);
  const std::optional<Activation> activation = ActivationOf(at, at.node());
  if (!activation) return;
  const Node* producer = at.SoleProducer(at.input(0), "_Affine");
  if (producer == nullptr) producer = OpenPrimitive(at, at.input(0));
  if (producer == nullptr || HasFusedActivation(*producer)) return;
  TakeOver(at, *producer, producer->inputs);
  SetFusedActivation(at.node(), *activation);
}

}  // namespace aliquot::ops
