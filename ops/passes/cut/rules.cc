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
  if (node.op != "_Conv" || !HasSizes(graph, node) || node.attributes.Get<int64_t>("group") != 1) {
    return std::nullopt;
  }
  const Shape& image = graph.values[node.inputs[0]].type->shape;
  if (graph.values[node.inputs[1]].type->shape.rank() != 6 || LeadingAxis(image) != 1) {
    return std::nullopt;
  }
  Rule rule{.input_axes = {1, 1}, .units = image[1], .accumulates = true};
  rule.input_axes.resize(node.inputs.size(), kWhole);
  return rule;
}

}  // namespace aliquot::ops::cut
