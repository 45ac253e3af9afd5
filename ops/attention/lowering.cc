// ONNX's Attention and ONNX Runtime's GroupQueryAttention, as _Attention and plain nodes.
#include "ops/attention/attention.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops::attention {
namespace {

class AttentionLowering {
 public:
  explicit AttentionLowering(Rewriter& at)
      : at_(at), cache_type_(at.Take<int64_t>(kCacheType, 0)) {}

  void Standard() {
    enum : uint8_t { kMaskInput = 3, kPastKey, kPastValue, kValidKeys };
    const int64_t kv_heads = at_.Take<int64_t>("kv_num_heads", 0);
    Attributes attributes = {{"heads", at_.Take<int64_t>("q_num_heads", 0)},
                             {"kv_heads", kv_heads}};
    const bool causal = at_.Take<int64_t>("is_causal", 0) != 0;
    const int64_t stage = at_.Take<int64_t>("qk_matmul_output_mode", 0);
    at_.Take<int64_t>("softmax_precision", 0);
    if (at_.input(0) == kNoValue || at_.input(1) == kNoValue || at_.input(2) == kNoValue ||
        (at_.input(kPastKey) == kNoValue) != (at_.input(kPastValue) == kNoValue)) {
      return at_.Fail(Invalid("it needs queries, keys and values, and both pasts or neither"));
    }
    const bool has_past = at_.input(kPastKey) != kNoValue;
    for (const int i : {0, 1}) {
      ValueId& operand = inputs_[kKeys + i] = at_.input(kKeys + i);
      if (!has_past && Output(1 + i) == kNoValue) continue;
      operand = AsCached(operand, kv_heads);
      if (has_past) operand = at_.Add("Concat", {at_.input(kPastKey + i), operand}, {{"axis", 2}});
      operand = AsOutput(operand, 1 + i);
    }
    inputs_[kQueries] = at_.input(0);
    inputs_[kMask] = at_.input(kMaskInput);
    const ValueId keys = Positions(inputs_[kKeys]);
    ValueId first_query = has_past ? Length(at_.input(kPastKey)) : Scalar(0);
    if (at_.input(kValidKeys) != kNoValue) {
      const ValueId valid = at_.Reshape(at_.input(kValidKeys), {-1, 1, 1, 1});
      Require(kLess, keys, valid);
      if (!has_past) first_query = at_.Add("Sub", {valid, Length(at_.input(0))});
    }
    if (causal) {
      const ValueId queries = at_.Reshape(Positions(at_.input(0)), {-1, 1});
      Require(kLessOrEqual, keys, at_.Add("Add", {queries, first_query}));
    }
    Complete(attributes);
    if (Output(3) != kNoValue) {
      Attributes staged = attributes;
      staged.Set("stage", stage);
      AsOutput(at_.Add(kScoresOp, inputs_, std::move(staged)), 3);
    }
    Finish(std::move(attributes));
  }

  // Each sequence's new rows go after its own last one, wherever the cache ends.
  void Grouped() {
    enum : uint8_t { kPastKey = 3, kLastRows = 5, kTotal, kCos, kSin, kPositions, kBias, kEnd };
    const int64_t heads = at_.Take<int64_t>("num_heads", 0);
    const int64_t kv_heads = at_.Take<int64_t>("kv_num_heads", 0);
    const int64_t window = at_.Take<int64_t>("local_window_size", -1);
    const bool rotates = at_.Take<int64_t>("do_rotary", 0) != 0;
    const int64_t interleaved = at_.Take<int64_t>("rotary_interleaved", 0);
    if (at_.Take<int64_t>("smooth_softmax", 0) > 0 || at_.node().inputs.size() > kEnd ||
        Output(3) != kNoValue) {
      return at_.Fail(Unsupported("sinks, quantised caches and the scores are not supported"));
    }
    if (heads < 1 || kv_heads < 1 || at_.input(0) == kNoValue || at_.input(kLastRows) == kNoValue ||
        at_.input(kTotal) == kNoValue || (at_.input(1) == kNoValue) != (at_.input(2) == kNoValue) ||
        (rotates && (at_.input(kCos) == kNoValue || at_.input(kSin) == kNoValue))) {
      return at_.Fail(Invalid("an input or a number of heads is missing"));
    }
    std::array<ValueId, 3> operands = {at_.input(0), at_.input(1), at_.input(2)};
    if (operands[1] == kNoValue) operands = Unpack(heads, kv_heads);

    const ValueId count = Length(operands[0]);
    const ValueId last = at_.Add("Cast", {at_.Reshape(at_.input(kLastRows), {-1})}, {{"to", 7}});
    // A prompt that is padded on the right starts at 0 too.
    const ValueId starts =
        at_.Add("Max", {at_.Add("Sub", {at_.Add("Add", {last, Scalar(1)}), count}), Scalar(0)});
    const ValueId rows = at_.Add("Add", {at_.Reshape(starts, {-1, 1}), Positions(operands[0])});
    for (int i = 0; rotates && i < 2; ++i) {
      const Tensor cosines = at_.constant(at_.input(kCos));
      const int64_t width = cosines && cosines.shape().rank() == 2 ? 2 * cosines.shape()[1] : 0;
      operands[i] = at_.Add("RotaryEmbedding",
                            {operands[i], at_.input(kCos), at_.input(kSin),
                             at_.input(kPositions) != kNoValue ? at_.input(kPositions) : rows},
                            {{"num_heads", i == 0 ? heads : kv_heads},
                             {"interleaved", interleaved},
                             {"rotary_embedding_dim", width}});
    }
    inputs_[kQueries] = operands[0];
    for (const int i : {0, 1}) {
      const ValueId fresh = AsCached(operands[1 + i], kv_heads);
      const ValueId past = at_.input(kPastKey + i);
      inputs_[kKeys + i] = AsOutput(
          past == kNoValue ? fresh
                           : at_.Add("_ExtendCache", {past, fresh, starts, at_.input(kTotal)}),
          1 + i);
    }
    inputs_[kMask] = at_.input(kBias);
    const ValueId keys = Positions(inputs_[kKeys]);
    const ValueId queries = at_.Add("Unsqueeze", {rows, at_.AddInts({1, 3})});
    Require(kLessOrEqual, keys, queries);
    if (window >= 0) Require(kLess, at_.Add("Sub", {queries, Scalar(window)}), keys);
    Attributes attributes = {{"heads", heads}, {"kv_heads", kv_heads}};
    Complete(attributes);
    Finish(std::move(attributes));
  }

