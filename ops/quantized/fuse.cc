// Keeps images channels-last from one integer convolution to the next, and takes the scaling, bias
// and quantisation that follow an integer product into it.
#include <algorithm>
#include <map>

#include "aliquot/runtime/model.h"
#include "ops/quantized/codes.h"
#include "ops/quantized/products.h"

namespace aliquot::ops {
namespace {

// Moves the Transposes that follow convolutions down the graph, until each meets its inverse.
class ChannelSinker {
 public:
  void Visit(Rewriter& at) {
    Node& node = at.node();
    for (ValueId& input : node.inputs) {
      if (const auto found = same_as_.find(input); found != same_as_.end()) input = found->second;
    }
    if (node.attributes.Find(kToChannelsFirst) != nullptr) {
      twins_[node.outputs[0]] = {at.input(0), node.attributes.Get<Ints>("perm")};
    } else if (node.attributes.Find(kToChannelsLast) != nullptr) {
      const auto twin = twins_.find(at.input(0));
      const Ints& order = node.attributes.Get<Ints>("perm");
      if (twin != twins_.end() && twin->second.back.size() == order.size()) {
        same_as_[node.outputs[0]] = twin->second.value;
      } else {
        same_as_[node.outputs[0]] = at.Once(at.input(0), order, [&] { return node.outputs[0]; });
      }
    } else if (node.after.empty()) {
      MoveOntoTwins(at);
    }
  }

 private:
  struct Twin {
    ValueId value;
    Ints back;  // The order that makes the original of it.
  };

  // Whether the value is known to have one element, whatever the inputs are.
  static bool IsScalar(Rewriter& at, ValueId value) {
    if (at.constant(value)) return at.constant(value).elements() == 1;
    if (const Node* range = at.Producer(value, "DynamicQuantizeLinear")) {
      return range->outputs[0] != value;
    }
    const Node* product = at.Producer(value, "Mul");
    return product != nullptr && at.constant(product->inputs[1]).elements() == 1 &&
           at.Producer(product->inputs[0], "DynamicQuantizeLinear") != nullptr &&
           IsScalar(at, product->inputs[0]);
  }

  void MoveOntoTwins(Rewriter& at) {
    const Node& node = at.node();
    const auto first =
        std::ranges::find_if(node.inputs, [&](ValueId id) { return twins_.contains(id); });
    if (first == node.inputs.end() || node.outputs[0] == kNoValue) return;
    const OpDef* op = FindOp(node.op);
    if ((op == nullptr || !op->coefficient_wise) && node.op != "Cast" &&
        !node.op.ends_with("uantizeLinear")) {
      return;
    }
    const Ints back = twins_[*first].back;
    Ints forth(back.size());
    for (size_t axis = 0; axis < back.size(); ++axis)
      forth[back[axis]] = static_cast<int64_t>(axis);
    std::vector<ValueId> inputs = node.inputs;
    for (ValueId& input : inputs) {
      const auto twin = twins_.find(input);
      const Tensor constant = at.constant(input);
      if (twin != twins_.end() && twin->second.back == back) {
        input = twin->second.value;
      } else if (constant && constant.shape().size() >= back.size()) {
        input = at.Add("Transpose", {input}, {{"perm", forth}});
        if (constant.shape().size() > back.size()) return;
      } else if (input != kNoValue && !IsScalar(at, input)) {
        return;
      }
    }
    const ValueId twin = at.Add(node.op, std::move(inputs), node.attributes);
    Node& moved = at.graph().nodes.back();
    moved.name = node.name;
    moved.outputs.insert(moved.outputs.end(), node.outputs.begin() + 1, node.outputs.end());
    twins_[node.outputs[0]] = {twin, back};
    // The old node stays in view for IsScalar, but makes nothing any more.
    at.Add("Transpose", {twin}, {{"perm", back}});
    at.graph().nodes.back().outputs = {node.outputs[0]};
    std::ranges::fill(at.node().outputs, kNoValue);
  }

