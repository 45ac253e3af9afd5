// ONNX's ops that are functions of others.
#include "ops/lowered/functions.h"

#include <algorithm>
#include <numbers>

#include "ops/rewrite/fingerprint.h"

namespace aliquot::ops {

ValueId NormalizeByRms(Expansion& to, ValueId x, ValueId scale, int64_t axis, float epsilon) {
  const ValueId dims = to.Op("Shape", {x}, {{"start", axis}});
  const ValueId axes =
      axis == -1 ? to.List({-1})
                 : to.Op("Range", {to.Op("Neg", {to.Op("Size", {dims})}), to.Int(0), to.Int(1)});
  const ValueId count = to.Op("CastLike", {to.Op("ReduceProd", {dims}, {{"keepdims", 0}}), x});
  const ValueId mean = to.Op("Div", {to.Op("ReduceSumSquare", {x, axes}), count});
  const ValueId root = to.Op("Sqrt", {to.Plus(mean, to.Like(epsilon, x))});
  return to.Times(to.Times(x, to.Op("Reciprocal", {root})), scale);
}

namespace {

// Ones in the shape of a value.
ValueId OnesLike(Expansion& to, ValueId like, ValueId shape) {
  return to.Op("Expand", {to.Like(1, like), shape});
}

// The value, in the type that the attribute names, or else in that of `like`.
absl::Status FinishAs(Expansion& to, ValueId value, const char* attribute, ValueId like) {
  const int64_t number = to.TakeInt(attribute, 0);
  return to.Finish(number != 0 ? to.Op("Cast", {value}, {{"to", number}})
                               : to.Op("CastLike", {value, like}));
}

// ---- Coefficient-wise ----

absl::Status Celu(Expansion& to) {
  const ValueId alpha = to.Like(to.TakeFloat("alpha", 1), to[0]);
  return to.Finish(to.Times(to.Op("Elu", {to.Op("Div", {to[0], alpha})}), alpha));
}

absl::Status Mish(Expansion& to) {
  return to.Finish(to.Times(to[0], to.Op("Tanh", {to.Op("Softplus", {to[0]})})));
}

absl::Status Swish(Expansion& to) {
  const float alpha = to.TakeFloat("alpha", 1);
  const ValueId scaled = alpha == 1 ? to[0] : to.Times(to[0], to.Like(alpha, to[0]));
  return to.Finish(to.Times(to[0], to.Op("Sigmoid", {scaled})));
}

absl::Status Gated(Expansion& to, const char* activation) {
  return to.Finish(to.Times(to.at().Add(activation, {to[0]}, to.TakeAll()), to[1]));
}

absl::Status ThresholdedRelu(Expansion& to) {
  const ValueId above = to.Op("Greater", {to[0], to.Like(to.TakeFloat("alpha", 1), to[0])});
  return to.Finish(to.Op("Where", {above, to[0], to.Like(0, to[0])}));
}

absl::Status Shrink(Expansion& to) {
  const ValueId x = to[0];
  const ValueId bias = to.Like(to.TakeFloat("bias", 0), x);
  const float limit = to.TakeFloat("lambd", 0.5f);
  const ValueId above = to.Op(
      "Where", {to.Op("Greater", {x, to.Like(limit, x)}), to.Op("Sub", {x, bias}), to.Like(0, x)});
  return to.Finish(
      to.Op("Where", {to.Op("Less", {x, to.Like(-limit, x)}), to.Plus(x, bias), above}));
}

// ---- Reductions and normalisations ----

// The largest term is taken out first, unless it is infinite, so that no power overflows.
absl::Status ReduceLogSumExp(Expansion& to) {
  const int64_t keeps = to.TakeInt("keepdims", 1);
  const int64_t noop = to.TakeInt("noop_with_empty_axes", 0);
  const auto reduce = [&](const char* op, ValueId value, int64_t keepdims) {
    return to.Op(op, {value, to[1]}, {{"keepdims", keepdims}, {"noop_with_empty_axes", noop}});
  };
  const ValueId top = reduce("ReduceMax", to[0], 1);
  const ValueId shift = to.Op("Where", {to.Op("IsInf", {top}), to.Like(0, top), top});
  const ValueId sum = reduce("ReduceLogSum", to.Op("Exp", {to.Op("Sub", {to[0], shift})}), keeps);
  return to.Finish(to.Plus(sum, reduce("ReduceMax", shift, keeps)));
}

absl::Status RmsNormalization(Expansion& to) {
  if (to.TakeInt("stash_type", 1) != 1) return Unsupported("'stash_type' must be float32");
  return to.Finish(
      NormalizeByRms(to, to[0], to[1], to.TakeInt("axis", -1), to.TakeFloat("epsilon", 1e-5f)));
}

// The scale and the bias have an element for each channel or, before opset 21, for each group.
absl::Status GroupNormalization(Expansion& to) {
  if (to.TakeInt("stash_type", 1) != 1) return Unsupported("'stash_type' must be float32");
  const int64_t groups = to.TakeInt("num_groups", 0);
  if (groups < 1) return Invalid("it needs a positive 'num_groups'");
  const ValueId x = to[0];
  const ValueId ones = OnesLike(to, to[1], to.List({groups}));
  const ValueId depth = to.Op("Div", {to.Dim(x, 1), to.Int(groups)});
  const ValueId grouped =
      to.Op("Reshape", {x, to.Join({to.List({0, groups}), depth, to.List({-1})})});
  const ValueId unit = to.Op("InstanceNormalization", {grouped, ones, to.Op("Sub", {ones, ones})});
  to.last().attributes.Set("epsilon", to.TakeFloat("epsilon", 1e-5f));
  const auto by_channel = [&](ValueId value) {
    return to.Op("Expand", {to.Reshape(value, {groups, -1}), to.Join({to.List({groups}), depth})});
  };
  return to.Finish(to.Op(
      "_Affine", {to.ReshapeTo(unit, to.Op("Shape", {x})), by_channel(to[1]), by_channel(to[2])}));
}

absl::Status LpNormalization(Expansion& to) {
  const int64_t p = to.TakeInt("p", 2);
  if (p != 1 && p != 2) return Invalid("'p' is ", p, ", not 1 or 2");
  const ValueId norm =
      to.Op(p == 1 ? "ReduceL1" : "ReduceL2", {to[0], to.List({to.TakeInt("axis", -1)})});
  const ValueId vanishes = to.Op("Equal", {norm, to.Like(0, norm)});
  return to.Finish(to.Op("Div", {to[0], to.Op("Where", {vanishes, to.Like(1, norm), norm})}));
}

absl::Status MeanVarianceNormalization(Expansion& to) {
  const ValueId axes = to.at().AddInts(to.at().Take("axes", Ints{0, 2, 3}));
  const ValueId centred = to.Op("Sub", {to[0], to.Op("ReduceMean", {to[0], axes})});
  const ValueId deviation =
      to.Op("Sqrt", {to.Op("ReduceMean", {to.Times(centred, centred), axes})});
  const ValueId epsilon = to.Like(to.TakeFloat("epsilon", 1e-9f), to[0]);
  return to.Finish(to.Op("Div", {centred, to.Plus(deviation, epsilon)}));
}

absl::Status LpPool(Expansion& to) {
  if (to.TakeInt("ceil_mode", 0) != 0) return Unsupported("'ceil_mode' is not supported");
  const auto p = static_cast<float>(to.TakeInt("p", 2));
  float taps = 1;
  for (const int64_t size : to.at().node().attributes.Get<Ints>("kernel_shape")) {
    taps *= static_cast<float>(size);
  }
  const ValueId powers = to.Op("Pow", {to.Op("Abs", {to[0]}), to.Float(p)});
  const ValueId mean = to.at().Add("AveragePool", {powers}, to.TakeAll());
  to.last().attributes.Set("count_include_pad", 1);
  return to.Finish(to.Op("Pow", {to.Times(mean, to.Like(taps, mean)), to.Float(1 / p)}));
}

absl::Status GlobalLpPool(Expansion& to) {
  const auto p = static_cast<float>(to.TakeInt("p", 2));
  const ValueId axes =
      to.Op("Range", {to.Int(2), to.Op("Size", {to.Op("Shape", {to[0]})}), to.Int(1)});
  const ValueId powers = to.Op("Pow", {to.Op("Abs", {to[0]}), to.Float(p)});
  return to.Finish(to.Op("Pow", {to.Op("ReduceSum", {powers, axes}), to.Float(1 / p)}));
}

// ---- Positions ----

// Whether each index along `axis`, up to `depth`, is the one that `indices` has there.
ValueId MatchAlongAxis(Expansion& to, ValueId indices, ValueId depth, int64_t axis) {
  const ValueId dims = to.Op("Shape", {indices}, {{"start", axis}});
  const ValueId ones = to.Slice(to.Plus(to.Op("Sub", {dims, dims}), to.Int(1)), 0, 1);
  const ValueId line = to.ReshapeTo(to.Iota(depth), to.Join({to.Reshape(depth, {1}), ones}));
  return to.Op("Equal", {indices, line});
}

absl::Status OneHot(Expansion& to) {
  const int64_t axis = to.TakeInt("axis", -1);
  const ValueId depth = to.Cast(to[1], DType::kInt64);
  const ValueId given = to.Cast(to[0], DType::kInt64);
  const ValueId wrapped = to.Op(
      "Where", {to.Op("Less", {given, to.Int(0)}), to.Plus(given, to.Reshape(depth, {})), given});
  const ValueId hot = MatchAlongAxis(to, to.Unsqueeze(wrapped, {axis}), depth, axis);
  return to.Finish(to.Op("Where", {hot, to.Pick(to[2], 0, 1), to.Pick(to[2], 0, 0)}));
}

absl::Status Hardmax(Expansion& to) {
  const int64_t axis = to.TakeInt("axis", -1);
  const ValueId best = to.Op("ArgMax", {to[0]}, {{"axis", axis}});
  return to.Finish(to.Op("CastLike", {MatchAlongAxis(to, best, to.Dim(to[0], axis), axis), to[0]}));
}

absl::Status EyeLike(Expansion& to) {
  const ValueId rows = to.Plus(to.Iota(to.Dim(to[0], 0)), to.Int(to.TakeInt("k", 0)));
  const ValueId eye = to.Op("Equal", {to.Unsqueeze(rows, {1}), to.Iota(to.Dim(to[0], 1))});
  return FinishAs(to, eye, "dtype", to[0]);
}

absl::Status Compress(Expansion& to) {
  const bool flat = to.at().node().attributes.Find("axis") == nullptr;
  const ValueId kept = to.Reshape(to.Op("NonZero", {to[1]}), {-1});
  return to.Finish(to.Op("Gather", {flat ? to.Reshape(to[0], {-1}) : to[0], kept},
                         {{"axis", to.TakeInt("axis", 0)}}));
}

absl::Status ReverseSequence(Expansion& to) {
  const int64_t time = to.TakeInt("time_axis", 0);
  if (to.TakeInt("batch_axis", 1) != 1 - time || (time != 0 && time != 1)) {
    return Invalid("'time_axis' and 'batch_axis' must be 0 and 1, in either order");
  }
  const ValueId steps = to.Unsqueeze(to.Iota(to.Dim(to[0], time)), {1 - time});
  const ValueId lengths = to.Unsqueeze(to[1], {time});
  const ValueId mirrored = to.Op("Sub", {to.Op("Sub", {lengths, steps}), to.Int(1)});
  const ValueId sources = to.Op("Where", {to.Op("Less", {steps, lengths}), mirrored, steps});
  const ValueId rows = to.Reshape(to[0], {0, 0, -1});
  const ValueId indices = to.Op("Expand", {to.Unsqueeze(sources, {2}), to.Op("Shape", {rows})});
  const ValueId moved = to.Op("GatherElements", {rows, indices}, {{"axis", time}});
  return to.Finish(to.ReshapeTo(moved, to.Op("Shape", {to[0]})));
}

// ---- Sources ----

// a - b cos(t) + c cos(2 t), over one period.
absl::Status FinishWindow(Expansion& to, float a, float b, float c) {
  const ValueId size = to.Cast(to[0], DType::kInt64);
  const ValueId period = to.Op("Sub", {size, to.Int(to.TakeInt("periodic", 1) != 0 ? 0 : 1)});
  const ValueId step =
      to.Op("Div", {to.Float(2 * std::numbers::pi_v<float>), to.Cast(period, DType::kFloat32)});
  const ValueId angle = to.Times(to.Cast(to.Iota(size), DType::kFloat32), step);
  const ValueId first = to.Op("Sub", {to.Float(a), to.Times(to.Op("Cos", {angle}), to.Float(b))});
  const ValueId second = to.Times(to.Op("Cos", {to.Plus(angle, angle)}), to.Float(c));
  return FinishAs(to, to.Plus(first, second), "output_datatype", first);
}

// The name of its output tells a node's numbers from those of others, whatever passes make of it.
absl::Status Random(Expansion& to) {
  const Node& node = to.at().node();
  const bool normal = node.op.starts_with("RandomNormal");
  const std::string& name = to.at().graph().values[std::ranges::max(node.outputs)].name;
  internal::Fingerprint stream;
  stream.Add(Ints(name.begin(), name.end()));
  Floats seed;
  if (node.attributes.Find("seed") != nullptr) seed.push_back(to.TakeFloat("seed", 0));
  const ValueId shape = to.has(0) ? to.Op("Shape", {to[0]}) : to.at().AddInts(to.TakeInts("shape"));
  const ValueId values = to.at().Add("_Random", {shape},
                                     {{"normal", normal ? 1 : 0},
                                      {"stream", static_cast<int64_t>(stream.value())},
                                      {"seed", std::move(seed)},
                                      {"a", to.TakeFloat(normal ? "mean" : "low", 0)},
                                      {"b", to.TakeFloat(normal ? "scale" : "high", 1)}});
  return FinishAs(to, values, "dtype", to.has(0) ? to[0] : values);
}

constexpr LoweringRule kFunctionRules[] = {
    {"BlackmanWindow", {1}, [](Expansion& to) { return FinishWindow(to, 0.42f, 0.5f, 0.08f); }},
    {"Celu", {1}, Celu},
    {"Compress", {2}, Compress},
    {"Det", {1}, [](Expansion& to) { return to.Finish(to.Op("MatrixDeterminant", {to[0]})); }},
    {"EyeLike", {1}, EyeLike},
    {"GeGLU", {2}, [](Expansion& to) { return Gated(to, "Gelu"); }},
    {"GlobalLpPool", {1}, GlobalLpPool},
    {"GroupNormalization", {3}, GroupNormalization},
    {"HammingWindow",
     {1},
     [](Expansion& to) {
       return FinishWindow(to, to.TakeFloat("alpha", 0.54f), to.TakeFloat("beta", 0.46f), 0);
     }},
    {"HannWindow", {1}, [](Expansion& to) { return FinishWindow(to, 0.5f, 0.5f, 0); }},
    {"Hardmax", {1}, Hardmax},
    {"LpNormalization", {1}, LpNormalization},
    {"LpPool", {1}, LpPool},
    {"MeanVarianceNormalization", {1}, MeanVarianceNormalization},
    {"Mish", {1}, Mish},
    {"OneHot", {3}, OneHot},
    {"RMSNormalization", {2}, RmsNormalization},
    {"RandomNormal", {0}, Random},
    {"RandomNormalLike", {1}, Random},
    {"RandomUniform", {0}, Random},
    {"RandomUniformLike", {1}, Random},
    {"ReduceLogSumExp", {1, 2}, ReduceLogSumExp},
    {"ReverseSequence", {2}, ReverseSequence},
    {"Scatter",
     {3},
     [](Expansion& to) {
       return to.Finish(
           to.Op("ScatterElements", {to[0], to[1], to[2]}, {{"axis", to.TakeInt("axis", 0)}}));
     }},
    {"Shrink", {1}, Shrink},
    {"SimplifiedLayerNormalization", {2}, RmsNormalization},  // ONNX Runtime's, in ONNX's domain.
    {"SwiGLU", {2}, [](Expansion& to) { return Gated(to, "Swish"); }},
    {"Swish", {1}, Swish},
    {"ThresholdedRelu", {1}, ThresholdedRelu},
};

}  // namespace

void RegisterFunctions() { RegisterLowerings(kFunctionRules); }

}  // namespace aliquot::ops
