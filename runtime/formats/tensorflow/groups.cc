// Weights are packed at load, when no shape is inferred yet, and packing needs the groups. So the
// sizes that filters and placeholders state are followed down the graph here. Where they depend on
// a feed, the convolution is left unpacked and counts its groups later. Behind an op that this file
// cannot see through it is taken to have one, since nearly all do and packing matters more.
#include "runtime/formats/tensorflow/groups.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "aliquot/runtime/kernel.h"

namespace aliquot::internal {
namespace {

constexpr int64_t kFedExtent = kAnyDim;
constexpr int64_t kLostExtent = -2;

// Of the last four axes, with ones in front of fewer.
using Extents = std::array<int64_t, 4>;
constexpr Extents kAllLost = {kLostExtent, kLostExtent, kLostExtent, kLostExtent};

Extents ExtentsOfShape(const Shape& shape) {
  Extents extents = {1, 1, 1, 1};
  std::copy_n(shape.rbegin(), std::min(shape.size(), extents.size()), extents.rbegin());
  return extents;
}

int64_t BroadcastExtent(int64_t a, int64_t b) {
  return std::max(a, b) > 1 ? std::max(a, b) : std::min(a, b);
}

int64_t JoinExtents(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (a < 0 || b < 0) return std::min(a, b);
  return __builtin_add_overflow(a, b, &sum) ? kLostExtent : sum;
}

// Padding makes its depth too small only if it pads the channels, and then no group is made up.
bool KeepsDepth(std::string_view op) {
  constexpr std::string_view kOps[] = {"AveragePool", "BatchNormalization",
                                       "BiasAdd",     "Cast",
                                       "Clip",        "FusedBatchNorm",
                                       "Identity",    "LRN",
                                       "MaxPool",     "Pad",
                                       "Resize",      "tf.Pad",
                                       "tf.Resize"};
  return std::ranges::find(kOps, op) != std::end(kOps);
}

// Of the node's first output. Only the depth of an image is sure to be right.
Extents ExtentsOfResult(const Node& node, const std::vector<Extents>& known) {
  Extents result = known[node.inputs[0]];
  if (KeepsDepth(node.op)) return result;
  if (node.op == "Conv") return {result[0], known[node.inputs[1]][0], kLostExtent, kLostExtent};
  if (node.op == "Transpose") {
    const Ints& order = node.attributes.Get<Ints>("perm");
    if (!std::ranges::is_permutation(order, std::array{0, 1, 2, 3})) return kAllLost;
    return {result[order[0]], result[order[1]], result[order[2]], result[order[3]]};
  }
  const OpDef* op = FindOp(node.op);
  if (node.op != "Concat" && (op == nullptr || !op->coefficient_wise)) return kAllLost;
  const int64_t joined = node.op == "Concat" ? node.attributes.Get<int64_t>("axis") & 3 : -1;
  for (const ValueId input : std::span(node.inputs).subspan(1)) {
    for (int axis = 0; input != kNoValue && axis < 4; ++axis) {
      const auto combine = axis == joined ? JoinExtents : BroadcastExtent;
      result[axis] = combine(result[axis], known[input][axis]);
    }
  }
  return result;
}

}  // namespace

void ImplyGroups(Graph& graph) {
  std::vector<Extents> known(graph.values.size(), kAllLost);
  for (size_t id = 0; id < graph.values.size(); ++id) {
    if (graph.values[id].constant) known[id] = ExtentsOfShape(graph.values[id].constant.shape());
  }
  for (const GraphInput& input : graph.inputs) {
    known[input.value] = ExtentsOfShape(input.shape.value_or(Shape(4, kFedExtent)));
  }
  for (Node& node : graph.nodes) {
    if (node.inputs.empty() || node.inputs[0] == kNoValue || node.outputs[0] == kNoValue) continue;
    known[node.outputs[0]] = ExtentsOfResult(node, known);
    if (node.op != "Conv" || node.attributes.Find("group") != nullptr) continue;
    const int64_t depth = known[node.inputs[0]][1];
    const int64_t filter_depth = known[node.inputs[1]][1];
    if (depth == kFedExtent || filter_depth == kFedExtent) {
      node.attributes.Set("group", 0);
      node.attributes.Set("_implied_groups", 1);
    } else if (filter_depth > 0 && depth > filter_depth && depth % filter_depth == 0) {
      node.attributes.Set("group", depth / filter_depth);
    }
  }
}

}  // namespace aliquot::internal
