// ONNX's Attention and ONNX Runtime's GroupQueryAttention, as _Attention and plain nodes.
#include "ops/attention/attention.h"
#include "ops/lowered/refusals.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops::attention {
namespace {

// Beyond any position, and far from overflow.
constexpr int64_t kFar = int64_t{1} << 60;

class AttentionLowering {
 public:
  explicit AttentionLowering(Rewriter& at)
      : at_(at), cache_type_(at.Take<int64_t>(kCacheType, 0)) {}

  absl::Status Standard() {
    enum : uint8_t { kMaskInput = 3, kPastKey, kPastValue, kValidKeys, kEnd };
    const int64_t kv_heads = at_.Take<int64_t>("kv_num_heads", 0);
    attributes_ = {{"heads", at_.Take<int64_t>("q_num_heads", 0)}, {"kv_heads", kv_heads}};
    const int64_t left = at_.Take<int64_t>("left_window_size", -1);
    int64_t right = at_.Take<int64_t>("right_window_size", -1);
    if (left < -1 || right < -1) {
      return Invalid("'left_window_size' and 'right_window_size' must be -1 or more");
    }
    if (at_.Take<int64_t>("is_causal", 0) != 0) right = 0;
    const bool last_sees_all = at_.Take<int64_t>(kLastSeesAll, 0) != 0;
    const int64_t stage = at_.Take<int64_t>("qk_matmul_output_mode", 0);
    at_.Take<int64_t>("softmax_precision", 0);
    if (const float* scale = std::get_if<float>(at_.node().attributes.Find("scale"));
        scale != nullptr && *scale == 0) {
      return Invalid("'scale' cannot be 0");
    }
    ALIQUOT_RETURN_IF_ERROR(TakeTheRest(kEnd));
    if (!Has(0) || !Has(1) || !Has(2) || Has(kPastKey) != Has(kPastValue)) {
      return Invalid("it needs queries, keys and values, and both pasts or neither");
    }
    const bool has_past = Has(kPastKey);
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
    if (Has(kValidKeys)) {
      const ValueId valid = at_.Reshape(at_.input(kValidKeys), {-1, 1, 1, 1});
      Require(kLess, keys, valid);
      if (!has_past) first_query = at_.Add("Sub", {valid, Length(at_.input(0))});
    }
    const ValueId rows = at_.Reshape(Positions(at_.input(0)), {-1, 1});
    const ValueId queries = at_.Add("Add", {rows, first_query});
    if (left >= 0) Require(kLessOrEqual, Shifted(queries, -left), keys);
    if (right >= 0) {
      ValueId reach = Shifted(queries, right);
      if (last_sees_all) {
        const ValueId is_last = at_.Add("Equal", {rows, Shifted(Length(at_.input(0)), -1)});
        reach = at_.Add("Where", {is_last, Scalar(kFar), reach});
      }
      Require(kLessOrEqual, keys, reach);
    }
    if (Output(3) != kNoValue) {
      AsOutput(at_.Add(kScoresOp, inputs_, attributes_), 3);
      at_.graph().nodes.back().attributes.Set("stage", stage);
    }
    return Finish();
  }

