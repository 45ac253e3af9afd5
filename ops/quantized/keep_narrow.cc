// Keeps weights in the width in which they were stored.
//
// A Cast or DequantizeLinear of a weight would be folded, so it is first held back by a control
// edge. Once the other constants are folded, each reader of such a value is given the narrow weight
// if it can take it. For any other, the weight is widened in the arena just before it is read.
#include <algorithm>
#include <map>

#include "aliquot/runtime/model.h"
#include "kernels/target.h"
#include "ops/prepare/support.h"
#include "ops/product/linear.h"
#include "ops/quantized/codes.h"
#include "ops/quantized/products.h"

namespace aliquot::ops {
namespace {

constexpr int64_t kLeastNarrowElements = 2048;    // Smaller weights, such as biases, are folded.
constexpr int64_t kMaxWidenedElements = 1 << 19;  // Of a convolution, at a time.
constexpr const char* kHeld = "_held";
constexpr const char* kNarrowScale = "_narrow_scale";
constexpr const char* kNarrowZero = "_narrow_zero";

bool Rearranges(std::string_view op) {
  return op == "Transpose" || op == "Reshape" || op == "Identity" || op == "Slice" ||
         op == "Squeeze" || op == "Unsqueeze" || op == "Gather";
}

void Hold(Node& node, const Graph& graph) {
  node.attributes.Set(kHeld, 1);
  node.after.push_back(graph.inputs[0].value);
}

// A float32 tensor that is kept as codes, or as 16-bit floats if it has no scale.
struct NarrowWeight {
  ValueId codes = kNoValue;
  ValueId scale = kNoValue;
  ValueId zero = kNoValue;
  std::optional<int> axis;  // Along which the scale changes.
  int64_t block = 0;
  bool small = false;  // So that it may be folded after all.
};

class Narrower {
 public:
  void Visit(Rewriter& at) {
    Node& node = at.node();
    if (node.attributes.Find(kHeld) != nullptr) return Note(at);
    if (node.op == "_GatherPanels") PackNarrowTable(at);
    const auto is_narrow = [&](ValueId value) { return weights_.contains(value); };
    if (std::ranges::none_of(node.inputs, is_narrow)) return;
    Expansion to(at);
    if (node.after.empty() && node.outputs.size() == 1) {
      if (Rearranges(node.op) && is_narrow(to[0]) && Rearrange(to, weights_[to[0]])) return;
      if (node.op == "MatMul" && is_narrow(to[1]) && Multiply(to, weights_[to[1]])) return;
      if (node.op == "Conv" && is_narrow(to[1]) && Convolve(to, weights_[to[1]])) return;
    }
    for (ValueId& input : node.inputs) {
      if (is_narrow(input)) input = Widen(to, weights_[input], true);
    }
  }

 private:
  // As Multiply does, so the two share the panels.
  static void PackNarrowTable(Rewriter& at) {
    const Tensor table = at.constant(at.input(0));
    if (table.shape().rank() != 2 || !(IsHalf(table.dtype()) || IsByte(table.dtype()))) return;
    Expansion to(at);
    at.node().inputs[0] = ToPanels(to, to[0], table.shape()[0], table.shape()[1], false);
  }

  // Constants and held values are all that have types.
  void Note(Rewriter& at) {
    const Node& node = at.node();
    const std::optional<TensorType> type = at.type(node.outputs[0]);
    if (!type) return;
    NarrowWeight weight = {at.input(0), at.input(1), at.input(2)};
    if (weight.scale != kNoValue && at.type(weight.scale)->shape.elements() != 1) {
      weight.axis = *NormalizeAxis(node.attributes.Get<int64_t>("axis"), type->shape.rank());
      weight.block = std::max<int64_t>(node.attributes.Get<int64_t>("block_size"), 0);
    }
    weights_[node.outputs[0]] = weight;
  }

  static ValueId Widen(Expansion& to, const NarrowWeight& weight, bool held) {
    const ValueId wide =
        weight.scale == kNoValue
            ? to.Cast(weight.codes, DType::kFloat32)
            : to.Op("DequantizeLinear", {weight.codes, weight.scale, weight.zero},
                    {{"axis", weight.axis.value_or(0)}, {"block_size", weight.block}});
    if (held && !weight.small) Hold(to.last(), to.at().graph());
    return wide;
  }

