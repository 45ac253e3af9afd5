#include "ops/passes/cut/rules.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "ops/elementwise/elementwise.h"
#include "ops/support/rewriter.h"
#include "ops/tensor/slicing.h"

namespace aliquot::ops::cut {
namespace {

// A node whose values all have types, and the axis along which its outputs are cut.
struct Site {
  bool has(size_t input) const {
    return input < node.inputs.size() && node.inputs[input] != kNoValue;
  }
  const Shape& shape(size_t input) const { return graph.values[node.inputs[input]].type->shape; }
  Ints ints(size_t input) const {
    return *ConstantInts(graph, has(input) ? node.inputs[input] : kNoValue);
  }
  int axis_attribute() const {
    return *NormalizeAxis(node.attributes.Get<int64_t>("axis"), shape(0).rank());
  }

  // These fill in the rule, and return true.
  bool Cut(size_t input, int input_axis) {
    if (has(input)) rule.input_axes[input] = input_axis;
    return true;
  }
  bool CutAll() {
    for (size_t i = 0; i < node.inputs.size(); ++i) Cut(i, axis);
    return true;
  }
  bool CutUnlessBroadcast(size_t input) {
    const int own = has(input) ? axis - output.rank() + shape(input).rank() : kWhole;
    return own < 0 || shape(input)[own] == 1 || Cut(input, own);
  }
  bool CutLeading(size_t input) { return !has(input) || Cut(input, LeadingAxis(shape(input))); }

