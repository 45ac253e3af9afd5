// What can be said of element types before any shape is known: that 16-bit floats are computed on
// as float32, and that a kernel will refuse its type.
#include <algorithm>
#include <map>
#include <set>

#include "aliquot/runtime/model.h"
#include "ops/attention/attention.h"
#include "ops/passes/type_table.h"
#include "ops/quantized/codes.h"
#include "ops/rewrite/lowering.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops {
namespace {

// They take any type, and only move it.
constexpr std::string_view kMovers =
    " Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Slice "
    "SpaceToDepth Split Squeeze TensorScatter Tile Transpose Trilu Unsqueeze Shape Size ";

// Gives each 16-bit value that is computed, or computed on, a twin in float32. A value that nothing
// reads in 16 bits any more is pruned, so only inputs, outputs and weights keep that type.
class HalfWidener {
 public:
  explicit HalfWidener(const Graph& graph) : types_(graph) {}

  void Visit(Rewriter& at) {
    Node& node = at.node();
    const auto is_half = [&](ValueId value) { return HasHalves(value); };
    if (!IsStandard(node) || node.op == "ConstantOfShape" || node.op == "BitCast" ||
        node.op == "CollectiveReduce" ||
        (std::ranges::none_of(node.inputs, is_half) &&
         std::ranges::none_of(node.outputs, is_half))) {
      return;
    }
    if (const MaybeType like = types_[at.input(1)]; like && node.op == "CastLike") {
      at.Finish("Cast", {at.input(0)}, {{"to", static_cast<int64_t>(*like)}});
    }
    const auto is_stored = [&](ValueId id) { return is_half(id) && !computed_.contains(id); };
    const std::span<ValueId> past = PastOf(node);
    for (ValueId& part : past) SkipNarrowing(at, part);
    if (past.size() == 2 && node.outputs.size() == 3 && std::ranges::all_of(past, is_stored)) {
      return WidenAllButCache(at, past);
    }
    const bool converts = node.op == "Cast" || node.op == "CastLike";
    if ((converts || IsAmong(node.op, kMovers)) && std::ranges::any_of(node.inputs, is_stored))
      return;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const bool reads_halves =
          i > 0 && i < 4 && IsAmong(node.op, " GatherBlockQuantized MatMulNBits ");
      if (is_half(node.inputs[i]) && !reads_halves) node.inputs[i] = Wide(at, node.inputs[i]);
    }
    if (!converts && std::ranges::any_of(node.outputs, is_half)) WidenOutputs(at, node.outputs);
  }

 private:
  bool HasHalves(ValueId value) const { return IsHalf(types_[value].value_or(DType::kBool)); }

  ValueId Wide(Rewriter& at, ValueId value) {
    if (const auto twin = computed_.find(value); twin != computed_.end()) return twin->second;
    return at.Once(value, {}, [&] { return at.Add("Cast", {value}, {{"to", 1}}); });
  }

  // The inputs that may be a cache, to which the node adds computed rows.
  std::span<ValueId> PastOf(Node& node) const {
    const std::span inputs(node.inputs);
    if (node.op == "Concat" && inputs.size() == 2 && computed_.contains(inputs[1])) {
      return inputs.first(1);
    }
    if (node.op == "Attention" && inputs.size() >= 6) return inputs.subspan(4, 2);
    if (IsAmong(node.op, " GroupQueryAttention ") && inputs.size() >= 5)
      return inputs.subspan(3, 2);
    return {};
  }

  // A converter that keeps the types of a model's inputs narrows the whole cache in each step.
  void SkipNarrowing(const Rewriter& at, ValueId& past) const {
    const Node* cast = past != kNoValue ? at.Producer(past, "Cast") : nullptr;
    if (cast != nullptr && cast->inputs.size() == 1 && types_[cast->inputs[0]] == DType::kFloat32 &&
        at.index().producer(cast->inputs[0]) < 0) {
      past = cast->inputs[0];
    }
  }