  // Each sequence's new rows go after its own last one, wherever the cache ends.
  absl::Status Grouped() {
    const int64_t heads = at_.Take<int64_t>("num_heads", 0);
    const int64_t kv_heads = at_.Take<int64_t>("kv_num_heads", 0);
    attributes_ = {{"heads", heads}, {"kv_heads", kv_heads}};
    const int64_t window = std::min(at_.Take<int64_t>("local_window_size", -1), kFar);
    const bool slides = at_.Take<int64_t>("sliding_window_cache", 0) != 0;
    const bool causal = at_.Take<int64_t>("causal", 1) != 0;
    const bool smooth = at_.Take<int64_t>("smooth_softmax", 0) > 0;
    const bool rotates = at_.Take<int64_t>("do_rotary", 0) != 0;
    const int64_t interleaved = at_.Take<int64_t>("rotary_interleaved", 0);
    ALIQUOT_RETURN_IF_ERROR(RefuseUnbuiltGroupedForms());
    if (heads < 1 || kv_heads < 1 || !Has(0) || !Has(kLastRows) || !Has(kTotal) ||
        Has(1) != Has(2) || Has(kCache) != Has(kCache + 1) ||
        (rotates && (!Has(kCos) || !Has(kSin)))) {
      return Invalid("an input or a number of heads is missing");
    }
    if (slides && (window < 1 || !Has(kCache))) {
      return Invalid("'sliding_window_cache' needs a past and a positive 'local_window_size'");
    }
    if (!causal && window >= 0) return Invalid("'local_window_size' needs 'causal'");
    std::array<ValueId, 3> operands = {at_.input(0), at_.input(1), at_.input(2)};
    if (!Has(1)) operands = Unpack(heads, kv_heads);

    const ValueId last = at_.Add("Cast", {at_.Reshape(at_.input(kLastRows), {-1})}, {{"to", 7}});
    const ValueId ends = Shifted(last, 1);
    // A prompt that is padded on the right starts at 0 too.
    const ValueId starts = at_.Add("Max", {at_.Add("Sub", {ends, Length(operands[0])}), Scalar(0)});
    const ValueId rows = at_.Add("Add", {at_.Reshape(starts, {-1, 1}), Positions(operands[0])});
    const ValueId turns = Has(kPositions) ? StatedPositions(operands[0]) : rows;
    for (int i = 0; rotates && i < 2; ++i) {
      operands[i] =
          at_.Add("RotaryEmbedding", {operands[i], at_.input(kCos), at_.input(kSin), turns},
                  {{"num_heads", i == 0 ? heads : kv_heads},
                   {"interleaved", interleaved},
                   {kAsFarAsAngles, 1}});
    }
    inputs_[kQueries] = operands[0];
    inputs_[kMask] = at_.input(kBias);
    if (Has(kHeadSinks)) {
      inputs_[kSinks] = at_.Reshape(at_.input(kHeadSinks), {heads, 1, 1});
    } else if (smooth) {
      inputs_[kSinks] = at_.AddScalar(0, operands[0]);
    }
    const ValueId keys = slides ? Slide(operands, kv_heads, window, starts, ends, rows)
                                : Extend(operands, kv_heads, starts);
    const ValueId queries = at_.Add("Unsqueeze", {rows, at_.AddInts({1, 3})});
    const ValueId reach = at_.Reshape(last, {-1, 1, 1, 1});
    Require(kLessOrEqual, keys, causal ? at_.Add("Min", {queries, reach}) : reach);
    if (window >= 0) Require(kLess, Shifted(queries, -window), keys);
    return Finish();
  }

 private:
  // GroupQueryAttention's inputs.
  enum : uint8_t { kCache = 3, kLastRows = 5, kTotal, kCos, kSin, kPositions, kBias, kHeadSinks };

