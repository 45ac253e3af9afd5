// Checks a node of attention.h, and states its result.
#include <algorithm>
#include <cmath>

#include "kernels/simd.h"
#include "ops/attention/problem.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/quantized/codes.h"

namespace aliquot::ops::attention {
namespace {

bool KeepsWidthLast(const Ints& order) {
  return std::ranges::is_permutation(order, std::array{0, 1, 2, 3}) && order[3] == 3;
}

Strided ByHeads(int input, const Shape& shape, int64_t heads, DType dtype = DType::kFloat32) {
  const int64_t width = shape[2] / heads;
  return {
      input, {shape[0], heads, shape[1], width}, {shape[1] * shape[2], width, shape[2], 1}, dtype};
}

absl::StatusOr<Strided> ReadOperand(const PrepareContext& node, Input input) {
  if (!node.has_input(input)) return Strided();
  auto [dtype, shape, layout] = node.input(input);
  const int64_t part =
      input >= kPastKeys ? node.attribute<int64_t>(kPartOf[input - kPastKeys]) : -1;
  if (part >= 0) {
    if (shape.rank() != 5 || node.attribute<Ints>(kOrderOf[input]) != Ints{1, 2, 0, 3}) {
      return Invalid("input ", int{input}, " stands for no past that it can read");
    }
    shape.erase(shape.begin());
  }
  if (dtype != DType::kFloat32 && (input == kQueries || !IsHalf(dtype))) {
    return UnsupportedType(dtype);
  }
  const int64_t heads = node.attribute<int64_t>(input == kQueries ? "heads" : "kv_heads");
  if (shape.rank() == 3 && heads > 0 && shape[2] % heads == 0)
    return ByHeads(input, shape, heads, dtype);
  const Ints& order = node.attribute<Ints>(kOrderOf[input]);
  if (shape.rank() != 4 || !KeepsWidthLast(order)) {
    return Invalid("the shape ", shape, " does not divide into ", heads > 0 ? Text(heads, " ") : "",
                   "heads");
  }
  Strided operand{.input = input, .dtype = dtype, .part = part};
  for (int axis = 0; axis < 4; ++axis) {
    operand.sizes[axis] = shape[order[axis]];
    operand.strides[axis] = shape.elements(static_cast<int>(order[axis]) + 1, 4);
  }
  return operand;
}

absl::StatusOr<Strided> ReadOverScores(const PrepareContext& node, int input, DType dtype,
                                       const Shape& scores) {
  if (!node.has_input(input)) return Invalid("input ", input, " is missing");
  const TensorType& type = node.input(input);
  const absl::StatusOr<Shape> both = BroadcastShapes(type.shape, scores);
  if (type.dtype != dtype || !both.ok() || *both != scores) {
    return Invalid("the mask ", type, " does not fit the scores, which are ", scores);
  }
  Strided operand{input};
  std::ranges::copy(BroadcastStrides(type.shape, scores), operand.strides.begin());
  return operand;
}

absl::Status ReadKeysAndValues(const PrepareContext& node, Problem& p) {
  ALIQUOT_ASSIGN_OR_RETURN(p.parts[0].keys, ReadOperand(node, kPastKeys));
  ALIQUOT_ASSIGN_OR_RETURN(p.parts[0].values, ReadOperand(node, kPastValues));
  ALIQUOT_ASSIGN_OR_RETURN(p.parts[1].keys, ReadOperand(node, kKeys));
  ALIQUOT_ASSIGN_OR_RETURN(p.parts[1].values, ReadOperand(node, kValues));
  const auto [batch, heads, length, width] = p.parts[1].values.sizes;
  const auto text = [](const Strided& x) { return Shape(x.sizes.begin(), x.sizes.end()); };
  for (const auto& [keys, values] : p.parts) {
    if (keys.input < 0 && values.input < 0) continue;
    if (heads == 0 || p.heads() % heads != 0 ||
        keys.sizes != std::array{p.batch(), heads, keys.sizes[2], p.width()} ||
        values.sizes != std::array{p.batch(), heads, keys.sizes[2], width}) {
      return Invalid("the keys ", text(keys), " and the values ", text(values),
                     " do not fit the queries ", text(p.queries));
    }
    p.key_count += keys.sizes[2];
  }
  p.group = p.heads() / heads;
  return absl::OkStatus();
}

absl::Status ReadMask(const PrepareContext& node, Problem& p) {
  Shape scores = {p.batch(), p.heads(), p.query_count(), p.key_count};
  const Ints& tests = node.attribute<Ints>("tests");
  for (int i = 0; i < std::ssize(tests); ++i) {
    if (tests[i] < kTrue || tests[i] > kEqual) return Invalid("there is no test ", tests[i]);
    Condition& condition = p.conditions.emplace_back(Condition{static_cast<Test>(tests[i])});
    const int input = kConditions + 2 * i;
    const DType dtype = condition.test <= kFalse ? DType::kBool : DType::kInt64;
    ALIQUOT_ASSIGN_OR_RETURN(condition.a, ReadOverScores(node, input, dtype, scores));
    if (dtype == DType::kBool) continue;
    ALIQUOT_ASSIGN_OR_RETURN(condition.b, ReadOverScores(node, input + 1, dtype, scores));
  }
  if (node.has_input(kSinks)) {
    ALIQUOT_ASSIGN_OR_RETURN(p.sinks, ReadOverScores(node, kSinks, DType::kFloat32, scores));
  }
  if (!node.has_input(kMask)) return absl::OkStatus();
  const TensorType& mask = node.input(kMask);
  if (!mask.shape.empty() && mask.shape.back() > 1 && mask.shape.back() < p.key_count) {
    scores[3] = p.key_count = mask.shape.back();
  }
  const bool adds = mask.dtype != DType::kBool;
  Strided& target = adds ? p.bias : p.conditions.emplace_back(Condition{kTrue}).a;
  ALIQUOT_ASSIGN_OR_RETURN(
      target, ReadOverScores(node, kMask, adds ? DType::kFloat32 : DType::kBool, scores));
  return absl::OkStatus();
}

absl::StatusOr<Problem> ReadProblem(const PrepareContext& node) {
  Problem p;
  ALIQUOT_ASSIGN_OR_RETURN(p.queries, ReadOperand(node, kQueries));
  ALIQUOT_RETURN_IF_ERROR(ReadKeysAndValues(node, p));
  if (p.width() == 0) return Invalid("the heads are empty");
  ALIQUOT_RETURN_IF_ERROR(ReadMask(node, p));
  p.scale = node.attribute<float>("scale");
  if (p.scale == 0) p.scale = 1 / std::sqrt(static_cast<float>(p.width()));
  p.softcap = node.attribute<float>("softcap");
  p.fill = node.attribute<float>("fill");
  p.fill_replaces = node.attribute<int64_t>("fill_replaces") != 0;
  p.bias_first = node.attribute<int64_t>("bias_first") != 0;
  p.zero_if_no_key = node.attribute<int64_t>("zero_if_no_key") != 0;
  p.zero_if_undefined = node.attribute<int64_t>("zero_if_undefined") != 0;
  return p;
}

absl::StatusOr<Kernel> PrepareAttention(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(Problem p, ReadProblem(node));
  p.result.sizes = {p.batch(), p.heads(), p.query_count(), p.parts[1].values.sizes[3]};
  const Ints& order = node.attribute<Ints>(kOutputOrder);
  if (!KeepsWidthLast(order)) return Invalid("the order of the output is no permutation");
  const bool by_heads = node.input(kQueries).shape.rank() == 3;
  Shape shape;
  for (const int64_t axis : by_heads ? Ints{0, 2, 1, 3} : order) {
    shape.push_back(p.result.sizes[axis]);
  }
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(DType::kFloat32, shape));
  if (by_heads) {
    shape = {p.batch(), p.query_count(), shape.elements(2, 4)};
    if (bytes > 0) p.result = ByHeads(-1, shape, p.heads());
  } else {
    for (int axis = 0; axis < 4; ++axis)
      p.result.strides[order[axis]] = shape.elements(axis + 1, 4);
  }
  node.SetOutput(0, DType::kFloat32, std::move(shape));
  if (bytes > 0) node.SetScratchBytes(node.threads() * ScratchBytes(p));
  return [p = std::move(p)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    return Attend(p, context, y->data<float>());
  };
}

absl::StatusOr<Kernel> PrepareScores(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(Problem p, ReadProblem(node));
  if (p.gathers()) return Unsupported("the scores need keys and values of float32");
  const int64_t stage = node.attribute<int64_t>("stage");
  if (stage < kProducts || stage > kWeights) return Invalid("there is no output mode ", stage);
  node.SetOutput(
      0, DType::kFloat32,
      {p.batch(), p.heads(), p.query_count(), p.parts[0].keys.sizes[2] + p.parts[1].keys.sizes[2]});
  return [p = std::move(p), stage](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    WriteScores(p, static_cast<Stage>(stage), context, y->data<float>());
    return absl::OkStatus();
  };
}

// By samples, or else by queries.
bool CutAttention(CutContext& at) {
  const bool by_heads = at.output().rank() == 3;
  const int64_t axis =
      by_heads ? Ints{0, 2, 3}[at.axis] : at.node.attributes.Get<Ints>(kOutputOrder)[at.axis];
  if (axis != 0 && axis != 2) return false;
  for (size_t i = 0; i < at.node.inputs.size(); ++i) {
    if (!at.has_input(i)) continue;
    const Shape& shape = at.input(i);
    if (i == kMask || i >= kSinks) {
      const int own = static_cast<int>(axis) - 4 + shape.rank();
      if (own >= 0 && shape[own] > 1) at.CutInput(i, own);
    } else if (axis == 0 || i == kQueries) {
      const Ints& order = at.node.attributes.Get<Ints>(kOrderOf[i]);
      at.CutInput(i, static_cast<int>(shape.rank() == 3 ? axis / 2 : order[axis]));
    }
  }
  if (axis == 2) at.weighted_rows = at.output()[at.axis];
  return true;
}

// [batch, positions, heads * width] as [batch, heads, positions, width], which itself stays.
absl::StatusOr<Kernel> PrepareSplitHeads(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const Strided x, ReadOperand(node, kQueries));
  const Shape shape(x.sizes.begin(), x.sizes.end());
  node.SetOutput(0, DType::kFloat32, shape);
  const StridedCopy copy(DType::kFloat32, shape, Strides(x.strides.begin(), x.strides.end()));
  if (copy.is_contiguous()) {
    node.SetView(0, 0);
    return Kernel();
  }
  return [copy](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    copy(context.input(0).raw(), y->raw());
    return absl::OkStatus();
  };
}

}  // namespace