  // Does the op on the codes, and widens its result.
  bool Rearrange(Expansion& to, NarrowWeight weight) {
    Rewriter& at = to.at();
    const Node node = at.node();
    const auto repeat = [&](ValueId value) {
      if (value == kNoValue) return value;
      std::vector<ValueId> inputs = node.inputs;
      inputs[0] = value;
      return at.Add(node.op, std::move(inputs), node.attributes);
    };
    const Shape shape = at.type(to[0])->shape;
    const std::optional<TensorType> result = at.type(node.outputs[0]);
    if (weight.axis && node.op == "Transpose") {
      const Ints& order = node.attributes.Get<Ints>("perm");
      weight.axis = order.empty() ? shape.rank() - 1 - *weight.axis
                                  : std::ranges::find(order, *weight.axis) - order.begin();
    } else if (weight.axis && node.op == "Gather") {
      if (shape.rank() != 2 || node.attributes.Get<int64_t>("axis") != 0 ||
          (weight.axis == 0 && weight.block > 0)) {
        return false;
      }
      if (weight.axis == 0) {  // Each row is one block.
        weight.block = shape[1];
        weight.scale = to.Reshape(weight.scale, {-1, 1});
        if (weight.zero != kNoValue) weight.zero = to.Reshape(weight.zero, {-1, 1});
      }
      weight.axis = result ? result->shape.rank() - 1 : -1;
    } else if (weight.axis && node.op != "Identity") {
      return false;
    }
    if (weight.block > 0) {
      weight.scale = repeat(weight.scale);
      weight.zero = repeat(weight.zero);
    }
    weight.codes = repeat(weight.codes);
    weight.small = result && result->shape.elements() < kLeastNarrowElements;
    const ValueId output = to.Yield(0, Widen(to, weight, result.has_value()));
    if (result && !weight.small) weights_[output] = weight;
    return true;
  }

  // The node that makes input 0 from 8-bit codes with one scale. Gemm puts a Transpose between.
  static const Node* Dequantizer(Rewriter& at) {
    ValueId value = at.input(0);
    const Node* turn = at.Producer(value, "Transpose");
    if (turn != nullptr && turn->attributes.Get<Ints>("perm") == Ints{0, 1})
      value = turn->inputs[0];
    const Node* node = at.Producer(value, "DequantizeLinear");
    if (node == nullptr || node->inputs.size() < 3) return nullptr;
    const Tensor zero = at.constant(node->inputs[2]);
    return zero.elements() == 1 && IsByte(zero.dtype()) ? node : nullptr;
  }

  static bool Multiply(Expansion& to, const NarrowWeight& weight) {
    Rewriter& at = to.at();
    const Shape shape = at.type(to[1])->shape;
    if (shape.rank() != 2 || (weight.axis && *weight.axis != (weight.block > 0 ? 0 : 1)) ||
        at.type(to[0])) {
      return false;
    }
    const int64_t k = shape[0];
    const int64_t n = shape[1];
    if (const Node* x = Dequantizer(at); x && weight.scale != kNoValue && weight.block == 0) {
      to.Yield(0, AddIntegerMatMul(to, {x->inputs[0], x->inputs[2]}, {weight.codes, weight.zero},
                                   to.Times(x->inputs[1], weight.scale)));
      return true;
    }
    const int64_t block = weight.block > 0 ? std::min(weight.block, k) : k;
    const auto terms = [&](ValueId value) {
      if (value == kNoValue) return value;
      if (!weight.axis) value = to.Op("Expand", {to.Reshape(value, {1}), to.List({n})});
      return ToPanels(to, value, CeilDiv(k, block), n, false);
    };
    to.Yield(0, AddLinear(to, to[0],
                          {.depth = k,
                           .columns = n,
                           .codes = ToPanels(to, weight.codes, k, n, false),
                           .block = block,
                           .scales = terms(weight.scale),
                           .zeros = terms(weight.zero)}));
    return true;
  }

  bool Convolve(Expansion& to, const NarrowWeight& weight) {
    Rewriter& at = to.at();
    const Shape shape = at.type(to[1])->shape;
    if (weight.axis.value_or(0) != 0 || weight.block > 0 || at.type(to[0])) return false;
    const Node* x = Dequantizer(at);
    if (x != nullptr && weight.scale != kNoValue && SuitsIntegerConv(to, shape)) {
      to.Yield(0, AddIntegerConv(to, {x->inputs[0], x->inputs[2]}, {weight.codes, weight.zero},
                                 shape, to.Times(x->inputs[1], weight.scale), to[2]));
      return true;
    }
    return shape.rank() >= 3 && shape.elements() > 0 && ConvolveInFloats(to, weight, shape);
  }

