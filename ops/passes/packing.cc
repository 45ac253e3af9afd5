// Puts constant weights into the kernels' layouts, once, at load. The passes only add ordinary
// nodes on the weights; constant folding runs them, and lets go of each original as soon as it is
// packed.
#include <algorithm>
#include <cmath>

#include "aliquot/runtime/model.h"
#include "ops/prepare/support.h"
#include "ops/prepare/window.h"
#include "ops/product/linear.h"
#include "runtime/compile/phases.h"

namespace aliquot::ops {
namespace {

// A plain image with so few channels is read directly.
constexpr int64_t kMaxFirstConvChannels = 3;

// The shape of a constant of floats that has this rank and is not empty.
std::optional<Shape> WeightsShape(const Rewriter& at, ValueId value, int rank) {
  const Tensor weights = at.constant(value);
  if (weights.values<float>().empty() || weights.shape().rank() != rank) return std::nullopt;
  return weights.shape();
}

// Whether the bias of a convolution is left out, or a constant of the right size.
bool HasPlainBias(const Rewriter& at, const Node& conv, int64_t channels) {
  return conv.inputs.size() < 3 || conv.inputs[2] == kNoValue ||
         WeightsShape(at, conv.inputs[2], 1) == Shape{channels};
}

ValueId Pad(Rewriter& at, ValueId value, const Shape& from, const Shape& padded) {
  if (from == padded) return value;
  Ints pads(from.size(), 0);
  for (int axis = 0; axis < from.rank(); ++axis) pads.push_back(padded[axis] - from[axis]);
  return at.Add("Pad", {value, at.AddInts(pads)});
}

// Pads weights with zeros from the shape `from` to `padded`, views that as `split`, and transposes
// it by `order`. Weights that several nodes share are packed once.
ValueId Pack(Rewriter& at, ValueId weights, const Shape& from, const Shape& padded,
             const Shape& split, const Ints& order) {
  Ints recipe = order;
  recipe.insert(recipe.end(), split.begin(), split.end());
  return at.Once(weights, std::move(recipe), [&] {
    return at.Add("Transpose", {at.Reshape(Pad(at, weights, from, padded), split)},
                  {{"perm", order}});
  });
}

bool AllAre(const Attributes& attributes, std::string_view name, int64_t value) {
  return std::ranges::all_of(attributes.Get<Ints>(name),
                             [=](int64_t each) { return each == value; });
}

void PackConv(Rewriter& at) {
  const int64_t b = BlockSize();
  // Of any type: narrow weights are packed as they are, and widened in each step.
  const Tensor given = at.constant(at.input(1));
  const Shape* shape = &given.shape();
  if (given.elements() == 0 || shape->rank() != 4 || !HasPlainBias(at, at.node(), (*shape)[0])) {
    return;
  }
  Attributes attributes = at.node().attributes;
  const int64_t groups = attributes.Get<int64_t>("group");
  const int64_t outputs = (*shape)[0], inputs = (*shape)[1], h = (*shape)[2], w = (*shape)[3];
  if (groups < 1 || outputs % groups != 0) return;
  const bool depthwise = groups > 1 && groups == outputs && inputs == 1;
  if (groups > 1 && !depthwise && (inputs % b != 0 || outputs / groups % b != 0)) return;
  const int64_t blocks = CeilDiv(outputs, b);
  const bool first = groups == 1 && inputs <= kMaxFirstConvChannels;

  ValueId x = at.input(0);
  if (!first) x = at.Add("_ToBlocked", {x}, {{"channels", inputs * groups}}, Layout::kBlocked);
  ValueId weights = at.input(1);
  if (first) {
    weights = Pack(at, weights, *shape, {blocks * b, inputs, h, w}, {blocks, b, inputs, h, w},
                   {0, 3, 4, 2, 1});
  } else if (depthwise) {
    weights = Pack(at, weights, *shape, {blocks * b, 1, h, w}, {blocks, b, h, w}, {0, 2, 3, 1});
    attributes.Erase("group");
  } else {
    weights = Pack(at, weights, *shape, {blocks * b, RoundUp(inputs, b), h, w},
                   {blocks, b, CeilDiv(inputs, b), b, h, w}, {0, 2, 4, 5, 3, 1});
    if (groups == 1 && h == 3 && w == 3 && AllAre(attributes, "strides", 1) &&
        AllAre(attributes, "dilations", 1)) {
      attributes.Set("tiled_from", LeastPixelsForWinograd(inputs, outputs));
    }
    // Subsampled by a node of its own, the input can go before the output is made.
    if (h * w == 1 && !AllAre(attributes, "strides", 1) && AllAre(attributes, "pads", 0)) {
      x = at.Add("AveragePool", {x},
                 {{"kernel_shape", Ints{1, 1}}, {"strides", attributes.Get<Ints>("strides")}},
                 Layout::kBlocked);
      attributes.Erase("strides");
    }
  }
  const ValueId bias =
      at.input(2) == kNoValue ? kNoValue : Pad(at, at.input(2), {outputs}, {blocks * b});
  const ValueId y = at.AddBlocked("_Conv", {x, weights, bias}, std::move(attributes));
  at.Finish("_FromBlocked", {y}, {{"channels", outputs}});
}

// Where the windows tile the output, it is a 1×1 convolution and a pixel shuffle.
void PackConvTranspose(Rewriter& at) {
  const int64_t b = BlockSize();
  const std::optional<Shape> shape = WeightsShape(at, at.input(1), 4);
  if (!shape || !HasPlainBias(at, at.node(), (*shape)[1])) return;
  const int64_t inputs = (*shape)[0], outputs = (*shape)[1], h = (*shape)[2], w = (*shape)[3];
  if (2 * outputs <= b) return;  // A block would be mostly padding.
  const Attributes& attributes = at.node().attributes;
  const absl::StatusOr<Window> window = TransposedWindow(attributes, {1, 1}, {h, w});
  if (!window.ok() || *window != Window{{h, w}, {h, w}, {1, 1}, {0, 0}, {0, 0}, {h, w}} ||
      attributes.Get<int64_t>("group") != 1 || !attributes.Get<Ints>("output_shape").empty()) {
    return;
  }
  const int64_t blocks = CeilDiv(outputs, b);
  const int64_t input_blocks = CeilDiv(inputs, b);
  const ValueId x = at.Add("_ToBlocked", {at.input(0)}, {{"channels", inputs}}, Layout::kBlocked);
  ValueId weights = Pack(at, at.input(1), *shape, {input_blocks * b, blocks * b, h, w},
                         {input_blocks, b, blocks, b, h * w}, {2, 4, 0, 1, 3});
  weights = at.Reshape(weights, {blocks * h * w, input_blocks, 1, 1, b, b});
  ValueId bias = at.input(2);
  if (bias != kNoValue) {
    bias = at.Reshape(Pad(at, bias, {outputs}, {blocks * b}), {blocks, 1, b});
    bias = at.Reshape(at.Add("Concat", std::vector(h * w, bias), {{"axis", 1}}), {-1});
  }
  const ValueId deep = at.Add("_Conv", {x, weights, bias}, {}, Layout::kBlocked);
  const ValueId y = at.AddBlocked("_PixelShuffle", {deep}, {{"factors", Ints{h, w}}});
  at.Finish("_FromBlocked", {y}, {{"channels", outputs}});
}

void PackMatMul(Rewriter& at) {
  const std::optional<Shape> shape = WeightsShape(at, at.input(1), 2);
  if (!shape) return;
  Expansion to(at);
  at.Finish("_Linear", {at.input(0), ToPanels(to, to[1], (*shape)[0], (*shape)[1], false)},
            {{"inputs", (*shape)[0]}, {"outputs", (*shape)[1]}});
}

void PackTiedTable(Rewriter& at) {
  const std::optional<Shape> shape = WeightsShape(at, at.input(0), 2);
  Expansion to(at);
  if (shape) at.node().inputs[0] = ToPanels(to, to[0], (*shape)[0], (*shape)[1], false);
}

// A constant of finite floats: one for all the channels of the images that it broadcasts to, or one
// for each.
bool IsPerChannel(const Rewriter& at, ValueId value, int64_t channels) {
  const Tensor tensor = at.constant(value);
  const std::span<const float> values = tensor.values<float>();
  const Shape& shape = tensor.shape();
  return (shape == Shape{channels, 1, 1} || shape == Shape{1, channels, 1, 1} ||
          (values.size() == 1 && shape.rank() <= 4)) &&
         !values.empty() && std::ranges::all_of(values, [](float x) { return std::isfinite(x); });
}

// Takes a batch norm into the convolution before it; or a Mul or an Add, as frozen ones are
// written.
bool FoldIntoConv(Rewriter& at) {
  const std::string& op = at.node().op;
  if (op != "_Affine" && op != "Mul" && op != "Add") return false;
  const int side = op != "_Affine" && at.constant(at.input(0)) ? 1 : 0;
  const Node* conv = at.SoleProducer(at.input(side), "Conv");
  const std::optional<Shape> shape =
      conv != nullptr ? WeightsShape(at, conv->inputs[1], 4) : std::nullopt;
  if (!shape || !HasPlainBias(at, *conv, (*shape)[0])) return false;
  const Shape channels = {(*shape)[0]};
  ValueId weights = conv->inputs[1], scale = kNoValue, shift = kNoValue;
  if (op == "_Affine") {
    scale = at.input(1);
    shift = at.input(2);
    if (WeightsShape(at, scale, 1) != channels || WeightsShape(at, shift, 1) != channels) {
      return false;
    }
  } else {
    const bool copies_weights = op == "Mul" && at.index().sole_reader(weights) < 0;
    if (copies_weights || !IsPerChannel(at, at.input(1 - side), channels[0])) return false;
    (op == "Mul" ? scale : shift) =
        at.Add("Expand", {at.Reshape(at.input(1 - side), {-1}), at.AddInts({channels[0]})});
  }
  ValueId bias = conv->inputs.size() > 2 ? conv->inputs[2] : kNoValue;
  if (scale != kNoValue) {
    weights = at.Add("Mul", {weights, at.Reshape(scale, {channels[0], 1, 1, 1})});
    if (bias != kNoValue) bias = at.Add("Mul", {bias, scale});
  }
  if (shift != kNoValue) bias = bias != kNoValue ? at.Add("Add", {bias, shift}) : shift;
  at.node().name = conv->name;
  at.Finish("Conv", {conv->inputs[0], weights, bias}, conv->attributes);
  at.node().origin = conv->origin;
  return true;
}

}  // namespace

// A round takes one node into each convolution, whose weights must then be folded for the next.
absl::Status FoldAffineIntoConvs(internal::PassInput& input) {
  Graph& graph = input.graph();
  constexpr int kMostRounds = 3;
  bool folded = true;
  for (int round = 0; round < kMostRounds && std::exchange(folded, false); ++round) {
    if (round > 0) ALIQUOT_RETURN_IF_ERROR(internal::Settle(graph, input.context()));
    ALIQUOT_RETURN_IF_ERROR(Rewrite(graph, [&](Rewriter& at) { folded |= FoldIntoConv(at); }));
  }
  return absl::OkStatus();
}

std::string DescribePacking() { return std::string(CurrentTarget().name); }

void PackWeights(Rewriter& at) {
  const std::string& op = at.node().op;
  // A control edge would keep the packing from being folded.
  if (!at.node().after.empty()) return;
  const auto pack = op == "Conv"            ? PackConv
                    : op == "ConvTranspose" ? PackConvTranspose
                    : op == "MatMul"        ? PackMatMul
                    : op == "_GatherPanels" ? PackTiedTable
                                            : nullptr;
  if (pack != nullptr) pack(at);
}

}  // namespace aliquot::ops