void RegisterAttention() {
  const Ints in_order = {0, 1, 2, 3};
  Attributes attributes = {{"heads", 0},
                           {"kv_heads", 0},
                           {"scale", 0.0f},  // For one over the root of the
                                             // width.
                           {"softcap", 0.0f},
                           {"tests", Ints()},
                           {"fill", -kInfinity},
                           {"fill_replaces", 0},
                           {"bias_first", 0},
                           {"zero_if_no_key", 1},
                           {"zero_if_undefined", 0},
                           {kPartOf[0], -1},
                           {kPartOf[1], -1},
                           {kOutputOrder, in_order}};
  for (const char* order : kOrderOf) {
    if (order != nullptr) attributes.Set(order, in_order);
  }
  constexpr Arity kInputs = {3, kConditions + 2 * kMaxConditions};
  RegisterOp({.name = kOp,
              .inputs = kInputs,
              .attributes = attributes,
              .prepare = PrepareAttention,
              .cut = CutAttention});
  attributes.Set("stage", 0);
  RegisterOp(
      {.name = kScoresOp, .inputs = kInputs, .attributes = attributes, .prepare = PrepareScores});
  RegisterOp({.name = "_SplitHeads",
              .attributes = {{"heads", 0}, {kOrderOf[kQueries], in_order}},
              .views = Views::kRelabels,
              .prepare = PrepareSplitHeads});
}

}  // namespace aliquot::ops::attention
