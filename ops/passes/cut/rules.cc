#include "ops/passes/cut/rules.h"

#include <algorithm>
#include <numeric>

#include "runtime/graph/prepare.h"

namespace aliquot::ops::cut {
namespace {

// Whether the node's one output is its first input under another shape.
bool OnlyReshapes(const Graph& graph, const Node& node, const OpDef& op) {
  if (op.views != Views::kRelabels || node.outputs.size() != 1) return false;
  const auto prepared = internal::PreparedNode::Make(graph, node, internal::Context::Bare());
  return prepared.ok() && !prepared->deferred && prepared->outputs[0].view_of == 0 &&
         prepared->outputs[0].type->bytes() == graph.values[node.inputs[0]].type->bytes();
}

}  // namespace

bool HasSizes(const Graph& graph, const Node& node) {
  const auto is_sized = [&](ValueId id) {
    if (id == kNoValue) return true;
    const Value& value = graph.values[id];
    return value.type && (value.type->bytes() > 0 || value.constant);
  };
  return node.after.empty() && node.outputs[0] != kNoValue &&
         std::ranges::all_of(node.inputs, is_sized) && std::ranges::all_of(node.outputs, is_sized);
}

std::optional<Rule> RuleFor(const Graph& graph, const Node& node) {
  const OpDef& op = *FindOp(node.op);
  if (op.has_side_effects || op.is_random || !HasSizes(graph, node)) return std::nullopt;
  CutContext at{graph, node, kWhole, std::vector(node.inputs.size(), kWhole)};
  at.axis = LeadingAxis(at.output());
  if (at.axis == kWhole) return std::nullopt;
  const bool reshapes = !op.coefficient_wise && !op.cut && OnlyReshapes(graph, node, op);
  const bool cuts = op.coefficient_wise ? CutCoefficientWise(at)
                    : reshapes          ? CutLeadingAxis(at, 0)
                                        : op.cut && op.cut(at);
  if (!cuts) return std::nullopt;
  int64_t units = at.output()[at.axis];
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const int axis = at.input_axes[i];
    if (axis == kWhole) continue;
    if (axis != LeadingAxis(at.input(i))) return std::nullopt;
    units = std::gcd(units, at.input(i)[axis]);
  }
  if (units < 2) return std::nullopt;
  return Rule{std::move(at.input_axes), units, at.weighted_rows, reshapes};
}

std::optional<Rule> AccumulatingRuleFor(const Graph& graph, const Node& node) {
  const OpDef& op = *FindOp(node.op);
  if (op.accumulating_cut == nullptr || !HasSizes(graph, node)) return std::nullopt;
  CutContext at{graph, node, kWhole, std::vector(node.inputs.size(), kWhole)};
  if (!op.accumulating_cut(at) || at.input_axes[0] != LeadingAxis(at.input(0))) return std::nullopt;
  const int64_t units = at.input(0)[at.input_axes[0]];
  return Rule{.input_axes = std::move(at.input_axes), .units = units, .accumulates = true};
}

}  // namespace aliquot::ops::cut