  const Graph& graph;
  const Node& node;
  const Shape& output;
  int axis;
  Rule rule;
};

using Recipe = bool (*)(Site&);

bool Elementwise(Site& at) {
  for (size_t i = 0; i < at.node.inputs.size(); ++i) at.CutUnlessBroadcast(i);
  return true;
}

bool Reshape(Site& at) {
  at.rule.reshapes = true;
  return at.node.outputs.size() == 1 && at.CutLeading(0);
}

bool BySamples(Site& at) { return at.axis == 0 && at.Cut(0, 0); }
bool ByPlanes(Site& at) {
  return at.axis <= 1 && at.node.outputs.size() == 1 && at.Cut(0, at.axis);
}
bool BesideAxis(Site& at) { return at.axis < at.axis_attribute() && at.Cut(0, at.axis); }

bool Reduce(Site& at) {
  const Ints axes = *NormalizeAxes(at.ints(1), at.shape(0).rank());
  return !axes.empty() && std::ranges::min(axes) > at.axis && at.Cut(0, at.axis);
}

bool Convolution(Site& at) {
  if (at.axis == 0) return at.Cut(0, 0) && at.Cut(3, 0);
  const bool depthwise = at.shape(1).rank() == 4;
  return at.axis == 1 && at.node.attributes.Get<int64_t>("group") == 1 &&
         at.Cut(0, depthwise ? 1 : kWhole) && at.Cut(1, 0) && at.Cut(2, 0) && at.Cut(3, 1);
}

bool Linear(Site& at) {
  at.rule.weighted_rows = at.output.elements() / at.output.back();
  return at.axis < at.output.rank() - 1 && at.Cut(0, at.axis) && at.Cut(3, at.axis);
}

bool MatMul(Site& at) {
  if (at.shape(0).rank() < 2 || at.shape(1).rank() < 2 || at.axis == at.output.rank() - 1) {
    return false;
  }
  if (at.axis < at.output.rank() - 2) at.CutUnlessBroadcast(1);
  if (at.rule.input_axes[1] == kWhole) {
    at.rule.weighted_rows = at.output.elements() / at.output.back();
  }
  return at.CutUnlessBroadcast(0);
}

bool Affine(Site& at) {
  return at.axis <= 1 && at.output.rank() > 1 && at.Cut(0, at.axis) &&
         (at.axis == 0 || (at.CutLeading(1) && at.CutLeading(2)));
}

bool Gather(Site& at) {
  const int from = at.axis_attribute();
  if (at.axis < from) return at.Cut(0, at.axis);
  return at.axis < from + at.shape(1).rank() && at.Cut(1, at.axis - from);
}

bool Slice(Site& at) {
  const AxisRange range =
      (*SliceRanges(at.shape(0), at.ints(1), at.ints(2), at.ints(3), at.ints(4)))[at.axis];
  return range.step == 1 && range.count == at.shape(0)[at.axis] && at.Cut(0, at.axis);
}

bool Transpose(Site& at) {
  const Ints order = *NormalizeAxes(at.node.attributes.Get<Ints>("perm"), at.output.rank());
  return !order.empty() && at.Cut(0, static_cast<int>(order[at.axis]));
}

bool Resize(Site& at) {
  const Ints axes = *NormalizeAxes(at.node.attributes.Get<Ints>("axes"), at.output.rank());
  return !axes.empty() && std::ranges::min(axes) > at.axis && at.Cut(0, at.axis);
}

bool Pad(Site& at) {
  const Ints pads = at.ints(1);
  return !at.has(3) && pads[at.axis] == 0 && pads[at.axis + at.output.rank()] == 0 &&
         at.Cut(0, at.axis);
}

Recipe RecipeFor(std::string_view op) {
  static const auto* const recipes = [] {
    auto* table = new std::map<std::string_view, Recipe>;
    const auto add = [&](std::initializer_list<std::string_view> ops, Recipe recipe) {
      for (const std::string_view name : ops) table->emplace(name, recipe);
    };
    add({"Cast"}, Elementwise);
    add({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"}, Reshape);
    add({"Conv", "ConvTranspose", "_ToBlocked", "_FromBlocked", "LRN", "InstanceNormalization",
         "DepthToSpace", "SpaceToDepth"},
        BySamples);
    add({"MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "_PixelShuffle"},
        ByPlanes);
    add({"Softmax", "LogSoftmax", "Split"}, BesideAxis);
    add({"ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2"}, Reduce);
    add({"LayerNormalization"}, [](Site& at) { return BesideAxis(at) && Elementwise(at); });
    add({"Concat"}, [](Site& at) { return BesideAxis(at) && at.CutAll(); });
    add({"_GatherChannels"}, [](Site& at) { return at.axis == 0 && at.CutAll(); });
    add({"_Conv"}, Convolution);
    add({"_Linear"}, Linear);
    add({"MatMul"}, MatMul);
    add({"_Affine"}, Affine);
    add({"Gather"}, Gather);
    add({"Slice"}, Slice);
    add({"Transpose"}, Transpose);
    add({"Resize"}, Resize);
    add({"Pad"}, Pad);
    return table;
  }();
  if (IsElementwise(op)) return Elementwise;
  const auto found = recipes->find(op);
  return found != recipes->end() ? found->second : nullptr;
}

bool HasSizes(const Graph& graph, const Node& node) {
  const auto is_sized = [&](ValueId id) {
    if (id == kNoValue) return true;
    const Value& value = graph.values[id];
    return value.type && (value.type->bytes() > 0 || value.constant);
  };
  return node.after.empty() && node.outputs[0] != kNoValue &&
         std::ranges::all_of(node.inputs, is_sized) && std::ranges::all_of(node.outputs, is_sized);
}

}  // namespace

int LeadingAxis(const Shape& shape) {
  const auto longer = std::ranges::find_if(shape, [](int64_t dim) { return dim > 1; });
  return longer == shape.end() ? kWhole : static_cast<int>(longer - shape.begin());
}

std::optional<Rule> RuleFor(const Graph& graph, const Node& node) {
  const Recipe recipe = RecipeFor(node.op);
  if (recipe == nullptr || !HasSizes(graph, node)) return std::nullopt;
  const Shape& output = graph.values[node.outputs[0]].type->shape;
  Site site{graph, node, output, LeadingAxis(output), {std::vector(node.inputs.size(), kWhole)}};
  if (site.axis == kWhole || !recipe(site)) return std::nullopt;
  Rule& rule = site.rule;
  rule.units = output[site.axis];
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const int axis = rule.input_axes[i];
    if (axis == kWhole) continue;
    if (axis != LeadingAxis(site.shape(i))) return std::nullopt;
    rule.units = std::gcd(rule.units, site.shape(i)[axis]);
  }
  return rule.units > 1 ? std::optional(std::move(rule)) : std::nullopt;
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
