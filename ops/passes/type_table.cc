#include "ops/passes/type_table.h"

#include <algorithm>
#include <set>

#include "ops/rewrite/lowering.h"

namespace aliquot::ops {
namespace {

std::set<std::string, std::less<>>& BuiltinNames() {
  static auto* const names = new std::set<std::string, std::less<>>;
  return *names;
}

}  // namespace

void NoteBuiltinOps(const std::vector<const OpDef*>& earlier) {
  for (const OpDef* op : RegisteredOps()) {
    if (std::ranges::count(earlier, op) == 0) BuiltinNames().insert(op->name);
  }
}

bool IsAmong(std::string_view op, std::string_view words) {
  if (op.starts_with("com.microsoft.")) op.remove_prefix(op.rfind('.') + 1);
  for (size_t at = words.find(op, 1); at != std::string_view::npos; at = words.find(op, at + 1)) {
    if (words[at - 1] == ' ' && words.substr(at + op.size()).starts_with(' ')) return true;
  }
  return false;
}

bool IsStandard(const Node& node) {
  return node.bodies.empty() && !node.op.starts_with('_') &&
         (FindOp(node.op) == nullptr || BuiltinNames().contains(node.op));
}

TypeTable::TypeTable(const Graph& graph, const TypeTable* outer, const Node& owner)
    : types_(graph.values.size()) {
  for (size_t id = 0; id < types_.size(); ++id) {
    if (graph.values[id].constant) types_[id] = graph.values[id].constant.dtype();
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) {
    const GraphInput& input = graph.inputs[i];
    if (outer != nullptr) {
      Set(input.value, outer->OfBodyInput(owner, graph, i));
    } else if (input.dtype != kUnknownType) {
      Set(input.value, input.dtype);
    }
  }
  for (const Node& node : graph.nodes) {
    if (IsStandard(node)) {
      for (size_t i = 0; i < node.outputs.size(); ++i) Set(node.outputs[i], OutputType(node, i));
    } else if (!node.bodies.empty() && node.bodies[0] && IsAmong(node.op, " If Loop Scan ")) {
      const Graph& body = *node.bodies[0];
      const TypeTable inner(body, this, node);
      const size_t first = node.op == "Loop" ? 1 : 0;  // After the condition.
      for (size_t i = 0; i < node.outputs.size() && first + i < body.outputs.size(); ++i) {
        Set(node.outputs[i], inner[body.outputs[first + i]]);
      }
    }
  }
}

MaybeType TypeTable::operator[](ValueId value) const {
  return value >= 0 && value < std::ssize(types_) ? types_[value] : std::nullopt;
}

MaybeType TypeTable::OfBodyInput(const Node& node, const Graph& body, size_t input) const {
  const size_t from_end = body.inputs.size() - input;
  return from_end <= node.inputs.size() ? (*this)[node.inputs[node.inputs.size() - from_end]]
                                        : std::nullopt;
}

void TypeTable::Set(ValueId value, MaybeType dtype) {
  if (value >= 0 && value < std::ssize(types_)) types_[value] = dtype;
}

MaybeType TypeTable::OutputType(const Node& node, size_t output) const {
  const auto is = [&](std::string_view words) { return IsAmong(node.op, words); };
  const auto input = [&](size_t i) {
    return (*this)[i < node.inputs.size() ? node.inputs[i] : kNoValue];
  };
  if (is(" DynamicQuantizeLinear ")) return output == 1 ? DType::kFloat32 : DType::kUint8;
  if (output > 0) {
    if (is(" EmbedLayerNormalization ")) return output == 1 ? DType::kInt32 : input(2);
    if (is(" TopK ")) return DType::kInt64;
    const bool same =
        is(" Split LSTM GRU RNN Attention MultiHeadAttention GroupQueryAttention ") ||
        (output == 3 && is(" SkipLayerNormalization SkipSimplifiedLayerNormalization "));
    return same ? input(0) : std::nullopt;
  }
  for (const char* name : {"to", "dtype", "output_dtype", "output_datatype"}) {
    const int64_t number = node.attributes.Get<int64_t>(name);
    if (number == 0) continue;
    const absl::StatusOr<DType> dtype = DTypeFromNumber(number);
    return dtype.ok() ? MaybeType(*dtype) : std::nullopt;
  }
  if (is(" And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor ")) {
    return DType::kBool;
  }
  if (is(" ArgMax ArgMin NonMaxSuppression NonZero Shape Size ")) return DType::kInt64;
  if (is(" ConvInteger MatMulInteger ")) return DType::kInt32;
  if (is(" CastLike DequantizeLinear Select Where ")) return input(1);
  if (is(" EmbedLayerNormalization GatherBlockQuantized MatMulIntegerToFloat OneHot "
         "QuantizeLinear "))
    return input(2);
  if (is(" ConstantOfShape ")) {
    const auto& value = node.attributes.Get<Tensor>("value");
    return value ? value.dtype() : DType::kFloat32;
  }
  // Their first input is a size, or codes of another type than the result's.
  if (node.op.ends_with("Grad") || node.op.ends_with("Window") || node.op.ends_with("Input") ||
      node.op.find("QLinear") != std::string::npos || is(" QGemm MelWeightMatrix ")) {
    return std::nullopt;
  }
  return input(0);
}

}  // namespace aliquot::ops