  // The codes go through the packing of any other weights, and WidenPackedWeights does the rest. A
  // scale for each channel is applied to the output.
  static bool ConvolveInFloats(Expansion& to, const NarrowWeight& weight, const Shape& shape) {
    Rewriter& at = to.at();
    const Tensor scale = at.constant(weight.scale);
    const Tensor zero = at.constant(weight.zero);
    if ((weight.scale != kNoValue && !scale) || (weight.zero != kNoValue && !zero)) return false;
    for (int64_t i = 1; i < zero.elements(); ++i) {
      if (ParameterAt(zero, i) != ParameterAt(zero)) return false;
    }
    Attributes attributes = at.node().attributes;
    attributes.Set(kNarrowScale, scale.elements() == 1 ? ParameterAt(scale) : 1.0f);
    if (scale) attributes.Set(kNarrowZero, ParameterAt(zero));
    const int64_t outputs = shape[0];
    const int64_t pieces =
        attributes.Get<int64_t>("group") == 1 ? CeilDiv(shape.elements(), kMaxWidenedElements) : 1;
    const int64_t step = RoundUp(CeilDiv(outputs, pieces), kPanelWidth);
    std::vector<ValueId> parts;
    for (int64_t first = 0; first < outputs; first += step) {
      const auto part = [&](ValueId all) {
        return all == kNoValue || step >= outputs ? all : to.Slice(all, 0, first, first + step);
      };
      const ValueId bias = weight.axis ? kNoValue : part(to[2]);
      parts.push_back(at.Add("Conv", {to[0], part(weight.codes), bias}, attributes));
    }
    ValueId y = parts.size() == 1 ? parts[0] : at.Add("Concat", parts, {{"axis", 1}});
    if (weight.axis) {
      const ValueId bias = to.has(2) ? to[2] : to.Op("ConstantOfShape", {to.List({outputs})});
      y = to.Op("_Affine", {y, weight.scale, bias});
    }
    to.Yield(0, y);
    return true;
  }

  std::map<ValueId, NarrowWeight> weights_;
};

}  // namespace

absl::Status HoldNarrowWeights(Graph& graph, const ModelOptions& /*options*/) {
  if (graph.inputs.empty()) return absl::OkStatus();
  // The types of weights and of what is only rearranged from them.
  std::vector<std::optional<DType>> stored(graph.values.size());
  for (size_t id = 0; id < stored.size(); ++id) {
    const Tensor& constant = graph.values[id].constant;
    // However small, the weights of an integer product have to reach it as codes.
    if (constant.elements() >= kLeastNarrowElements ||
        (constant.shape().rank() > 1 && IsByte(constant.dtype()))) {
      stored[id] = constant.dtype();
    }
  }
  for (Node& node : graph.nodes) {
    if (node.inputs.empty() || node.inputs[0] == kNoValue || !node.after.empty() ||
        node.outputs.empty() || node.outputs[0] == kNoValue) {
      continue;
    }
    const std::optional<DType> dtype = stored[node.inputs[0]];
    const auto is_given = [&](ValueId id) { return id == kNoValue || graph.values[id].constant; };
    const bool rest_given = std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_given);
    if (!dtype) continue;
    if (Rearranges(node.op) && rest_given) {
      stored[node.outputs[0]] = dtype;
    } else if (node.op == "QuantizeLinear" && rest_given) {
      const Tensor& zero = graph.values[node.inputs.back()].constant;
      if (node.inputs.size() == 3) stored[node.outputs[0]] = zero.dtype();
    } else if (node.op == "Cast" ? IsHalf(*dtype) && node.attributes.Get<int64_t>("to") == 1
                                 : node.op == "DequantizeLinear" && IsByte(*dtype)) {
      Hold(node, graph);
    }
  }
  return absl::OkStatus();
}

absl::Status KeepWeightsNarrow(Graph& graph, const ModelOptions& /*options*/) {
  Narrower narrower;
  return Rewrite(graph, [&](Rewriter& at) { narrower.Visit(at); });
}

void WidenPackedWeights(Rewriter& at) {
  Attributes& attributes = at.node().attributes;
  if (attributes.Find(kNarrowScale) == nullptr) return;
  const bool has_codes = attributes.Find(kNarrowZero) != nullptr;
  const float scale = at.Take(kNarrowScale, 1.0f);
  const float zero = at.Take(kNarrowZero, 0.0f);
  Expansion to(at);
  const ValueId codes = to[1];
  at.node().inputs[1] =
      has_codes ? to.Op("DequantizeLinear", {codes, to.Float(scale), to.Like(zero, codes)})
                : to.Cast(codes, DType::kFloat32);
  Hold(to.last(), at.graph());
}

}  // namespace aliquot::ops
