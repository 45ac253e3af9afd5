#include "ops/rewrite/lowering.h"

#include <algorithm>
#include <map>

#include "aliquot/runtime/model.h"
#include "runtime/graph/missing_ops.h"
#include "runtime/graph/normalize.h"

namespace aliquot::ops {
namespace {

template <typename T>
ValueId AddScalarConstant(Graph& graph, T value) {
  absl::StatusOr<Tensor> scalar = Tensor::FromValues<T>({}, {value});
  if (!scalar.ok()) throw std::bad_alloc();
  return graph.AddConstant(*std::move(scalar));
}

absl::Status ApplyRule(Rewriter& at, const LoweringRule& rule) {
  Node& node = at.node();
  if (std::ssize(node.inputs) > rule.inputs.max) {
    return Invalid("it has ", node.inputs.size(), " inputs, where the op takes ", rule.inputs.max);
  }
  Expansion to(at);
  for (int i = 0; i < rule.inputs.min; ++i) {
    if (!to.has(i)) return Invalid("input ", i, " is missing");
  }
  ALIQUOT_RETURN_IF_ERROR(rule.expand(to));
  for (const auto& [name, value] : node.attributes) {
    if (!name.starts_with('_')) return Unsupported("the attribute '", name, "' is not supported");
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (to.wants(i)) return Unsupported("output ", i, " is not supported");
  }
  // Should a control edge keep the node, it must not be lowered again.
  at.Finish("NoOp", {});
  return absl::OkStatus();
}

std::map<std::string_view, const LoweringRule*>& LoweringRules() {
  static auto* const rules = new std::map<std::string_view, const LoweringRule*>;
  return *rules;
}

// Until no op with this prefix is left that has a rule.
absl::Status ApplyRules(Graph& graph, std::string_view prefix) {
  const auto has_rule = [&](const Node& node) {
    return node.op.starts_with(prefix) && LoweringRules().contains(node.op) &&
           FindOp(node.op) == nullptr;
  };
  while (std::ranges::any_of(graph.nodes, has_rule)) {
    ALIQUOT_RETURN_IF_ERROR(Rewrite(graph, [&](Rewriter& at) {
      if (!has_rule(at.node())) return;
      const absl::Status status = ApplyRule(at, *LoweringRules().at(at.node().op));
      if (!status.ok()) at.Fail(status);
    }));
    ALIQUOT_RETURN_IF_ERROR(internal::SortAndPrune(graph));
  }
  return absl::OkStatus();
}

}  // namespace

bool Expansion::wants(size_t output) const {
  const std::vector<ValueId>& outputs = at_.node().outputs;
  return output < outputs.size() && outputs[output] != kNoValue &&
         (at_.index().is_output(outputs[output]) || !at_.index().readers(outputs[output]).empty());
}

int64_t Expansion::TakeInt(const char* name, int64_t fallback) { return at_.Take(name, fallback); }
float Expansion::TakeFloat(const char* name, float fallback) { return at_.Take(name, fallback); }
Ints Expansion::TakeInts(const char* name) { return at_.Take(name, Ints()); }
Attributes Expansion::TakeAll() { return std::exchange(at_.node().attributes, {}); }

std::string Expansion::TakeText(const char* name, const char* fallback) {
  return at_.Take<std::string>(name, fallback);
}

ValueId Expansion::Op(const char* op, Values inputs, Flags flags) {
  const ValueId value = at_.Add(op, inputs);
  Node& node = last();
  while (!node.inputs.empty() && node.inputs.back() == kNoValue) node.inputs.pop_back();
  for (const auto& [name, number] : flags) node.attributes.Set(name, number);
  return value;
}

ValueId Expansion::AddOutput() {
  Node& node = last();
  return node.outputs.emplace_back(at_.graph().AddValue(Text(node.name, ":", node.outputs.size())));
}

ValueId Expansion::List(Numbers values) { return at_.AddInts(values); }
ValueId Expansion::Int(int64_t value) { return AddScalarConstant(at_.graph(), value); }
ValueId Expansion::Float(float value) { return AddScalarConstant(at_.graph(), value); }

ValueId Expansion::Cast(ValueId value, DType dtype) {
  return Op("Cast", {value}, {{"to", static_cast<int64_t>(dtype)}});
}

ValueId Expansion::Reshape(ValueId value, Numbers shape) {
  return Op("Reshape", {value, List(shape)});
}

ValueId Expansion::ReshapeTo(ValueId value, ValueId shape) {
  return Op("Reshape", {value, shape}, {{"allowzero", 1}});
}

ValueId Expansion::Transpose(ValueId value, Numbers order) {
  return at_.Add("Transpose", {value}, {{"perm", Ints(order)}});
}

ValueId Expansion::Slice(ValueId value, int64_t axis, int64_t begin, int64_t end) {
  return Op("Slice", {value, List({begin}), List({end}), List({axis})});
}

ValueId Expansion::Pick(ValueId value, int64_t axis, int64_t index) {
  const ValueId slice = Slice(value, axis, index, index == -1 ? INT64_MAX : index + 1);
  return Op("Squeeze", {slice, List({axis})});
}

ValueId Expansion::Dim(ValueId value, int64_t axis) {
  return Op("Gather", {Op("Shape", {value}), List({axis})});
}

ValueId Expansion::Iota(ValueId count) { return Op("Range", {Int(0), count, Int(1)}); }

ValueId Expansion::Yield(size_t output, ValueId value) {
  std::vector<ValueId>& outputs = at_.node().outputs;
  if (output >= outputs.size() || outputs[output] == kNoValue) return value;
  if (std::cmp_less(value, first_value_) || at_.constant(value)) value = Op("Identity", {value});
  // With no output left, the node in hand is pruned.
  const ValueId declared = std::exchange(outputs[output], kNoValue);
  for (Node& node : std::span(at_.graph().nodes).subspan(first_node_)) {
    if (output == 0 && std::ranges::count(node.outputs, value) > 0) node.name = at_.node().name;
    std::ranges::replace(node.inputs, value, declared);
    std::ranges::replace(node.outputs, value, declared);
  }
  return declared;
}

absl::Status Expansion::Finish(ValueId value) {
  Yield(0, value);
  return absl::OkStatus();
}

void RegisterLowerings(std::span<const LoweringRule> rules) {
  for (const LoweringRule& rule : rules) {
    LoweringRules().emplace(rule.op, &rule);
    internal::NoteLoweredOp(rule.op);
  }
}

absl::Status LowerTensorFlowOps(Graph& graph, const ModelOptions& /*options*/) {
  return ApplyRules(graph, "tf.");
}

absl::Status LowerOps(Graph& graph, const ModelOptions& /*options*/) {
  return ApplyRules(graph, "");
}

absl::StatusOr<DType> DTypeFromNumber(int64_t number) {
  if (std::in_range<uint8_t>(number) && SizeOf(static_cast<DType>(number)) > 0) {
    return static_cast<DType>(number);
  }
  return Unsupported("the element type ", internal::OnnxTypeName(number), " is not supported");
}

}  // namespace aliquot::ops