  void WidenAllButCache(Rewriter& at, std::span<const ValueId> past) {
    Node& node = at.node();
    node.attributes.Set(attention::kCacheType,
                        static_cast<int64_t>(types_[past[0]].value_or(DType::kFloat16)));
    for (ValueId& input : node.inputs) {
      if (&input != &past[0] && &input != &past[1] && HasHalves(input)) input = Wide(at, input);
    }
    WidenOutputs(at, std::span(node.outputs).first(1));
  }

  void WidenOutputs(Rewriter& at, std::span<ValueId> outputs) {
    Node& node = at.node();
    for (const char* name : {"dtype", "output_dtype", "output_datatype"}) {
      if (node.attributes.Get<int64_t>(name) != 0) node.attributes.Set(name, 1);
    }
    for (ValueId& output : outputs) {
      if (!HasHalves(output)) continue;
      const ValueId half = output;
      output = computed_[half] = at.graph().AddValue(at.graph().values[half].name + "#float32");
      at.Add("Cast", {output},
             {{"to", static_cast<int64_t>(types_[half].value_or(DType::kFloat16))}});
      at.graph().nodes.back().outputs = {half};
    }
  }

  const TypeTable types_;
  std::map<ValueId, ValueId> computed_;
};

// Prepares the node on inputs of one element, at each rank, and gives any refusal of their type.
absl::Status ProbeTypes(const Node& given, const std::vector<MaybeType>& dtypes) {
  constexpr int kMaxProbedRank = 5;
  const OpDef& op = *FindOp(given.op);
  Node node = given;
  node.attributes = op.attributes;
  for (const std::string& name : op.required_attributes) {
    if (const Attribute* value = given.attributes.Find(name)) node.attributes.Set(name, *value);
  }
  for (int rank = 0; rank <= kMaxProbedRank; ++rank) {
    Graph graph;
    for (size_t i = 0; i < dtypes.size(); ++i) {
      const MaybeType dtype = dtypes[i];
      // What is optional or a list of integers is left out, where the op allows it.
      const bool needed = dtype && (std::cmp_less(i, op.inputs.min) || op.inputs.max == kUnbounded);
      node.inputs[i] = needed ? graph.AddValue("") : kNoValue;
      if (needed) graph.values.back().type = TensorType{*dtype, Shape(rank, 1)};
    }
    if (node.attributes.Find("kernel_shape") != nullptr) {
      node.attributes.Set("kernel_shape", Ints(std::max(rank - 2, 0), 1));
    }
    const absl::Status status =
        internal::PreparedNode::Make(graph, node, internal::Context::Bare()).status();
    if (absl::IsUnimplemented(status) &&
        status.message().find(": the type ") != std::string::npos) {
      return status;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ComputeHalvesInFloat32(Graph& graph, const ModelOptions& /*options*/) {
  HalfWidener widener(graph);
  return Rewrite(graph, [&](Rewriter& at) { widener.Visit(at); });
}

absl::Status RefuseUnsupportedTypes(Graph& graph, const ModelOptions& /*options*/) {
  const TypeTable types(graph);
  std::set<std::pair<std::string_view, std::vector<MaybeType>>> probed;
  for (const Node& node : graph.nodes) {
    const OpDef* op = FindOp(node.op);
    if (op == nullptr || !IsStandard(node) || std::ssize(node.inputs) < op->inputs.min ||
        std::ssize(node.inputs) > op->inputs.max || std::ssize(node.outputs) < op->outputs.min) {
      continue;
    }
    std::vector<MaybeType> dtypes;
    dtypes.reserve(node.inputs.size());
    for (const ValueId input : node.inputs) dtypes.push_back(types[input]);
    const int needed =
        op->inputs.max == kUnbounded ? static_cast<int>(dtypes.size()) : op->inputs.min;
    const std::span<const MaybeType> first(dtypes.data(), needed);
    if (std::ranges::count(first, MaybeType()) > 0 ||
        std::ranges::count(first, MaybeType(DType::kFloat32)) == needed) {
      continue;
    }
    if (probed.emplace(node.op, dtypes).second) ALIQUOT_RETURN_IF_ERROR(ProbeTypes(node, dtypes));
  }
  return absl::OkStatus();
}

}  // namespace aliquot::ops
