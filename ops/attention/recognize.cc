// Makes one _Attention of the nodes that exporters write for it, and lets it read through those
// that only rearrange its operands or spell out its mask.
#include <algorithm>
#include <cmath>

#include "kernels/simd.h"
#include "ops/attention/attention.h"
#include "ops/prepare/support.h"
#include "ops/quantized/codes.h"
#include "ops/rewrite/rewriter.h"
#include "runtime/state/carried_state.h"

namespace aliquot::ops::attention {
namespace {

const Node* MakerOf(const Rewriter& at, ValueId value) {
  const int index = at.index().producer(value);
  return index >= 0 && at.nodes()[index].after.empty() ? &at.nodes()[index] : nullptr;
}

std::optional<float> LoneFloat(const Rewriter& at, ValueId value) {
  return at.rank(value) <= 4 ? at.LoneFloat(value) : std::nullopt;
}

// The value from which this one was made by nodes that change nothing.
ValueId BeforeNoOps(const Rewriter& at, ValueId value) {
  for (const Node* node = MakerOf(at, value); node != nullptr; node = MakerOf(at, value)) {
    const bool may_be_idle =
        node->op == "Identity" || node->op == "Cast" || node->op == "CastLike" ||
        node->op == "Reshape" || node->op == "Expand" || node->op == "_SplitHeads" ||
        (node->op == "Dropout" && node->inputs.size() < 3) || node->op == "Slice";
    if (!may_be_idle || !at.HaveSameType(value, node->inputs[0])) break;
    if (node->op == "Slice" && node->inputs.size() > 4 && at.ints(node->inputs[4]) != Ints{1})
      break;
    value = node->inputs[0];
  }
  return value;
}

const Node* Behind(const Rewriter& at, ValueId value, std::string_view op) {
  return at.Producer(BeforeNoOps(at, value), op);
}

// The 16-bit floats of which this value is a Cast to float32; otherwise kNoValue.
ValueId BeforeWidening(const Rewriter& at, ValueId value) {
  const Node* cast = Behind(at, value, "Cast");
  const std::optional<DType> from = cast != nullptr ? at.dtype(cast->inputs[0]) : std::nullopt;
  const bool widens = from && IsHalf(*from) && at.dtype(value) == DType::kFloat32;
  return widens ? cast->inputs[0] : kNoValue;
}

// Takes the constant factors off a value of rank 4, and multiplies `scale` by them.
ValueId BeforeScaling(const Rewriter& at, ValueId value, double& scale) {
  value = BeforeNoOps(at, value);
  const Node* node = MakerOf(at, value);
  if (node == nullptr || (node->op != "Mul" && node->op != "Div")) return value;
  const int side = node->op == "Mul" && LoneFloat(at, node->inputs[0]) ? 0 : 1;
  const std::optional<float> factor = LoneFloat(at, node->inputs[side]);
  if (!factor || !std::isnormal(*factor) || !at.HaveSameType(node->inputs[1 - side], value)) {
    return value;
  }
  scale *= node->op == "Mul" ? *factor : 1.0 / *factor;
  return BeforeScaling(at, node->inputs[1 - side], scale);
}

// A value whose Transpose by `order` is an operand, but for a factor and for repeated heads.
struct Source {
  ValueId value = kNoValue;
  Ints order = {0, 1, 2, 3};
  double scale = 1;
};

// Steps back over one rearrangement of a value of rank 4. Keys and values, as a whole, may also
// have been repeated or widened.
bool StepBack(const Rewriter& at, Source& source, bool is_cache) {
  source.value = BeforeScaling(at, source.value, source.scale);
  const Node* node = MakerOf(at, source.value);
  if (node == nullptr) return false;
  const auto through = [&](ValueId before, const Ints& permutation) {
    for (int64_t& axis : source.order) axis = permutation[axis];
    source.value = before;
    return true;
  };
  if (const ValueId half = BeforeWidening(at, source.value); half != kNoValue) {
    return is_cache && through(half, {0, 1, 2, 3});
  }
  if (node->op == "Transpose") {
    const Ints& permutation = node->attributes.Get<Ints>("perm");
    return permutation.size() == 4 && std::ranges::min(permutation) == 0 &&
           through(node->inputs[0], permutation);
  }
  // The rest go through another rank: a Reshape of a Transpose or an Expand of a Reshape.
  const Node* middle = node->op == "Reshape" ? MakerOf(at, node->inputs[0]) : nullptr;
  const Node* first = middle != nullptr ? MakerOf(at, middle->inputs[0]) : nullptr;
  if (first == nullptr || (first->op != "Reshape" && first->op != "Unsqueeze")) return false;
  const Dims x = at.dims(first->inputs[0]);
  const Dims inner = at.dims(first->outputs[0]);
  const Dims y = at.dims(source.value);
  if (x.size() != 4 || y.size() != 4) return false;
  if (middle->op == "Transpose" && middle->attributes.Get<Ints>("perm") == Ints{0, 2, 1}) {
    return inner == Dims{x[0] * x[1], x[2], x[3]} && y == Dims{x[0], x[1], x[3], x[2]} &&
           through(first->inputs[0], {0, 1, 3, 2});
  }
  const int64_t heads = source.order[1];
  if (middle->op != "Expand" || !is_cache || x[heads] == 0) return false;
  Dims once = x, repeated = x, merged = x;
  once.insert(once.begin() + heads + 1, 1);
  repeated.insert(repeated.begin() + heads + 1, y[heads] / x[heads]);
  merged[heads] = y[heads];
  return inner == once && at.dims(middle->outputs[0]) == repeated && y == merged &&
         through(first->inputs[0], {0, 1, 2, 3});
}

// The earliest form of an operand in which its rows are dense. `source` itself if there is none.
Source Earliest(const Rewriter& at, Source source, bool is_cache, bool may_scale) {
  Source best = source;
  for (bool more = at.rank(source.value) == 4; more;) {
    more = StepBack(at, source, is_cache);
    if (source.scale != 1 && !may_scale) break;
    if (source.order[3] == 3 && at.dtype(source.value)) best = source;
  }
  return best;
}

Size SizeAlong(const Rewriter& at, const Source& source, int axis) {
  return at.dims(source.value)[source.order[axis]];
}

// The inputs and attributes of a node in the making.
struct Draft {
  std::vector<ValueId> inputs;
  Attributes attributes;
  ValueId second_bias = kNoValue;  // To be added to the mask.

