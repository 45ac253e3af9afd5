// The other forms of quantised graphs. Those with codes on both sides become float ops between
// DequantizeLinear and QuantizeLinear, in which later passes find the integer products again.
#include "ops/prepare/support.h"
#include "ops/quantized/codes.h"
#include "ops/quantized/products.h"

namespace aliquot::ops {
namespace {

// The inputs from `first` on are codes, a scale and a zero point.
ValueId Dequantized(Expansion& to, size_t first, int64_t axis = 1) {
  return to.Op("DequantizeLinear", {to[first], to[first + 1], to[first + 2]}, {{"axis", axis}});
}

// Without a zero point, the codes have the type of `like`.
absl::Status FinishQuantized(Expansion& to, ValueId value, size_t scale, size_t like = 0) {
  const ValueId zero = to.has(scale + 1) ? to[scale + 1] : to.Like(0, to[like]);
  return to.Finish(to.Op("QuantizeLinear", {value, to[scale], zero}));
}

// An op with the attributes of the node in hand.
ValueId WithOwnAttributes(Expansion& to, const char* op, Expansion::Values inputs) {
  const ValueId value = to.Op(op, inputs);
  to.last().attributes = to.TakeAll();
  return value;
}

// The name of the op that ONNX Runtime's QLinear op stands for.
std::string PlainName(Expansion& to) {
  return to.at().node().op.substr(std::string_view("com.microsoft.QLinear").size());
}

absl::Status QLinearConv(Expansion& to) {
  const ValueId bias =
      to.has(8) ? to.Times(to.Cast(to[8], DType::kFloat32), to.Times(to[1], to[4])) : kNoValue;
  return FinishQuantized(
      to, WithOwnAttributes(to, "Conv", {Dequantized(to, 0), Dequantized(to, 3, 0), bias}), 6);
}

absl::Status QLinearMatMul(Expansion& to) {
  return FinishQuantized(to, to.Op("MatMul", {Dequantized(to, 0, -2), Dequantized(to, 3, -1)}), 6);
}

absl::Status QGemm(Expansion& to) {
  const bool transposed = to.at().node().attributes.Get<int64_t>("transB") != 0;
  const float alpha = to.TakeFloat("alpha", 1);
  ValueId y =
      WithOwnAttributes(to, "Gemm", {Dequantized(to, 0), Dequantized(to, 3, transposed ? 0 : 1)});
  if (to.has(6)) y = to.Plus(y, to.Times(to.Cast(to[6], DType::kFloat32), to.Times(to[1], to[4])));
  if (alpha != 1) y = to.Times(y, to.Float(alpha));
  return to.has(7) ? FinishQuantized(to, y, 7) : to.Finish(y);
}

absl::Status QLinearUnary(Expansion& to) {
  if (to.TakeInt("channels_last", 0) != 0) return Unsupported("'channels_last' is not supported");
  if (!to.has(3)) return Invalid("input 3 is missing");
  return FinishQuantized(to, WithOwnAttributes(to, PlainName(to).c_str(), {Dequantized(to, 0)}), 3);
}

absl::Status QLinearSoftmax(Expansion& to) {
  constexpr int64_t kOneAxisSince = 13;
  const bool flattens = to.TakeInt("opset", kOneAxisSince) < kOneAxisSince;
  const int64_t axis = to.TakeInt("axis", -1);
  const ValueId x = Dequantized(to, 0);
  if (!flattens) return FinishQuantized(to, to.Op("Softmax", {x}, {{"axis", axis}}), 3);
  const ValueId rows = to.Op("Softmax", {to.Op("Flatten", {x}, {{"axis", axis}})});
  return FinishQuantized(to, to.ReshapeTo(rows, to.Op("Shape", {x})), 3);
}

absl::Status QLinearBinary(Expansion& to) {
  return FinishQuantized(to, to.Op(PlainName(to).c_str(), {Dequantized(to, 0), Dequantized(to, 3)}),
                         6);
}

absl::Status QLinearWhere(Expansion& to) {
  return FinishQuantized(to, to.Op("Where", {to[0], Dequantized(to, 1), Dequantized(to, 4)}), 7, 1);
}

absl::Status QLinearConcat(Expansion& to) {
  std::vector<ValueId> parts;
  for (size_t first = 2; to.has(first); first += 3) parts.push_back(Dequantized(to, first));
  return FinishQuantized(to, to.at().Add("Concat", std::move(parts), to.TakeAll()), 0, 2);
}

// Whether the value is a constant matrix of bytes, or the transpose of one.
bool IsByteMatrix(Rewriter& at, ValueId value) {
  if (const Node* turn = at.Producer(value, "Transpose"); turn && turn->inputs.size() == 1) {
    value = turn->inputs[0];
  }
  const Tensor weights = at.constant(value);
  return weights.elements() > 0 && weights.shape().rank() == 2 && IsByte(weights.dtype());
}

// With no constant weights, the product is taken in `dtype`.
ValueId MultiplyCodes(Expansion& to, IntegerFactor a, IntegerFactor b, DType dtype) {
  const bool by_rows = to.at().constant(a.zero).elements() > 1;
  if (IsByteMatrix(to.at(), b.codes) && !by_rows) {
    const ValueId product = AddIntegerMatMul(to, a, b);
    return dtype == DType::kInt32 ? product : to.Cast(product, dtype);
  }
  const auto centred = [&](IntegerFactor factor, int64_t axis) {
    const ValueId one = to.Float(1);
    const ValueId scale =
        factor.zero != kNoValue ? to.Op("Expand", {one, to.Op("Shape", {factor.zero})}) : one;
    const ValueId wide =
        to.Op("DequantizeLinear", {factor.codes, scale, factor.zero}, {{"axis", axis}});
    return dtype == DType::kFloat32 ? wide : to.Cast(wide, dtype);
  };
  return to.Op("MatMul", {centred(a, -2), centred(b, -1)});
}

absl::Status MatMulInteger(Expansion& to) {
  Rewriter& at = to.at();
  const int reader = at.index().sole_reader(at.node().outputs[0]);
  const bool rounded_anyway = reader >= 0 && at.nodes()[reader].op == "Cast" &&
                              at.nodes()[reader].attributes.Get<int64_t>("to") == 1;
  const bool in_floats = rounded_anyway && !IsByteMatrix(at, to[1]);
  // A Cast to float32 then passes the floats on.
  return to.Finish(MultiplyCodes(to, {to[0], to[2]}, {to[1], to[3]},
                                 in_floats ? DType::kFloat32 : DType::kInt32));
}

absl::Status MatMulIntegerToFloat(Expansion& to) {
  const ValueId product = MultiplyCodes(to, {to[0], to[4]}, {to[1], to[5]}, DType::kFloat32);
  return to.Finish(to.Plus(to.Times(product, to.Times(to[2], to[3])), to[6]));
}

absl::Status DynamicQuantizeMatMul(Expansion& to) {
  const ValueId codes = to.Op("DynamicQuantizeLinear", {to[0]});
  const ValueId scale = to.AddOutput();
  const ValueId zero = to.AddOutput();
  const ValueId product = MultiplyCodes(to, {codes, zero}, {to[1], to[3]}, DType::kFloat32);
  return to.Finish(to.Plus(to.Times(product, to.Times(scale, to[2])), to[4]));
}

absl::Status ConvInteger(Expansion& to) {
  const Tensor weights = to.at().constant(to[1]);
  if (weights && SuitsIntegerConv(to, weights.shape())) {
    return to.Finish(AddIntegerConv(to, {to[0], to[2]}, {to[1], to[3]}, weights.shape()));
  }
  const ValueId one = to.Float(1);
  const ValueId ones = to.has(3) ? to.Op("Expand", {one, to.Op("Shape", {to[3]})}) : one;
  const ValueId x = to.Op("DequantizeLinear", {to[0], one, to[2]});
  const ValueId w = to.Op("DequantizeLinear", {to[1], ones, to[3]}, {{"axis", 0}});
  return to.Finish(to.Cast(to.Op("Round", {WithOwnAttributes(to, "Conv", {x, w})}), DType::kInt32));
}

absl::Status Standard(Expansion& to) {
  const std::string op = to.at().node().op.substr(std::string_view("com.microsoft.").size());
  return to.Finish(WithOwnAttributes(to, op.c_str(), {to[0], to[1], to[2]}));
}

constexpr LoweringRule kQuantizedRules[] = {
    {"ConvInteger", {2, 4}, ConvInteger},
    {"MatMulInteger", {2, 4}, MatMulInteger},
    {"QLinearConv", {8, 9}, QLinearConv},
    {"QLinearMatMul", {8}, QLinearMatMul},
    {"com.microsoft.DequantizeLinear", {2, 3}, Standard},
    {"com.microsoft.DynamicQuantizeMatMul", {3, 5}, DynamicQuantizeMatMul},
    {"com.microsoft.MatMulIntegerToFloat", {4, 7}, MatMulIntegerToFloat},
    {"com.microsoft.QGemm", {6, 9}, QGemm},
    {"com.microsoft.QLinearAdd", {2, 8}, QLinearBinary},
    {"com.microsoft.QLinearAveragePool", {2, 5}, QLinearUnary},
    {"com.microsoft.QLinearConcat", {5, kUnbounded}, QLinearConcat},
    {"com.microsoft.QLinearGlobalAveragePool", {5}, QLinearUnary},
    {"com.microsoft.QLinearLeakyRelu", {2, 5}, QLinearUnary},
    {"com.microsoft.QLinearMul", {2, 8}, QLinearBinary},
    {"com.microsoft.QLinearSigmoid", {2, 5}, QLinearUnary},
    {"com.microsoft.QLinearSoftmax", {2, 5}, QLinearSoftmax},
    {"com.microsoft.QLinearWhere", {9}, QLinearWhere},
    {"com.microsoft.QuantizeLinear", {2, 3}, Standard},
};

}  // namespace

void RegisterQuantizedForms() { RegisterLowerings(kQuantizedRules); }

}  // namespace aliquot::ops
