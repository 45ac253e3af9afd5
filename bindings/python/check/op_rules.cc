// The names are those of ATen's ops, less a leading "_foreach_" and a trailing "_".
#include "bindings/python/check/op_rules.h"

#include <fnmatch.h>

#include <algorithm>
#include <string>

namespace aliquot::python {
namespace {

constexpr std::string_view kPyTorchsNamespaces =
    "aten prim prims quantized _quantized quantization quantized_decomposed sparse mkl mkldnn "
    "mkldnn_prepacked onednn prepacked c10d c10d_functional _c10d_functional* _dtensor fsdp "
    "inductor profiler debugprims rngprims export static_runtime";

constexpr std::string_view kMakeEmpty = "empty* new_empty* _empty* resize* _resize*";

// Asking for NaN is how a script looks for the fill itself.
constexpr std::string_view kIgnoreValues =
    "*_like new_* _new_* set set_* is_* sym_* _has_* size stride numel dim result_type isnan "
    "record_stream _assert_tensor_metadata _shape_as_tensor _debug_* retain* requires_grad _use_* "
    "_fused_sdp_choice _backward _nested_* _test_*";
constexpr std::string_view kReadAfterAll = "is_nonzero";

constexpr std::string_view kOverwriteSelf =
    "copy fill zero normal uniform random bernoulli exponential geometric cauchy log_normal "
    "normal_functional";

// They copy elements, or read only those that another argument picks.
constexpr std::string_view kMove =
    "*_as *_copy copy _copy_* to to_* _to_* clone lift* cat concat* *stack _chunk_cat block_diag "
    "repeat* tile index _unsafe_* unsafe_* index_select index_put _index_put* index_fill "
    "index_reduce put gather take* scatter scatter_reduce *_scatter masked_fill masked_select "
    "where embedding embedding_bag _embedding_bag* pad *_pad_* *_pad?d pad_sequence _pack_padded* "
    "tril triu diag* fill_diagonal trace flip* roll rot90 *shuffle im2col *split* chunk unbind "
    "atleast_* broadcast_* meshgrid flatten_* unflatten_* *pin_memory sparse_* _sparse_*tensor* "
    "nll_loss* ormqr orgqr linalg_householder_product";
constexpr std::string_view kPickingArguments = "index indices mask condition target offsets";

constexpr std::string_view kIdempotent =
    "copy fill zero masked_fill index_put _index_put* abs absolute relu hardtanh clamp* clip "
    "maximum minimum nan_to_num ceil floor round trunc fix sign";

constexpr std::string_view kConvert = "to _to_copy type_as copy";

constexpr std::string_view kSaveNothing = "add sub neg cat stack clone copy _to_copy sum mean";

// Each element of the result comes from many of the input, which are read after it is written.
constexpr std::string_view kBearNoOverlap =
    "mm bmm mv matmul linalg_matmul linalg_multi_dot chain_matmul _int_mm kron cross linalg_cross "
    "index index_select "
    "gather take avg_pool?d max_pool?d_with_indices";
constexpr std::string_view kBearOnlySelf =
    "addmm addbmm baddbmm addmv addr _addmm_activation linear";
// They work on copies, or write only when they have read all.
constexpr std::string_view kBearAnyOverlap =
    "linalg_* _linalg_* fft_* _fft_* cholesky* inverse dot vdot inner tensordot fill";

Use UseOf(const TorchSchema& schema, std::string_view op, const TorchArgument& argument) {
  const std::string_view name = argument.name;
  if (name.starts_with("running_")) return Use::kStatistics;
  if (argument.is_out) return Use::kOverwritten;
  if (MatchesAny(op, kMakeEmpty)) return Use::kIgnored;
  if (MatchesAny(op, kIgnoreValues) && !MatchesAny(op, kReadAfterAll)) return Use::kIgnored;
  if (name == "self" && MatchesAny(op, kOverwriteSelf)) {
    return argument.written ? Use::kOverwritten : Use::kIgnored;
  }
  if (argument.aliased && !argument.written) return Use::kViewed;
  if (name == "other" && op.ends_with("_as")) return Use::kIgnored;
  if (MatchesAny(name, kPickingArguments)) return Use::kRead;
  // Gradients' ops are often given a tensor for its shape, or a workspace that is partly written.
  if (op.find("_backward") != std::string_view::npos && !name.starts_with("grad")) {
    return Use::kIgnored;
  }
  const bool triangular = std::ranges::any_of(schema.arguments, [](const TorchArgument& each) {
    return MatchesAny(each.name, "upper UPLO");
  });
  const bool is_scratch = argument.written && name != "self";
  return triangular || is_scratch || MatchesAny(op, kMove) ? Use::kMoved : Use::kRead;
}

Bears BearingOf(std::string_view op) {
  if (MatchesAny(op, kBearNoOverlap)) return Bears::kNoOverlap;
  if (MatchesAny(op, kBearOnlySelf)) return Bears::kOnlySelf;
  return MatchesAny(op, kBearAnyOverlap) ? Bears::kAnyOverlap : Bears::kTheSameTensor;
}

}  // namespace

bool MatchesAny(std::string_view name, std::string_view patterns) {
  const std::string text(name);
  while (!patterns.empty()) {
    const std::string pattern(patterns.substr(0, patterns.find(' ')));
    if (fnmatch(pattern.c_str(), text.c_str(), 0) == 0) return true;
    patterns.remove_prefix(std::min(pattern.size() + 1, patterns.size()));
  }
  return false;
}

OpRules RulesOf(const TorchSchema& schema) {
  std::string_view op = schema.name;
  const std::string_view space = op.substr(0, op.find("::"));
  OpRules rules{.built_in = MatchesAny(space, kPyTorchsNamespaces)};
  if (space != "aten") {
    if (rules.built_in) rules.bears = Bears::kAnyOverlap;
    rules.uses.assign(schema.arguments.size(), rules.built_in ? Use::kIgnored : Use::kMoved);
    return rules;
  }
  op.remove_prefix(op.starts_with("aten::_foreach_") ? 15 : 6);
  if (op.ends_with('_')) op.remove_suffix(1);
  rules.uses.reserve(schema.arguments.size());
  for (const TorchArgument& each : schema.arguments) rules.uses.push_back(UseOf(schema, op, each));
  rules.makes_empty = MatchesAny(op, kMakeEmpty);
  // A `resize` that is not in place makes a copy.
  rules.leaves_new_bytes =
      rules.makes_empty && (!MatchesAny(op, "*resize*") || schema.arguments.front().written);
  rules.is_idempotent = MatchesAny(op, kIdempotent);
  rules.converts = MatchesAny(op, kConvert);
  rules.may_save =
      !MatchesAny(op, kSaveNothing) && std::ranges::count(rules.uses, Use::kViewed) == 0;
  rules.bears = BearingOf(op);
  return rules;
}

}  // namespace aliquot::python