  std::map<ValueId, Twin> twins_;
  std::map<ValueId, ValueId> same_as_;
};

// The integer product that makes `value` for one reader, if `next` is the first operand it lacks.
const Node* ProductBefore(Rewriter& at, ValueId value, IntegerOperand next) {
  const Node* product = at.SoleProducer(value, "_IntegerProduct");
  if (product == nullptr) return nullptr;
  const auto has = [&](size_t i) {
    return i < product->inputs.size() && product->inputs[i] != kNoValue;
  };
  for (size_t i = next; i < kIntegerOperands; ++i) {
    if (has(i)) return nullptr;
  }
  return next == kIntegerScale || has(kIntegerScale) ? product : nullptr;
}

// Whether the value is a constant with one element, or with one for each column of the product.
bool FitsColumns(Rewriter& at, ValueId value, const Node& product) {
  const Tensor row = at.constant(value);
  const Tensor columns = at.constant(product.inputs[kIntegerColumns]);
  const size_t rank = product.attributes.Get<Ints>("kernel_shape").size();
  return row.data<float>() != nullptr && columns &&
         row.shape().size() <= (rank > 0 ? rank + 2 : 1) &&
         (row.elements() == 1 ||
          (row.elements() == columns.shape()[1] && row.shape().back() == row.elements()));
}

void Absorb(Rewriter& at, Node product, IntegerOperand operand, ValueId value) {
  product.inputs.resize(kIntegerOperands, kNoValue);
  product.inputs[operand] = value;
  at.node().name = product.name;
  at.Finish(product.op, std::move(product.inputs), std::move(product.attributes));
}

// A Cast, and a Mul by the scale of the source times that of the weights.
void AbsorbScale(Rewriter& at) {
  const Node* cast = at.SoleProducer(at.input(0), "Cast");
  if (cast == nullptr || cast->attributes.Get<int64_t>("to") != 1) return;
  const Node* product = ProductBefore(at, cast->inputs[0], kIntegerScale);
  if (product == nullptr) return;
  const auto fits = [&](ValueId value) {
    const Node* range = at.Producer(value, "DynamicQuantizeLinear");
    return range != nullptr ? range->outputs[1] == value : FitsColumns(at, value, *product);
  };
  const Node* scales = at.Producer(at.input(1), "Mul");
  if (scales != nullptr ? std::ranges::all_of(scales->inputs, fits) : fits(at.input(1))) {
    Absorb(at, *product, kIntegerScale, at.input(1));
  }
}

void AbsorbBias(Rewriter& at) {
  for (const int side : {0, 1}) {
    const Node* product = ProductBefore(at, at.input(side), kIntegerBias);
    if (product != nullptr && FitsColumns(at, at.input(1 - side), *product)) {
      return Absorb(at, *product, kIntegerBias, at.input(1 - side));
    }
  }
}

// Whether a QuantizeLinear or DequantizeLinear has bytes, and one constant scale and zero point.
bool IsPerTensor(Rewriter& at, const Node* node) {
  if (node == nullptr || node->inputs.size() < 3) return false;
  const Tensor scale = at.constant(node->inputs[1]);
  const Tensor zero = at.constant(node->inputs[2]);
  return scale.values<float>().size() == 1 && *scale.data<float>() > 0 && zero.elements() == 1 &&
         IsByte(zero.dtype());
}

void AbsorbQuantization(Rewriter& at) {
  if (!IsPerTensor(at, &at.node())) return;
  const ValueId scale = at.input(1);
  const ValueId zero = at.input(2);
  const Node* relu = at.SoleProducer(at.input(0), "Relu");
  const ValueId x = relu != nullptr ? relu->inputs[0] : at.input(0);
  if (const Node* found = ProductBefore(at, x, kIntegerOutputZero)) {
    Node product = *found;
    for (ValueId& term : std::span(product.inputs).subspan(kIntegerScale)) {
      if (term != kNoValue) term = at.Add("Div", {term, scale});
    }
    product.attributes.Set("rectify", relu != nullptr ? 1 : 0);
    return Absorb(at, std::move(product), kIntegerOutputZero, zero);
  }
  const Node* sum = at.SoleProducer(x, "Add");
  if (sum == nullptr) return;
  const Node* a = at.Producer(sum->inputs[0], "DequantizeLinear");
  const Node* b = at.Producer(sum->inputs[1], "DequantizeLinear");
  if (!IsPerTensor(at, a) || !IsPerTensor(at, b)) return;
  at.node().name = sum->name;
  at.Finish("_QuantizedAdd",
            {a->inputs[0], b->inputs[0], a->inputs[1], a->inputs[2], b->inputs[1], b->inputs[2],
             scale, zero},
            {{"rectify", relu != nullptr ? 1 : 0}});
}

}  // namespace

absl::Status KeepChannelsLast(Graph& graph, const ModelOptions& /*options*/) {
  ChannelSinker sinker;
  return Rewrite(graph, [&](Rewriter& at) { sinker.Visit(at); });
}

void FuseIntegerProducts(Rewriter& at) {
  const std::string& op = at.node().op;
  if (op == "Mul") return AbsorbScale(at);
  if (op == "Add") return AbsorbBias(at);
  if (op == "QuantizeLinear") AbsorbQuantization(at);
}

}  // namespace aliquot::ops
