// TensorFlow's ops on arrays, as ONNX's. The importer gives them the prefix "tf.". Pack becomes a
// Concat, and Unpack and the slices a Split or a Slice, so they are joins and views as those are.
#include <algorithm>
#include <numeric>

#include <absl/strings/ascii.h>

#include "ops/lowered/functions.h"
#include "ops/prepare/support.h"

namespace aliquot::ops {
namespace {

ValueId AsIndices(Expansion& to, size_t input) {
  return to.Reshape(to.Cast(to[input], DType::kInt64), {-1});
}

// From a row for each axis to ONNX's order: all the beginnings, and then all the ends.
ValueId AsPads(Expansion& to, size_t input) {
  return to.Reshape(to.Transpose(to.Cast(to[input], DType::kInt64), {1, 0}), {-1});
}

absl::StatusOr<Ints> ConstantOperand(Expansion& to, size_t input, const char* what) {
  std::optional<Ints> values = ConstantInts(to.at().graph(), to[input]);
  if (!values || values->empty()) return Unsupported("its ", what, " must be a Const");
  return *std::move(values);
}

absl::Status TfPack(Expansion& to) {
  const int64_t axis = to.TakeInt("axis", 0);
  std::vector<ValueId> parts = to.at().node().inputs;
  for (ValueId& part : parts) part = to.Unsqueeze(part, {axis});
  return to.Finish(to.at().Add("Concat", std::move(parts), {{"axis", axis}}));
}

absl::Status TfUnpack(Expansion& to) {
  const int64_t axis = to.TakeInt("axis", 0);
  Node& node = to.at().node();
  const ValueId axes = to.List({axis});
  const size_t count = node.outputs.size();
  std::vector<ValueId> parts = {
      to.Op("Split", {to[0], to.at().AddInts(Ints(count, 1))}, {{"axis", axis}})};
  parts.reserve(count);
  while (parts.size() < count) parts.push_back(to.AddOutput());
  for (size_t i = 0; i < count; ++i) {
    to.Op("Squeeze", {parts[i], axes});
    to.last().outputs = {std::exchange(node.outputs[i], kNoValue)};
  }
  return absl::OkStatus();
}

absl::Status TfSlice(Expansion& to) {
  const ValueId begin = AsIndices(to, 1);
  const ValueId size = AsIndices(to, 2);
  const ValueId open = to.Op("Less", {size, to.Int(0)});
  return to.Finish(to.Op(
      "Slice", {to[0], begin, to.Op("Where", {open, to.Int(INT64_MAX), to.Plus(begin, size)})}));
}

absl::Status TfStridedSlice(Expansion& to) {
  const ValueId starts =
      to.at().Add("_SliceBounds", {to.Op("Shape", {to[0]}), to[1], to[2], to[3]}, to.TakeAll());
  const ValueId ends = to.AddOutput();
  const ValueId steps = to.AddOutput();
  const ValueId shape = to.AddOutput();
  return to.Finish(to.ReshapeTo(to.Op("Slice", {to[0], starts, ends, kNoValue, steps}), shape));
}

absl::Status TfReverse(Expansion& to) {
  const ValueId axes = AsIndices(to, 1);
  const ValueId back = to.Op("Expand", {to.Int(-1), to.Op("Shape", {axes})});
  return to.Finish(to.Op("Slice", {to[0], back, to.Times(back, to.Int(INT64_MAX)), axes, back}));
}

absl::Status TfGather(Expansion& to) {
  to.TakeInt("validate_indices", 1);
  const int64_t batch = to.TakeInt("batch_dims", 0);
  Ints axis = {0};
  if (to.has(2)) {
    ALIQUOT_ASSIGN_OR_RETURN(axis, ConstantOperand(to, 2, "axis"));
  }
  if (batch == 0) return to.Finish(to.Op("Gather", {to[0], to[1]}, {{"axis", axis[0]}}));
  if (batch < 0 || batch != axis[0])
    return Unsupported("'batch_dims' must be 0, or a positive axis");
  const ValueId indices = to.Unsqueeze(to.Cast(to[1], DType::kInt64), {-1});
  return to.Finish(to.Op("GatherND", {to[0], indices}, {{"batch_dims", batch}}));
}

absl::Status TfOneHot(Expansion& to) {
  const ValueId indices = to.Cast(to[0], DType::kInt64);
  const ValueId depth = to.Cast(to[1], DType::kInt64);
  // A negative index selects nothing.
  const ValueId inside = to.Op("Where", {to.Op("Less", {indices, to.Int(0)}), depth, indices});
  const ValueId values = to.Join({to.Reshape(to[3], {1}), to.Reshape(to[2], {1})});
  return to.Finish(to.Op("OneHot", {inside, depth, values}, {{"axis", to.TakeInt("axis", -1)}}));
}

absl::Status TfTopK(Expansion& to) {
  to.TakeInt("sorted", 1);
  to.TakeInt("index_type", 0);
  const ValueId values = to.Op("TopK", {to[0], AsIndices(to, 1)});
  to.Yield(1, to.Cast(to.AddOutput(), DType::kInt32));
  return to.Finish(values);
}

absl::Status TfBatchMatMul(Expansion& to) {
  to.TakeInt("grad_x", 0);
  to.TakeInt("grad_y", 0);
  const auto factor = [&](size_t input, const char* flag) {
    return to.TakeInt(flag, 0) != 0 ? Arrange(to, to[input], ".ij", ".ji") : to[input];
  };
  return to.Finish(to.Op("MatMul", {factor(0, "adj_x"), factor(1, "adj_y")}));
}

// Moves blocks of the axes after the first into the batch, or back.
absl::Status MoveBlocks(Expansion& to, bool into_batch) {
  ALIQUOT_ASSIGN_OR_RETURN(const Ints blocks, ConstantOperand(to, 1, "block_shape"));
  const int64_t count = std::ssize(blocks);
  Ints axes(count);
  std::iota(axes.begin(), axes.end(), 1);
  // From [batch, size, block, size, block, ..., rest] to [blocks, batch, sizes, rest].
  Ints order;
  for (const int64_t axis : axes) order.push_back(2 * axis);
  order.push_back(0);
  for (const int64_t axis : axes) order.push_back(2 * axis - 1);
  order.push_back(2 * count + 1);
  const ValueId block = AsIndices(to, 1);
  const ValueId spatial = to.at().AddInts(axes);
  const ValueId rest = to.Op("Shape", {to[0]}, {{"start", count + 1}});
  const ValueId width = to.Op("ReduceProd", {rest});
  const ValueId area = to.Op("ReduceProd", {block});
  const ValueId x = into_batch ? to.Op("Pad", {to[0], AsPads(to, 2), kNoValue, spatial}) : to[0];
  const ValueId dims = to.Op("Shape", {x}, {{"start", 1}, {"end", count + 1}});
  if (into_batch) {
    const ValueId sizes = to.Op("Div", {dims, block});
    const ValueId pairs =
        to.Reshape(to.Join({to.Unsqueeze(sizes, {1}), to.Unsqueeze(block, {1})}, 1), {-1});
    const ValueId split = to.ReshapeTo(x, to.Join({to.Dim(x, 0), pairs, width}));
    const ValueId moved = to.at().Add("Transpose", {split}, {{"perm", order}});
    return to.Finish(to.ReshapeTo(moved, to.Join({to.Times(to.Dim(x, 0), area), sizes, rest})));
  }
  Ints back(order.size());
  for (size_t axis = 0; axis < order.size(); ++axis) back[order[axis]] = static_cast<int64_t>(axis);
  const ValueId batch = to.Op("Div", {to.Dim(x, 0), area});
  const ValueId split = to.ReshapeTo(x, to.Join({block, batch, dims, width}));
  const ValueId moved = to.at().Add("Transpose", {split}, {{"perm", back}});
  const ValueId whole = to.ReshapeTo(moved, to.Join({batch, to.Times(dims, block), rest}));
  return to.Finish(to.Op("Pad", {whole, to.Op("Neg", {AsPads(to, 2)}), kNoValue, spatial}));
}

// ---- Images, which the importer may have put in NCHW order ----

absl::Status TfPad(Expansion& to) {
  const std::string mode = to.TakeText("mode", "CONSTANT");

  ValueId pads = AsPads(to, 1);
  if (to.TakeInt("nchw", 0) != 0) pads = to.Op("Gather", {pads, to.List({0, 3, 1, 2, 4, 7, 5, 6})});
  const ValueId y = to.Op("Pad", {to[0], pads, to[2]});
  to.last().attributes.Set("mode", absl::AsciiStrToLower(mode));
  return to.Finish(y);
}

absl::Status TfResize(Expansion& to) {
  constexpr int kRowsOfCubicTable = 1024;  // From which TensorFlow takes its weights.
  const std::string mode = to.TakeText("mode", "");
  const bool corners = to.TakeInt("align_corners", 0) != 0;
  const bool centres = to.TakeInt("half_pixel_centers", 0) != 0;
  const ValueId sizes = to.Join({to.Op("Shape", {to[0]}, {{"end", 2}}), AsIndices(to, 1)});
  const bool nearest = mode == "nearest";
  const char* centred = nearest ? "tf_half_pixel_for_nn" : "half_pixel";
  return to.Finish(to.at().Add("Resize", {to[0], kNoValue, kNoValue, sizes},
                               {{"mode", mode},
                                {"coordinate_transformation_mode", corners   ? "align_corners"
                                                                   : centres ? centred
                                                                             : "asymmetric"},
                                {"nearest_mode", corners ? "round_prefer_ceil" : "floor"},
                                {"cubic_coeff_a", centres ? -0.5f : -0.75f},
                                {"_positions", mode == "cubic" ? kRowsOfCubicTable : 0},
                                {"exclude_outside", centres && mode == "cubic" ? 1 : 0}}));
}

// The whole transposed convolution, cut or padded to the size that input 2 asks for.
absl::Status TfConvTranspose(Expansion& to) {
  const bool same = to.TakeText("auto_pad", "VALID") != "VALID";
  const int64_t height = to.TakeInt("height_axis", 1);
  const ValueId whole = to.at().Add("ConvTranspose", {to[0], to[1]}, to.TakeAll());
  const ValueId asked = to.Slice(AsIndices(to, 2), 0, height, height + 2);
  const ValueId growth = to.Op("Sub", {asked, to.Op("Shape", {whole}, {{"start", 2}})});
  const ValueId before =
      same ? to.Op("Div", {to.Op("Min", {growth, to.Int(0)}), to.Int(2)}) : to.List({0, 0});
  const ValueId none = to.List({0, 0});
  return to.Finish(
      to.Op("Pad", {whole, to.Join({none, before, none, to.Op("Sub", {growth, before})})}));
}

// ---- Coefficient-wise ----

absl::Status TfErfc(Expansion& to) {
  return to.Finish(to.Op("Sub", {to.Like(1, to[0]), to.Op("Erf", {to[0]})}));
}

// Where the sum rounds to 1 the logarithm is x; elsewhere the quotient undoes that rounding.
absl::Status TfLog1p(Expansion& to) {
  const ValueId one = to.Like(1, to[0]);
  const ValueId sum = to.Plus(to[0], one);
  const ValueId log = to.Op("Log", {sum});
  const ValueId mended = to.Times(log, to.Op("Div", {to[0], to.Op("Sub", {sum, one})}));
  const ValueId as_it_is = to.Op("Or", {to.Op("Equal", {sum, one}), to.Op("Equal", {sum, log})});
  return to.Finish(to.Op("Where", {as_it_is, to[0], mended}));
}

// 2 tanh(x / 2) / (1 - tanh(x / 2)) keeps the digits that a difference from 1 would lose.
absl::Status TfExpm1(Expansion& to) {
  const ValueId one = to.Like(1, to[0]);
  const ValueId tanh = to.Op("Tanh", {to.Times(to[0], to.Like(0.5f, to[0]))});
  const ValueId near = to.Op("Div", {to.Plus(tanh, tanh), to.Op("Sub", {one, tanh})});
  const ValueId far = to.Op("Sub", {to.Op("Exp", {to[0]}), one});
  return to.Finish(to.Op("Where", {to.Op("Less", {to[0], one}), near, far}));
}

absl::Status TfClipByValue(Expansion& to) {
  return to.Finish(to.Op("Max", {to.Op("Min", {to[0], to[2]}), to[1]}));
}

absl::Status TfDivNoNan(Expansion& to) {
  const ValueId zero = to.Like(0, to[0]);
  return to.Finish(
      to.Op("Where", {to.Op("Equal", {to[1], zero}), zero, to.Op("Div", {to[0], to[1]})}));
}

absl::Status TfOnesLike(Expansion& to) {
  return to.Finish(to.Op("Expand", {to.Like(1, to[0]), to.Op("Shape", {to[0]})}));
}

absl::Status TfFloorDiv(Expansion& to) {
  if (to.TakeInt("real", 0) != 0) return to.Finish(to.Op("Floor", {to.Op("Div", {to[0], to[1]})}));
  return to.Finish(to.Op("Div", {to.Op("Sub", {to[0], to.Op("Mod", {to[0], to[1]})}), to[1]}));
}

absl::Status TfNotEqual(Expansion& to) {
  return to.Finish(to.Op("Not", {to.Op("Equal", {to[0], to[1]})}));
}

constexpr LoweringRule kTensorFlowRules[] = {
    {"tf.BatchMatMul", {2}, TfBatchMatMul},
    {"tf.BatchToSpace", {3}, [](Expansion& to) { return MoveBlocks(to, false); }},
    {"tf.ClipByValue", {3}, TfClipByValue},
    {"tf.ConvTranspose", {3}, TfConvTranspose},
    {"tf.DivNoNan", {2}, TfDivNoNan},
    {"tf.Erfc", {1}, TfErfc},
    {"tf.Expm1", {1}, TfExpm1},
    {"tf.FloorDiv", {2}, TfFloorDiv},
    {"tf.Gather", {2, 3}, TfGather},
    {"tf.Log1p", {1}, TfLog1p},
    {"tf.NotEqual", {2}, TfNotEqual},
    {"tf.OneHot", {4}, TfOneHot},
    {"tf.OnesLike", {1}, TfOnesLike},
    {"tf.Pack", {1, kUnbounded}, TfPack},
    {"tf.Pad", {2, 3}, TfPad},
    {"tf.Resize", {2}, TfResize},
    {"tf.Reverse", {2}, TfReverse},
    {"tf.Slice", {3}, TfSlice},
    {"tf.SpaceToBatch", {3}, [](Expansion& to) { return MoveBlocks(to, true); }},
    {"tf.StridedSlice", {4}, TfStridedSlice},
    {"tf.TopK", {2}, TfTopK},
    {"tf.Unpack", {1}, TfUnpack},
};

// From a shape and StridedSlice's arguments, gives Slice's starts, ends and steps, and the shape of
// the result.
absl::StatusOr<Kernel> PrepareSliceBounds(PrepareContext& node) {
  Ints given[4];
  for (int i = 0; i < 4; ++i) {
    ALIQUOT_ASSIGN_OR_RETURN(given[i], RequireInts(node, i));
  }
  const auto& [dims, begins, ends, strides] = given;
  const int64_t count = std::ssize(begins);
  if (ends.size() != begins.size() || strides.size() != begins.size() || count > kMaxRank) {
    return Invalid("begin, end and strides must have one length, of at most ", kMaxRank);
  }
  const auto marked = [&](const char* mask, int64_t i) {
    return (node.attribute<int64_t>(mask) >> i & 1) != 0;
  };
  int64_t spare = std::ssize(dims);  // The axes that an ellipsis stands for.
  for (int64_t i = 0; i < count; ++i)
    spare -= marked("ellipsis_mask", i) || marked("new_axis_mask", i) ? 0 : 1;
  if (spare < 0) return Invalid("it has more indices than the input's ", dims.size(), " axes");
  Ints results[4];
  const auto take = [&](int64_t start, int64_t end, int64_t step) {
    results[0].push_back(start);
    results[1].push_back(end);
    results[2].push_back(step);
  };
  Ints& shape = results[3];
  for (int64_t i = 0; i <= count; ++i) {
    if (i == count || marked("ellipsis_mask", i)) {
      for (; spare > 0; --spare) take(0, shape.emplace_back(dims[results[0].size()]), 1);
    } else if (marked("new_axis_mask", i)) {
      shape.push_back(1);
    } else if (const int64_t size = dims[results[0].size()]; marked("shrink_axis_mask", i)) {
      if (begins[i] < -size || begins[i] >= size) {
        return Invalid("the index ", begins[i], " is out of range for an axis of ", size);
      }
      const int64_t index = begins[i] < 0 ? begins[i] + size : begins[i];
      take(index, index + 1, 1);
    } else {
      if (strides[i] == 0) return Invalid("a stride is zero");
      const int64_t step = std::clamp(strides[i], -size - 1, size + 1);
      const int64_t least = step > 0 ? 0 : -1;
      const auto place = [&](int64_t at) {
        return std::clamp(at < 0 ? at + size : at, least, size + least);
      };
      const int64_t start = place(!marked("begin_mask", i) ? begins[i] : step > 0 ? 0 : size);
      const int64_t end = place(!marked("end_mask", i) ? ends[i] : step > 0 ? size : -size - 1);
      shape.push_back(
          CeilDiv(std::max<int64_t>(step > 0 ? end - start : start - end, 0), std::abs(step)));
      shape.back() > 0 ? take(start, end < 0 ? -size - 1 : end, step) : take(0, 0, 1);
    }
  }
  for (int i = 0; i < 4; ++i) node.SetConstantOutput(i, IntsTensor(results[i]));
  return Kernel();
}

}  // namespace

void RegisterTensorFlowLowerings() {
  RegisterLowerings(kTensorFlowRules);
  RegisterOp({.name = "_SliceBounds",
              .inputs = {4},
              .outputs = {4},
              .attributes = {{"begin_mask", 0},
                             {"end_mask", 0},
                             {"ellipsis_mask", 0},
                             {"new_axis_mask", 0},
                             {"shrink_axis_mask", 0}},
              .prepare = PrepareSliceBounds});
}

}  // namespace aliquot::ops
