#include "runtime/compile/infer.h"

#include <algorithm>

#include "runtime/compile/journal.h"
#include "runtime/compile/planner.h"
#include "runtime/graph/inline_branch.h"
#include "runtime/graph/prepare.h"

namespace aliquot::internal {
namespace {

constexpr size_t kLeastSpentBytes = size_t{8} << 20;

class Inference {
 public:
  Inference(Graph& graph, const Context& context, Journal* journal)
      : graph_(graph), context_(context), journal_(journal) {
    CountReaders(0);
    for (const ValueId value : graph.outputs) ++readers_[value];
    for (const GraphInput& input : graph.inputs)
      is_plan_ |= graph.values[input.value].type.has_value();
  }

  // The nodes from `first` on, as they are now.
  absl::Status VisitFrom(size_t first) {
    for (size_t index = first, end = graph_.nodes.size(); index < end; ++index) {
      Node& node = graph_.nodes[index];
      ALIQUOT_RETURN_IF_ERROR(IsDecided(node) ? Inline(index) : Visit(node));
    }
    return absl::OkStatus();
  }

 private:
  void CountReaders(size_t first_node) {
    readers_.resize(graph_.values.size());
    for (const Node& node : std::span(graph_.nodes).subspan(first_node)) {
      for (const ValueId value : node.inputs) {
        if (value != kNoValue) ++readers_[value];
      }
    }
  }

  bool IsDecided(const Node& node) const {
    return node.bodies.size() == 2 && FindOp(node.op)->chooses_body &&
           graph_.values[node.inputs[0]].constant.values<bool>().size() == 1;
  }

  absl::Status Inline(size_t index) {
    const ValueId condition = graph_.nodes[index].inputs[0];
    if (journal_ != nullptr) journal_->Pin(graph_, condition);
    for (const ValueId value : graph_.nodes[index].inputs) --readers_[value];
    const size_t first = graph_.nodes.size();
    InlineBranch(graph_, index, *graph_.values[condition].constant.data<bool>());
    CountReaders(first);
    return VisitFrom(first);
  }

  // A folded output leaves its node, so that a node with none left is pruned.
  absl::Status Visit(Node& node) {
    const bool foldable = IsFoldable(node);
    const auto is_typed = [&](ValueId id) { return id == kNoValue || graph_.values[id].type; };
    if (!foldable && std::ranges::all_of(node.outputs, is_typed)) return absl::OkStatus();

    ALIQUOT_ASSIGN_OR_RETURN(PreparedNode prepared, PreparedNode::Make(graph_, node, context_));
    if (prepared.deferred) return absl::OkStatus();
    const bool folds = foldable && (!is_plan_ || IsSmallEnoughForPlan(prepared));
    if (journal_ != nullptr && (folds || GivesNewType(node, prepared))) {
      journal_->Record(graph_, node, folds);
    }
    if (folds) return Fold(node, prepared);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      PreparedOutput& output = prepared.outputs[i];
      if (node.outputs[i] == kNoValue || output.bounded) continue;
      graph_.values[node.outputs[i]].type = output.type;
      if (output.constant && node.after.empty()) MakeConstant(node, i, std::move(output.constant));
    }
    return absl::OkStatus();
  }

  bool IsFoldable(const Node& node) const {
    const auto is_known = [&](ValueId id) { return id == kNoValue || graph_.values[id].constant; };
    return std::ranges::all_of(node.inputs, is_known) && IsPure(node);
  }

  bool GivesNewType(const Node& node, const PreparedNode& prepared) const {
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId value = node.outputs[i];
      if (value != kNoValue && !graph_.values[value].type && !prepared.outputs[i].bounded) {
        return true;
      }
    }
    return false;
  }

  bool IsSpent(ValueId value) const {
    return value != kNoValue && readers_[value] == 1 &&
           graph_.values[value].constant.bytes() >= kLeastSpentBytes &&
           graph_.values[value].constant.IsExclusive();
  }

  void MakeConstant(Node& node, size_t output, Tensor tensor) {
    Value& value = graph_.values[std::exchange(node.outputs[output], kNoValue)];
    value.type = TensorType{tensor.dtype(), tensor.shape(), node.layout};
    value.constant = std::move(tensor);
  }

  absl::Status Fold(Node& node, const PreparedNode& prepared) {
    growth_ += static_cast<int64_t>(prepared.scratch_bytes);
    for (const PreparedOutput& output : prepared.outputs) {
      if (output.type && output.view_of < 0) growth_ += static_cast<int64_t>(output.type->bytes());
    }
    if (std::cmp_greater(growth_, kMaxFoldedBytes)) {
      return AtNode(Invalid("it would bring the constants computed at load to ", growth_,
                            " bytes, past the limit of ", kMaxFoldedBytes),
                    node);
    }
    growth_ -= static_cast<int64_t>(prepared.scratch_bytes);
    if (!node.inputs.empty() && IsSpent(node.inputs[0])) node.attributes.Set(kSpentNote, 1);
    ALIQUOT_ASSIGN_OR_RETURN(std::vector<Tensor> results,
                             context_.planner->Evaluate(graph_, node, context_));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kNoValue) MakeConstant(node, i, std::move(results[i]));
    }
    // Let go at once, so that a model never holds its weights both before and after folding.
    for (const ValueId value : std::exchange(node.inputs, {})) {
      if (value == kNoValue || --readers_[value] > 0) continue;
      Tensor& spent = graph_.values[value].constant;
      if (spent.IsExclusive()) growth_ -= static_cast<int64_t>(spent.bytes());
      // An empty stand-in keeps the value defined, for any control edge that names it.
      spent = *Tensor::Allocate(spent.dtype(), {0});
    }
    return absl::OkStatus();
  }

  Graph& graph_;
  const Context& context_;
  Journal* const journal_;
  std::vector<int> readers_;
  bool is_plan_ = false;
  int64_t growth_ = 0;
};

}  // namespace

bool IsSmallEnoughForPlan(const PreparedNode& prepared) {
  return std::ranges::all_of(prepared.outputs, [](const PreparedOutput& output) {
    return !output.type || output.view_of >= 0 || output.type->bytes() <= kMaxBytesFoldedForPlan;
  });
}

absl::Status InferAndFold(Graph& graph, const Context& context, Journal* journal) {
  return Inference(graph, context, journal).VisitFrom(0);
}

bool IsPure(const Node& node) {
  const OpDef& op = *FindOp(node.op);
  const auto has_pure_nodes = [](const auto& body) {
    return std::ranges::all_of(body->nodes, IsPure);
  };
  return node.after.empty() && !op.has_side_effects && !op.is_random && !op.reads_state &&
         std::ranges::all_of(node.bodies, has_pure_nodes);
}

}  // namespace aliquot::internal