 private:
  ValueId Output(size_t index) {
    return index < at_.node().outputs.size() ? at_.node().outputs[index] : kNoValue;
  }

  // Has the node that was added last make this output of the one in hand, if that has it.
  ValueId AsOutput(ValueId made, size_t index) {
    return Output(index) == kNoValue ? made : at_.graph().nodes.back().outputs[0] = Output(index);
  }

  ValueId AsCached(ValueId rows, int64_t heads) {
    rows = at_.Add("_SplitHeads", {rows}, {{"heads", heads}});
    return cache_type_ == 0 ? rows : at_.Add("Cast", {rows}, {{"to", cache_type_}});
  }

  ValueId Scalar(int64_t value) {
    return at_.graph().AddConstant(*IntsTensor({value}).Reshape({}));
  }

  // With heads or without, the positions are the last axis but one.
  ValueId Length(ValueId operand) {
    return at_.Add("Squeeze", {at_.Add("Shape", {operand}, {{"start", -2}, {"end", -1}})});
  }
  ValueId Positions(ValueId operand) {
    return at_.Add("Range", {Scalar(0), Length(operand), Scalar(1)});
  }

  std::array<ValueId, 3> Unpack(int64_t heads, int64_t kv_heads) {
    const Ints ends = {0, heads, heads + kv_heads, heads + 2 * kv_heads};
    const ValueId all = at_.Add("Reshape", {at_.input(0), at_.AddInts({0, 0, ends[3], -1})});
    std::array<ValueId, 3> operands{};
    for (int i = 0; i < 3; ++i) {
      const ValueId some = at_.Add(
          "Slice", {all, at_.AddInts({ends[i]}), at_.AddInts({ends[i + 1]}), at_.AddInts({2})});
      operands[i] = at_.Add("Reshape", {some, at_.AddInts({0, 0, -1})});
    }
    return operands;
  }

  void Require(Test test, ValueId a, ValueId b) {
    tests_.push_back(test);
    inputs_.insert(inputs_.end(), {a, b});
  }

  // What is left of the node's attributes goes along, to be refused if it is unknown.
  void Complete(Attributes& attributes) {
    attributes.Set("tests", tests_);
    for (const auto& [name, value] : at_.node().attributes) attributes.Set(name, value);
  }

  void Finish(Attributes attributes) {
    at_.node().outputs.resize(1, kNoValue);
    at_.Finish(kOp, inputs_, std::move(attributes));
  }

  Rewriter& at_;
  const int64_t cache_type_;
  std::vector<ValueId> inputs_ = std::vector(kConditions, kNoValue);
  Ints tests_;
};

}  // namespace

void LowerAttention(Rewriter& at) {
  if (at.node().op == "Attention") {
    AttentionLowering(at).Standard();
  } else if (at.node().op == "com.microsoft.GroupQueryAttention") {
    AttentionLowering(at).Grouped();
  }
}

}  // namespace aliquot::ops::attention