  Source Get(Input input) const {
    const Ints& order = attributes.Get<Ints>(kOrderOf[input]);
    return order.empty() ? Source{inputs[input]} : Source{inputs[input], order};
  }
  void Set(Input input, const Source& source) {
    inputs[input] = source.value;
    attributes.Set(kOrderOf[input], source.order);
  }
  const Ints& tests() const { return attributes.Get<Ints>("tests"); }
  void Require(Test test, ValueId a, ValueId b = kNoValue) {
    Ints all = tests();
    inputs.resize(kConditions + 2 * all.size(), kNoValue);
    inputs.insert(inputs.end(), {a, b});
    all.push_back(test);
    attributes.Set("tests", std::move(all));
  }
};

// Adds the conditions under which a boolean is `wanted`: at least one, and at most `room`.
void RequireMask(const Rewriter& at, ValueId mask, bool wanted, int64_t room, Draft& draft) {
  mask = BeforeNoOps(at, mask);
  const Node* node = MakerOf(at, mask);
  const std::string_view op = node != nullptr ? node->op : std::string_view();
  const auto is_int64 = [&](ValueId id) { return at.dtype(id) == DType::kInt64; };
  if (op == "Expand" || op == "Not") {
    return RequireMask(at, node->inputs[0], wanted == (op == "Expand"), room, draft);
  }
  if (op == (wanted ? "And" : "Or") && room > 1) {
    const int64_t limit = std::ssize(draft.tests()) + room;
    RequireMask(at, node->inputs[0], wanted, room - 1, draft);
    return RequireMask(at, node->inputs[1], wanted, limit - std::ssize(draft.tests()), draft);
  }
  if ((op.starts_with("Less") || op.starts_with("Greater")) && is_int64(node->inputs[0])) {
    const int low = op.starts_with("Less") == wanted ? 0 : 1;
    return draft.Require(op.ends_with("OrEqual") == wanted ? kLessOrEqual : kLess,
                         node->inputs[low], node->inputs[1 - low]);
  }
  if (op == "Equal" && wanted && is_int64(node->inputs[0])) {
    return draft.Require(kEqual, node->inputs[0], node->inputs[1]);
  }
  draft.Require(wanted ? kTrue : kFalse, mask);
}

ValueId BeforeExpansion(const Rewriter& at, ValueId value) {
  const Node* expand = Behind(at, value, "Expand");
  return expand != nullptr ? BeforeExpansion(at, expand->inputs[0]) : BeforeNoOps(at, value);
}

// Takes a choice between zero and one other number as conditions, if the draft has none.
bool AddAsConditions(const Rewriter& at, ValueId addend, Draft& draft) {
  const Node* where = at.Producer(BeforeExpansion(at, addend), "Where");
  if (where == nullptr || !draft.tests().empty()) return false;
  const std::optional<float> yes = LoneFloat(at, where->inputs[1]);
  const std::optional<float> no = LoneFloat(at, where->inputs[2]);
  if (!yes || !no || (*yes != 0 && *no != 0)) return false;
  RequireMask(at, where->inputs[0], *yes == 0, kMaxConditions, draft);
  draft.attributes.Set("fill", *yes + *no);
  return true;
}

void AbsorbMask(const Rewriter& at, Draft& draft) {
  const ValueId mask = draft.inputs[kMask];
  const Dims shape = at.dims(mask);
  const Source keys = draft.Get(kKeys);
  if (shape.empty() || draft.inputs[kPastKeys] != kNoValue) return;
  const Dims key_shape = at.dims(keys.value);
  if (shape.back() != key_shape[key_shape.size() == 3 ? 1 : keys.order[2]]) return;
  const int64_t room = kMaxConditions - std::ssize(draft.tests());
  if (at.dtype(mask) == DType::kBool && room > 0) {
    RequireMask(at, mask, true, room, draft);
    draft.inputs[kMask] = kNoValue;
  } else {
    draft.inputs[kMask] = AddAsConditions(at, mask, draft) ? kNoValue : BeforeExpansion(at, mask);
  }
}

// The two parts of an operand that is a Concat along its positions.
std::optional<std::array<Source, 2>> PastAndNew(const Rewriter& at, const Source& whole) {
  const Node* concat = at.Producer(whole.value, "Concat");
  if (concat == nullptr || concat->inputs.size() != 2 ||
      (concat->attributes.Get<int64_t>("axis") + 4) % 4 != whole.order[2]) {
    return std::nullopt;
  }
  return std::array{Earliest(at, {concat->inputs[0], whole.order}, false, false),
                    Earliest(at, {concat->inputs[1], whole.order}, false, false)};
}

// Reads a state's past in its blocks, if they have their rows first and then the batch.
void SetPast(const Rewriter& at, Input input, Source past, Draft& draft) {
  const Node* read = at.Producer(past.value, internal::kReadPastOp);
  if (read != nullptr && past.order == Ints{1, 2, 0, 3}) {
    past.value = read->inputs[0];
    draft.attributes.Set(kPartOf[input - kPastKeys],
                         *read->attributes.Find(internal::kPartAttribute));
  }
  draft.Set(input, past);
}

void AbsorbOperands(const Rewriter& at, Draft& draft) {
  draft.Set(kQueries, Earliest(at, draft.Get(kQueries), false, false));
  const auto has_heads = [&](Input i) { return at.rank(draft.inputs[i]) == 4; };
  if (draft.inputs[kPastKeys] != kNoValue || !has_heads(kKeys) || !has_heads(kValues)) return;
  Source keys = Earliest(at, draft.Get(kKeys), true, false);
  Source values = Earliest(at, draft.Get(kValues), true, false);
  if (SizeAlong(at, keys, 1) != SizeAlong(at, values, 1)) return;
  const auto key_parts = PastAndNew(at, keys);
  const auto value_parts = PastAndNew(at, values);
  if (key_parts && value_parts &&
      SizeAlong(at, (*key_parts)[0], 2) == SizeAlong(at, (*value_parts)[0], 2)) {
    SetPast(at, kPastKeys, (*key_parts)[0], draft);
    SetPast(at, kPastValues, (*value_parts)[0], draft);
    keys = (*key_parts)[1];
    values = (*value_parts)[1];
  }
  draft.Set(kKeys, keys);
  draft.Set(kValues, values);
}

// The Softmax over the last axis that gives these weights, perhaps with NaN replaced by zero.
const Node* SoftmaxBehind(const Rewriter& at, ValueId weights, Draft& draft) {
  // A model of 16 bits rounds the weights, which the op has no need to.
  if (const ValueId half = BeforeWidening(at, weights); half != kNoValue) {
    const Node* rounding = Behind(at, half, "Cast");
    if (rounding != nullptr && at.HaveSameType(rounding->inputs[0], weights)) {
      weights = rounding->inputs[0];
    }
  }
  const Node* where = Behind(at, weights, "Where");
  const Node* test = where != nullptr ? at.Producer(where->inputs[0], "IsNaN") : nullptr;
  const bool guarded = test != nullptr && test->inputs[0] == where->inputs[2] &&
                       LoneFloat(at, where->inputs[1]) == 0;
  draft.attributes.Set("zero_if_no_key", guarded ? 1 : 0);
  draft.attributes.Set("zero_if_undefined", guarded ? 1 : 0);
  const Node* softmax = Behind(at, guarded ? where->inputs[2] : weights, "Softmax");
  if (softmax == nullptr || (softmax->attributes.Get<int64_t>("axis") + 4) % 4 != 3) return nullptr;
  // If others want the weights, they are computed anyway.
  const ValueId made = softmax->outputs[0];
  return !at.index().is_output(made) && at.index().readers(made).size() == (guarded ? 2 : 1)
             ? softmax
             : nullptr;
}

// Takes masks, a cap and factors off the scores, and returns the product that is left, if any.
const Node* ProductBehind(const Rewriter& at, ValueId scores, Draft& draft, double& scale) {
  scores = BeforeNoOps(at, scores);
  const Node* node = MakerOf(at, scores);
  if (node == nullptr) return nullptr;
  for (const int side : {0, 1}) {
    const bool adds = node->op == "Add";
    if (!adds && node->op != "Where") break;
    const ValueId inner = node->inputs[adds ? side : 1 + side];
    const ValueId other = node->inputs[adds ? 1 - side : 2 - side];
    if (!at.HaveSameType(inner, scores)) continue;
    Draft trial = draft;
    const std::optional<float> fill = LoneFloat(at, other);
    if (!adds && (!fill || !trial.tests().empty())) continue;
    if (adds && trial.inputs[kMask] == kNoValue) {
      trial.inputs[kMask] = other;
      trial.attributes.Set("bias_first", trial.tests().empty() ? 0 : 1);
    } else if (adds) {
      if (AddAsConditions(at, other, trial)) {
        // It comes before the bias.
      } else if (AddAsConditions(at, trial.inputs[kMask], trial)) {
        trial.inputs[kMask] = other;
        trial.attributes.Set("bias_first", 1);
      } else if (!trial.tests().empty() || std::exchange(trial.second_bias, other) != kNoValue) {
        continue;
      }
    } else {
      RequireMask(at, node->inputs[0], side == 0, kMaxConditions, trial);
      trial.attributes.Set("fill", *fill);
      trial.attributes.Set("fill_replaces", 1);
    }
    if (const Node* product = ProductBehind(at, inner, trial, scale)) {
      draft = std::move(trial);
      return product;
    }
  }
  double outer = 1, inner = 1;
  scores = BeforeScaling(at, scores, outer);
  if (const Node* tanh = at.Producer(scores, "Tanh"); tanh != nullptr && outer > 0) {
    draft.attributes.Set("softcap", static_cast<float>(outer));
    scores = BeforeScaling(at, tanh->inputs[0], inner);
  }
  scale = outer * inner;
  return at.Producer(scores, "MatMul");
}

// The node in hand is the product of the weights and the values.
std::optional<Draft> MatchWrittenOut(const Rewriter& at) {
  Draft draft{.inputs = std::vector(kConditions, kNoValue)};
  const Dims weights = at.dims(at.input(0));
  if (weights.size() != 4 || at.dtype(at.input(0)) != DType::kFloat32) return {};
  const Node* softmax = SoftmaxBehind(at, at.input(0), draft);
  double scale = 1;
  const Node* product =
      softmax != nullptr ? ProductBehind(at, softmax->inputs[0], draft, scale) : nullptr;
  if (product == nullptr) return {};
  const Source queries = Earliest(at, {product->inputs[0]}, false, true);
  const Source keys = Earliest(at, {product->inputs[1], {0, 1, 3, 2}}, true, true);
  const Source values = Earliest(at, {at.input(1)}, true, false);
  for (const Source* each : {&queries, &keys, &values}) {
    if (at.rank(each->value) != 4 || each->order[3] != 3 || SizeAlong(at, *each, 0) != weights[0] ||
        SizeAlong(at, *each, 3) == 0) {
      return {};
    }
  }
  const auto factor = static_cast<float>(scale * queries.scale * keys.scale);
  const Size heads = weights[1];
  if (heads == 0 || SizeAlong(at, queries, 1) != heads || !std::isnormal(factor) ||
      SizeAlong(at, keys, 1) != SizeAlong(at, values, 1) || heads < SizeAlong(at, keys, 1)) {
    return {};
  }
  draft.Set(kQueries, queries);
  draft.Set(kKeys, keys);
  draft.Set(kValues, values);
  draft.attributes.Set("scale", factor);
  return draft;
}

}  // namespace

void FuseAttention(Rewriter& at) {
  const Node& node = at.node();
  if (node.outputs[0] == kNoValue || !at.dtype(node.outputs[0])) return;
  if (node.op == "Transpose") {
    const Node* fused = at.SoleProducer(at.input(0), kOp);
    Ints order = node.attributes.Get<Ints>("perm");
    if (fused == nullptr || order.size() != 4 || order[3] != 3) return;
    Attributes attributes = fused->attributes;
    const Ints& before = attributes.Get<Ints>(kOutputOrder);
    for (int64_t& axis : order) axis = before.empty() ? axis : before[axis];
    attributes.Set(kOutputOrder, std::move(order));
    at.node().name = fused->name;
    return at.Finish(kOp, fused->inputs, std::move(attributes));
  }
  std::optional<Draft> draft;
  if (node.op == "MatMul") draft = MatchWrittenOut(at);
  if (node.op == kOp) draft = Draft{node.inputs, node.attributes};
  if (!draft) return;
  draft->inputs.resize(std::max<size_t>(draft->inputs.size(), kConditions), kNoValue);
  if (draft->second_bias == kNoValue) {
    AbsorbMask(at, *draft);
  } else {
    draft->inputs[kMask] = at.Add("Add", {draft->second_bias, draft->inputs[kMask]});
  }
  AbsorbOperands(at, *draft);
  at.Finish(kOp, std::move(draft->inputs), std::move(draft->attributes));
}

}  // namespace aliquot::ops::attention