  absl::Status RefuseUnbuiltGroupedForms() {
    const auto later = {"k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"};
    ALIQUOT_RETURN_IF_ERROR(RefuseInputs(at_, kHeadSinks + 1, later));
    // They say nothing without those weights.
    for (const char* name : {"qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}) {
      at_.Take(name, 0.0f);
    }
    DropDefaults(at_, {{"k_quant_type", "NONE"},
                       {"v_quant_type", "NONE"},
                       {"kv_cache_bit_width", 0},
                       {"qk_output", 0}});
    ALIQUOT_RETURN_IF_ERROR(TakeTheRest(kHeadSinks + 1 + later.size()));
    if (Output(3) != kNoValue) return Unsupported("the output 'output_qk' is not supported");
    return absl::OkStatus();
  }

  // In a first prompt, every sequence counts on from the very first of `position_ids`.
  ValueId StatedPositions(ValueId queries) {
    const ValueId stated = at_.input(kPositions);
    const ValueId total = at_.Add("Cast", {at_.input(kTotal)}, {{"to", 7}});
    const ValueId first = at_.Add("Gather", {at_.Reshape(stated, {-1}), Scalar(0)});
    return at_.Add("Where", {at_.Add("Equal", {total, Length(queries)}),
                             at_.Add("Add", {first, Positions(queries)}), stated});
  }

  // These two add the new keys and values to the cache, and give the position of each key.
  ValueId Extend(const std::array<ValueId, 3>& operands, int64_t kv_heads, ValueId starts) {
    for (const int i : {0, 1}) {
      ValueId all = AsCached(operands[1 + i], kv_heads);
      if (Has(kCache)) {
        all = at_.Add("_ExtendCache", {at_.input(kCache + i), all, starts, at_.input(kTotal)});
      }
      inputs_[kKeys + i] = AsOutput(all, 1 + i);
    }
    return Positions(inputs_[kKeys]);
  }

  // The cache holds the latest positions from its first row on. Whenever it is full, all go that
  // the next query cannot see. Attention reads the old cache, since a step may drop what it needs.
  ValueId Slide(const std::array<ValueId, 3>& operands, int64_t kv_heads, int64_t window,
                ValueId starts, ValueId ends, ValueId rows) {
    const ValueId capacity = at_.Add("Max", {Length(at_.input(kCache)), Scalar(window)});
    const ValueId stride = Shifted(capacity, 1 - window);
    const auto first_held = [&](ValueId length) {
      const ValueId unseen = at_.Add("Max", {Shifted(length, -window), Scalar(0)});
      return at_.Add("Mul", {at_.Add("Div", {unseen, stride}), stride});
    };
    const ValueId first = first_held(starts);
    const ValueId held = at_.Add("Sub", {starts, first});
    const ValueId dropped = at_.Add("Sub", {first_held(ends), first});
    for (const int i : {0, 1}) {
      const ValueId past = at_.input(kCache + i);
      const ValueId fresh = AsCached(operands[1 + i], kv_heads);
      AsOutput(at_.Add("_SlideCache", {past, fresh, held, dropped}, {{"window", window}}), 1 + i);
      inputs_[kKeys + i] = at_.Add("Concat", {past, fresh}, {{"axis", 2}});
    }
    const ValueId places = Positions(at_.input(kCache));
    const ValueId old =
        at_.Add("Where", {at_.Add("Less", {places, at_.Reshape(held, {-1, 1})}),
                          at_.Add("Add", {places, at_.Reshape(first, {-1, 1})}), Scalar(kFar)});
    const ValueId keys =
        at_.Add("Unsqueeze", {at_.Add("Concat", {old, rows}, {{"axis", 1}}), at_.AddInts({1, 2})});
    if (Has(kBias)) inputs_[kMask] = Columns(at_.input(kBias), keys);
    return keys;
  }

  // The columns of a bias at each sequence's positions; the last for those that lie beyond it.
  ValueId Columns(ValueId bias, ValueId positions) {
    const auto broadcast = [&](ValueId value, ValueId like) {
      const ValueId outer = at_.Add("Shape", {like}, {{"end", 3}});
      return at_.Add("Expand",
                     {value, at_.Add("Concat", {outer, at_.AddInts({1})}, {{"axis", 0}})});
    };
    const ValueId last = Shifted(at_.Add("Shape", {bias}, {{"start", -1}}), -1);
    return at_.Add("GatherElements",
                   {broadcast(bias, positions), broadcast(at_.Add("Min", {positions, last}), bias)},
                   {{"axis", 3}});
  }

  bool Has(size_t input) const { return at_.input(input) != kNoValue; }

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

  ValueId Shifted(ValueId positions, int64_t by) {
    return by == 0 ? positions : at_.Add("Add", {positions, Scalar(std::clamp(by, -kFar, kFar))});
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
    Ints tests = attributes_.Get<Ints>("tests");
    tests.push_back(test);
    attributes_.Set("tests", std::move(tests));
    inputs_.insert(inputs_.end(), {a, b});
  }

  // Passes on the attributes that both ops share with kOp, and refuses whatever else is left.
  absl::Status TakeTheRest(size_t max_inputs) {
    for (const char* name : {"scale", "softcap"}) attributes_.Set(name, at_.Take(name, 0.0f));
    for (const auto& [name, value] : at_.node().attributes) {
      if (!name.starts_with('_')) return Unsupported("the attribute '", name, "' is not supported");
    }
    if (at_.node().inputs.size() <= max_inputs) return absl::OkStatus();
    return Invalid("it has ", at_.node().inputs.size(), " inputs, where the op takes ", max_inputs);
  }

  absl::Status Finish() {
    at_.node().outputs.resize(1, kNoValue);
    at_.Finish(kOp, inputs_, std::move(attributes_));
    return absl::OkStatus();
  }

  Rewriter& at_;
  const int64_t cache_type_;
  std::vector<ValueId> inputs_ = std::vector(kConditions, kNoValue);
  Attributes attributes_;
};

}  // namespace

void LowerAttention(Rewriter& at) {
  absl::Status status;
  if (at.node().op == "Attention") {
    status = AttentionLowering(at).Standard();
  } else if (at.node().op == "com.microsoft.GroupQueryAttention") {
    status = AttentionLowering(at).Grouped();
  }
  if (!status.ok()) at.Fail(status);
}

}  // namespace aliquot::ops::attention
