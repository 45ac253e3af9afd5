// ONNX Runtime's own ops for transformers, as ONNX's.
#include <algorithm>

#include "ops/attention/attention.h"
#include "ops/lowered/functions.h"
#include "ops/lowered/refusals.h"
#include "ops/prepare/support.h"

namespace aliquot::ops {
namespace {

constexpr float kBertEpsilon = 1e-12f;

absl::Status BiasGelu(Expansion& to) { return to.Finish(to.Op("Gelu", {to.Plus(to[0], to[1])})); }

absl::Status FastGelu(Expansion& to) {
  const ValueId y = to.Op("Gelu", {to.Plus(to[0], to[1])});
  to.last().attributes.Set("approximate", "tanh");
  return to.Finish(y);
}

absl::Status QuickGelu(Expansion& to) {
  const float alpha = to.TakeFloat("alpha", 1.702f);
  const ValueId scaled = alpha == 1 ? to[0] : to.Times(to[0], to.Like(alpha, to[0]));
  return to.Finish(to.Times(to[0], to.Op("Sigmoid", {scaled})));
}

absl::Status FusedMatMul(Expansion& to) {
  DropDefaults(to.at(), {{"transBatchA", 0}, {"transBatchB", 0}});
  const auto factor = [&](size_t input, const char* flag) {
    return to.TakeInt(flag, 0) != 0 ? Arrange(to, to[input], ".ij", ".ji") : to[input];
  };
  const ValueId y = to.Op("MatMul", {factor(0, "transA"), factor(1, "transB")});
  const float alpha = to.TakeFloat("alpha", 1);
  return to.Finish(alpha == 1 ? y : to.Times(y, to.Like(alpha, to[0])));
}

absl::Status FinishLayerNormalization(Expansion& to, ValueId x, ValueId scale, ValueId shift) {
  const ValueId y = to.Op("LayerNormalization", {x, scale, shift});
  to.last().attributes.Set("epsilon", to.TakeFloat("epsilon", kBertEpsilon));
  return to.Finish(y);
}

// The bias comes first, so that a product before it can take in both sums.
absl::Status SkipLayerNormalization(Expansion& to) {
  const ValueId sum = to.Yield(3, to.Plus(to.Plus(to[0], to[4]), to[1]));
  return FinishLayerNormalization(to, sum, to[2], to[3]);
}

absl::Status SkipSimplifiedLayerNormalization(Expansion& to) {
  const ValueId sum = to.Yield(3, to.Plus(to.Plus(to[0], to[3]), to[1]));
  return to.Finish(NormalizeByRms(to, sum, to[2], -1, to.TakeFloat("epsilon", kBertEpsilon)));
}

absl::Status EmbedLayerNormalization(Expansion& to) {
  if (!to.has(2) || !to.has(3) || !to.has(5)) return Invalid("a table or the scale is missing");
  to.TakeInt("mask_index_type", 0);
  const ValueId positions = to.has(8) ? to[8] : to.Iota(to.Dim(to[0], 1));
  ValueId sum = to.Plus(to.Op("Gather", {to[2], to[0]}), to.Op("Gather", {to[3], positions}));
  if (to.has(1) && to.has(4)) sum = to.Plus(sum, to.Op("Gather", {to[4], to[1]}));
  const ValueId zero = to.Like(0, to[0]);
  to.Yield(1, to.has(7) ? to.Op("ReduceSum", {to[7], to.List({1})}, {{"keepdims", 0}})
                        : to.Op("Expand", {zero, to.Dim(to[0], 0)}));
  return FinishLayerNormalization(to, to.Yield(2, sum), to[5], to[6]);
}

// The inputs of ONNX's Attention, but for the two kinds of mask that ONNX Runtime has.
struct Attended {
  ValueId queries, keys, values, key_mask, bias, past_keys, past_values;
  bool lengths_may_differ = false;  // Of the queries and the new keys.
};

// Gives the present keys, with the values as the next value.
ValueId YieldAttention(Expansion& to, const Attended& of) {
  ValueId mask = of.bias;
  const float filter = to.TakeFloat("mask_filter_value", -10000);
  if (of.key_mask != kNoValue) {
    ValueId keys = to.Dim(of.keys, -2);
    if (of.past_keys != kNoValue) keys = to.Plus(keys, to.Dim(of.past_keys, 2));
    const ValueId hidden = to.Op("_KeyMask", {of.key_mask, to.Join({to.Dim(of.queries, 0), keys})});
    mask = to.Plus(to.Op("Where", {hidden, to.Float(filter), to.Float(0)}), of.bias);
  }
  const int64_t heads = to.TakeInt("num_heads", 0);
  const ValueId y =
      to.Op("Attention", {of.queries, of.keys, of.values, mask, of.past_keys, of.past_values},
            {{"q_num_heads", heads},
             {"kv_num_heads", heads},
             {"is_causal", to.TakeInt("unidirectional", 0)},
             {attention::kLastSeesAll, of.lengths_may_differ ? 1 : 0}});
  if (const float scale = to.TakeFloat("scale", 0); scale != 0)
    to.last().attributes.Set("scale", scale);
  ValueId present = kNoValue;
  if (to.wants(1) || to.wants(2)) {
    present = to.AddOutput();
    to.AddOutput();
  }
  to.Yield(0, y);
  return present;
}

// `packed` has the queries, keys and values side by side; `past` has the keys and then the values.
absl::Status AttendPacked(Expansion& to, ValueId packed, ValueId mask, ValueId past, ValueId bias) {
  DropDefaults(to.at(), {{"do_rotary", 0}, {"past_present_share_buffer", 0}});
  to.TakeInt("rotary_embedding_dim", 0);  // It says nothing without `do_rotary`.
  const Ints sizes = to.TakeInts("qkv_hidden_sizes");
  const ValueId queries = sizes.empty()
                              ? to.Op("Split", {packed}, {{"axis", 2}, {"num_outputs", 3}})
                              : to.Op("Split", {packed, to.at().AddInts(sizes)}, {{"axis", 2}});
  const ValueId keys = to.AddOutput();
  const ValueId values = to.AddOutput();
  const auto half = [&](int64_t index) {
    return past != kNoValue ? to.Pick(past, 0, index) : past;
  };
  const ValueId present = YieldAttention(to, {queries, keys, values, mask, bias, half(0), half(1)});
  if (present != kNoValue) {
    to.Yield(1, to.Join({to.Unsqueeze(present, {0}), to.Unsqueeze(present + 1, {0})}));
  }
  return absl::OkStatus();
}

absl::Status FusedAttention(Expansion& to) {
  ALIQUOT_RETURN_IF_ERROR(RefuseInputs(to.at(), 6, {"past_sequence_length"}));
  return AttendPacked(to, to.Plus(to.Op("MatMul", {to[0], to[1]}), to[2]), to[3], to[4], to[5]);
}

absl::Status QAttention(Expansion& to) {
  const ValueId packed = to.Op("com.microsoft.MatMulIntegerToFloat",
                               {to[0], to[1], to[3], to[4], to[6], to[7], to[2]});
  return AttendPacked(to, packed, to[5], to[8], kNoValue);
}

// Adds the part [begin, end) of the bias, unless the operand is by heads, which means that it had
// it when it was first computed. Zero is then added, and attention reads through that.
ValueId WithBias(Expansion& to, ValueId operand, ValueId bias, ValueId begin, ValueId end) {
  const ValueId by_heads = to.Op("Equal", {to.Op("Size", {to.Op("Shape", {operand})}), to.Int(4)});
  const ValueId then_zero = to.Join({bias, to.Reshape(to.Like(-0.0f, bias), {1})});
  return to.Plus(operand,
                 to.Op("Slice", {then_zero, to.Op("Where", {by_heads, to.List({-1}), begin}),
                                 to.Op("Where", {by_heads, to.List({INT64_MAX}), end})}));
}

absl::Status MultiHeadAttention(Expansion& to) {
  ALIQUOT_RETURN_IF_ERROR(RefuseInputs(to.at(), 8, {"past_sequence_length", "cache_indirection"}));
  if (!to.has(1) || !to.has(2))
    return Unsupported("packed forms, without 'key' or 'value', are not supported");
  if (to.wants(3)) return Unsupported("the output 'qk' is not supported");
  ValueId parts[] = {to[0], to[1], to[2]};
  if (to.has(3)) {
    const ValueId width = to.Dim(to[0], 2);
    const ValueId bounds[] = {to.List({0}), width, to.Plus(width, width), to.Dim(to[3], 0)};
    for (int i = 0; i < 3; ++i) parts[i] = WithBias(to, parts[i], to[3], bounds[i], bounds[i + 1]);
  }
  const ValueId present = YieldAttention(
      to, {parts[0], parts[1], parts[2], to[4], to[5], to[6], to[7], /*lengths_may_differ=*/true});
  for (int i = 0; present != kNoValue && i < 2; ++i) to.Yield(1 + i, present + i);
  return absl::OkStatus();
}

absl::Status FusedRotaryEmbedding(Expansion& to) {
  if (to.TakeFloat("scale", 1) != 1 || to.TakeInt("is_packed_batching", 0) != 0) {
    return Unsupported("'scale' and 'is_packed_batching' are not supported");
  }
  return to.Finish(to.at().Add("RotaryEmbedding", {to[0], to[2], to[3], to[1]}, to.TakeAll()));
}

constexpr LoweringRule kOnnxRuntimeRules[] = {
    {"com.microsoft.Attention", {2, 7}, FusedAttention},
    {"com.microsoft.BiasGelu", {2}, BiasGelu},
    {"com.microsoft.EmbedLayerNormalization", {1, 9}, EmbedLayerNormalization},
    {"com.microsoft.FastGelu", {1, 2}, FastGelu},
    {"com.microsoft.FusedMatMul", {2}, FusedMatMul},
    {"com.microsoft.Gelu", {1}, BiasGelu},
    {"com.microsoft.MultiHeadAttention", {1, 10}, MultiHeadAttention},
    {"com.microsoft.QAttention", {5, 9}, QAttention},
    {"com.microsoft.QuickGelu", {1}, QuickGelu},
    {"com.microsoft.RotaryEmbedding", {4}, FusedRotaryEmbedding},
    {"com.microsoft.SkipLayerNormalization", {3, 5}, SkipLayerNormalization},
    {"com.microsoft.SkipSimplifiedLayerNormalization", {3, 4}, SkipSimplifiedLayerNormalization},
};

// Which keys a `mask_index` hides, as [batch, 1, 1 or queries, keys]. Input 1 has the batch and the
// keys. The mask has flags, or else the end of each sequence. After those may come the start of
// each, or offsets that only a GPU needs.
absl::StatusOr<Kernel> PrepareKeyMask(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kInt32, 0, 1));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints sizes, RequireInts(node, 1));
  if (sizes.size() != 2) return Invalid("it needs two sizes");
  const Shape& mask = node.input(0).shape;
  const int64_t batch = sizes[0];
  const int64_t keys = sizes[1];
  const bool has_flags = (mask.rank() == 2 || mask.rank() == 3) && mask[0] == batch;
  const bool has_starts = mask == Shape{2 * batch};
  if (!has_flags && !has_starts && mask != Shape{batch} && mask != Shape{3 * batch + 2}) {
    return Unsupported("a mask of the shape ", mask, " is not supported for a batch of ", batch);
  }
  if (has_flags && mask.back() != keys)
    return Invalid("the mask ", mask, " is not for ", keys, " keys");
  node.SetOutput(0, DType::kBool, {batch, 1, mask.rank() == 3 ? mask[1] : 1, keys});
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const std::span<const int32_t> given = context.input(0).values<int32_t>();
    const std::span<bool> hidden = y->values<bool>();
    for (int64_t i = 0; i < std::ssize(hidden); ++i) {
      const int64_t start = has_starts ? given[batch + i / keys] : 0;
      hidden[i] = has_flags ? given[i] <= 0 : i % keys >= given[i / keys] || i % keys < start;
    }
    return absl::OkStatus();
  });
}

}  // namespace

void RegisterOnnxRuntimeOps() {
  RegisterLowerings(kOnnxRuntimeRules);
  RegisterOp({.name = "_KeyMask", .inputs = {2}, .prepare = PrepareKeyMask});
}

}  // namespace aliquot::ops
