// Keeps images blocked from one convolution to the next.
//
// Packing leaves each convolution between a _ToBlocked and a _FromBlocked. This pass gives each
// node that can work on blocks a blocked twin, and makes its plain output from that. Plain values
// that nothing reads any more are pruned, and their conversions with them. So no decision looks at
// a value's other readers: an op that needs the plain form simply keeps its conversion alive.
//
// The lanes of a last block that hold no channel may hold anything, NaN included. Only a
// convolution mixes lanes, and its zero weights do not cancel NaN, so they are cleared before one.
#include <algorithm>
#include <map>
#include <set>

#include "aliquot/runtime/model.h"
#include "ops/convolution/onednn.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"
#include "ops/tensor/slicing.h"

namespace aliquot::ops::dnn {
namespace {

// A channel of a blocked value.
struct Channel {
  ValueId image;
  int64_t index;
};
using Channels = std::vector<Channel>;

class Blocker {
 public:
  // Gathering channels into new blocks is a copy, which pays only if it spares a later conversion.
  // So it first finds the values from which a convolution can be reached.
  explicit Blocker(const Graph& graph) : leads_to_conv_(graph.values.size()) {
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      const auto leads = [&](ValueId value) { return value != kNoValue && leads_to_conv_[value]; };
      if (node->op != "_ToBlocked" && std::ranges::none_of(node->outputs, leads)) continue;
      for (const ValueId value : node->inputs) {
        if (value != kNoValue) leads_to_conv_[value] = true;
      }
    }
  }

  void Visit(Rewriter& at) {
    at_ = &at;
    Node& node = at.node();
    for (ValueId& input : node.inputs) {
      if (const auto found = same_as_.find(input); found != same_as_.end()) input = found->second;
    }
    // A twin needs a known shape, and would not inherit a control edge.
    if (!at.type(node.outputs[0]) || !node.after.empty()) return;
    const std::string& op = node.op;
    if (op == "_FromBlocked") {
      twins_[node.outputs[0]] = at.input(0);
    } else if (op == "_ToBlocked") {
      FeedConvolution();
    } else if (op == "Reshape") {
      Shuffle();
    } else if (std::ranges::any_of(node.inputs, [&](ValueId id) { return HasTwin(id); })) {
      if (FindOp(op)->coefficient_wise) return Elementwise();
      if (op == "Concat") return Concat();
      if (HasTwin(at.input(0))) WithBlockedImage();
    }
  }

 private:
  bool HasTwin(ValueId value) const { return twins_.contains(value); }

  // Of a plain image that is not empty.
  std::optional<Shape> ImageShape(ValueId value) const {
    const std::optional<TensorType> type = at_->type(value);
    if (!type || type->dtype != DType::kFloat32 || type->shape.rank() != 4 || type->bytes() == 0) {
      return std::nullopt;
    }
    return type->shape;
  }

  // The twin of a value, read as an image of `shape`. It is converted once, for all its readers.
  ValueId ToBlocked(ValueId value, const Shape& shape) {
    if (at_->type(value)->shape != shape) value = at_->Reshape(value, shape);
    const auto [twin, is_new] = twins_.try_emplace(value);
    if (is_new) {
      twin->second = at_->Add("_ToBlocked", {value}, {{"channels", shape[1]}}, Layout::kBlocked);
      zero_padded_.insert(twin->second);
    }
    return twin->second;
  }

  // The node in hand is a _ToBlocked, which is needless if its input has a twin. It then goes, or
  // only clears the twin's padding.
  void FeedConvolution() {
    const ValueId output = at_->node().outputs[0];
    const int64_t channels = at_->node().attributes.Get<int64_t>("channels");
    const auto [twin, is_new] = twins_.emplace(at_->input(0), output);
    if (!is_new && (channels % BlockSize() == 0 || zero_padded_.contains(twin->second))) {
      same_as_[output] = twin->second;
      return;
    }
    if (!is_new) {
      Ints lanes(CeilDiv(channels, BlockSize()), BlockSize());
      lanes.back() = channels % BlockSize();
      at_->Finish("_ClearPadding", {twin->second, at_->AddInts(lanes)}, {}, Layout::kBlocked);
      twin->second = output;  // With no later reader of the old twin, it is cleared in place.
    }
    zero_padded_.insert(output);
  }

  // Makes a plain output of the node in hand from `twin`.
  void Unblock(ValueId twin, size_t output = 0) {
    const ValueId plain = at_->node().outputs[output];
    twins_[plain] = twin;
    at_->Add("_FromBlocked", {twin}, {{"channels", at_->type(plain)->shape[1]}});
    at_->graph().nodes.back().outputs = {std::exchange(at_->node().outputs[output], kNoValue)};
  }

  // The same op, on other inputs.
  void Repeat(std::vector<ValueId> inputs) {
    Unblock(at_->AddBlocked(at_->node().op, std::move(inputs), at_->node().attributes));
  }

  // Blocking splits the channel axis in two, so broadcasting means what it did as long as no
  // operand but a scalar is broadcast along that axis. Clip's bounds must stay scalars.
  void Elementwise() {
    const Node& node = at_->node();
    const std::optional<Shape> output = ImageShape(node.outputs[0]);
    if (!output || node.outputs.size() > 1) return;
    // A network's last few channels would be mostly padding.
    if (2 * (*output)[1] <= BlockSize() && !leads_to_conv_[node.outputs[0]]) return;
    std::vector<std::optional<Shape>> shapes;  // Absent for scalars, which stay as they are.
    for (const ValueId input : node.inputs) {
      std::optional<Shape>& shape = shapes.emplace_back();
      if (input == kNoValue) continue;
      const TensorType type = *at_->type(input);
      if (type.dtype != DType::kFloat32) return;
      if (type.shape.elements() == 1 && output->elements() > 1) continue;
      shape = type.shape;
      shape->insert(shape->begin(), 4 - shape->size(), 1);
      if ((*shape)[1] != (*output)[1] || (node.op == "Clip" && shapes.size() > 1)) return;
    }
    std::vector<ValueId> inputs = node.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (shapes[i]) inputs[i] = ToBlocked(inputs[i], *shapes[i]);
    }
    Repeat(std::move(inputs));
  }

  // Where the channels of a plain value lie. A Concat or a shuffle that is only rearranged further
  // is looked through, so that a run of them moves the data once.
  Channels ChannelsOf(ValueId value) {
    const auto found = gathered_.find(value);
    if (found != gathered_.end() && IsOnlyRearranged(value)) return found->second;
    const Shape shape = *ImageShape(value);
    const ValueId twin = ToBlocked(value, shape);
    Channels channels;
    for (int64_t i = 0; i < shape[1]; ++i) channels.push_back({twin, i});
    return channels;
  }

  bool IsOnlyRearranged(ValueId value) const {
    return std::ranges::all_of(at_->index().readers(value), [&](int reader) {
      const std::string& op = at_->nodes()[reader].op;
      return op == "Reshape" || op == "Split" || op == "Slice" || op == "Shape";
    });
  }

  // Whether the channels are whole blocks of one image, in order.
  static bool AreWholeBlocks(std::span<const Channel> channels, bool reach_the_end) {
    const auto breaks = [](Channel a, Channel b) {
      return a.image != b.image || a.index + 1 != b.index;
    };
    return channels[0].index % BlockSize() == 0 &&
           (reach_the_end || channels.size() % BlockSize() == 0) &&
           std::ranges::adjacent_find(channels, breaks) == channels.end();
  }

  // Makes an output's twin in one pass over the data, wherever its channels lie.
  void Gather(std::span<const Channel> channels, size_t output = 0) {
    std::vector<ValueId> images;
    std::map<ValueId, int64_t> position;
    Ints sources, indices;
    for (const auto& [image, index] : channels) {
      if (position.emplace(image, images.size()).second) images.push_back(image);
      sources.push_back(position[image]);
      indices.push_back(index);
    }
    const ValueId twin = at_->AddBlocked("_GatherChannels", images,
                                         {{"sources", sources}, {"channels", indices}}, output);
    zero_padded_.insert(twin);
    Unblock(twin, output);
  }

  // Twins can be joined as they are, which is free, unless a part's padding would land between
  // real channels.
  void Concat() {
    const Node& node = at_->node();
    const ValueId output = node.outputs[0];
    const auto is_image = [&](ValueId value) { return ImageShape(value).has_value(); };
    if (!std::ranges::all_of(node.inputs, is_image)) return;
    const int axis = *NormalizeAxis(node.attributes.Get<int64_t>("axis"), 4);
    const auto fills_blocks = [&](ValueId part) {
      return (*ImageShape(part))[1] % BlockSize() == 0;
    };
    if (axis != 1 || std::all_of(node.inputs.begin(), node.inputs.end() - 1, fills_blocks)) {
      std::vector<ValueId> parts;
      parts.reserve(node.inputs.size());
      for (const ValueId part : node.inputs) parts.push_back(ToBlocked(part, *ImageShape(part)));
      return Unblock(at_->AddBlocked("Concat", std::move(parts), {{"axis", axis}}));
    }
    // Left plain, it copies nothing.
    if (!leads_to_conv_[output]) return;
    Channels channels;
    for (const ValueId part : node.inputs) {
      std::ranges::copy(ChannelsOf(part), std::back_inserter(channels));
    }
    Gather(channels);
    gathered_[output] = std::move(channels);
  }

  // Reshape to [N, g, C/g, H, W], swap the two, and Reshape back.
  void Shuffle() {
    const ValueId output = at_->node().outputs[0];
    const Node* swap = at_->Producer(at_->input(0), "Transpose");
    if (swap == nullptr || swap->attributes.Get<Ints>("perm") != Ints{0, 2, 1, 3, 4}) return;
    const Node* split = at_->Producer(swap->inputs[0], "Reshape");
    if (split == nullptr || !HasTwin(split->inputs[0])) return;
    const std::optional<Shape> image = ImageShape(split->inputs[0]);
    const Shape grouped = at_->type(swap->inputs[0])->shape;
    if (!image || image != ImageShape(output) || grouped[0] != (*image)[0] ||
        grouped[1] * grouped[2] != (*image)[1]) {
      return;
    }
    const Channels before = ChannelsOf(split->inputs[0]);
    Channels after;
    for (int64_t i = 0; i < (*image)[1]; ++i) {
      after.push_back(before[i % grouped[1] * grouped[2] + i / grouped[1]]);
    }
    Gather(after);
    gathered_[output] = std::move(after);
  }

  // Whole blocks are a view of the twin. Any other run of channels has to change lanes.
  void TakeChannels(const Channels& all, int64_t first, size_t output) {
    const ValueId plain = at_->node().outputs[output];
    const auto part = std::span(all).subspan(first, (*ImageShape(plain))[1]);
    const bool is_tail = part.end() == std::span(all).end() && !gathered_.contains(at_->input(0));
    if (AreWholeBlocks(part, is_tail)) {
      const int64_t begin = part[0].index / BlockSize();
      const int64_t end = begin + CeilDiv(std::ssize(part), BlockSize());
      Unblock(at_->AddBlocked(
                  "Slice",
                  {part[0].image, at_->AddInts({begin}), at_->AddInts({end}), at_->AddInts({1})},
                  {}, output),
              output);
    } else if (leads_to_conv_[plain]) {
      Gather(part, output);
    }
  }

  void Split() {
    const std::vector<ValueId> outputs = at_->node().outputs;
    const auto is_image = [&](ValueId value) { return ImageShape(value).has_value(); };
    if (*NormalizeAxis(at_->node().attributes.Get<int64_t>("axis"), 4) != 1 ||
        !std::ranges::all_of(outputs, is_image)) {
      return;
    }
    const Channels channels = ChannelsOf(at_->input(0));
    int64_t first = 0;
    for (size_t i = 0; i < outputs.size(); ++i) {
      TakeChannels(channels, first, i);
      first += (*ImageShape(outputs[i]))[1];
    }
  }

  void Slice(const Shape& input) {
    const auto list = [&](size_t index) { return *ConstantInts(at_->graph(), at_->input(index)); };
    const std::vector<AxisRange> ranges = *SliceRanges(input, list(1), list(2), list(3), list(4));
    for (int axis = 0; axis < 4; ++axis) {
      if (ranges[axis].step != 1 || (axis != 1 && ranges[axis].count != input[axis])) return;
    }
    TakeChannels(ChannelsOf(at_->input(0)), ranges[1].first, 0);
  }

  // Exporters write global pooling as ReduceMean. Pooling first leaves one pixel to convert.
  void MeanOverPixels(ValueId twin, const Shape& input) {
    Ints axes = *NormalizeAxes(*ConstantInts(at_->graph(), at_->input(1)), 4);
    std::ranges::sort(axes);
    if (axes != Ints{2, 3}) return;
    const ValueId pooled = at_->AddBlocked("GlobalAveragePool", {twin});
    if (at_->node().attributes.Get<int64_t>("keepdims") != 0) return Unblock(pooled);
    at_->Finish("Flatten", {at_->Add("_FromBlocked", {pooled}, {{"channels", input[1]}})});
  }

  // With `axes`, the same node serves both layouts and any piece of a cut.
  void Resize(ValueId twin) {
    Attributes attributes = at_->node().attributes;
    if (!attributes.Get<Ints>("axes").empty() ||
        attributes.Get<std::string>("coordinate_transformation_mode") == "tf_crop_and_resize" ||
        attributes.Get<std::string>("keep_aspect_ratio_policy") != "stretch") {
      return;
    }
    std::vector<ValueId> inputs = {twin, kNoValue, kNoValue, kNoValue};
    if (const Tensor list = at_->constant(at_->input(2)); list.elements() == 4) {
      const std::span<const float> scales = list.values<float>();
      if (scales.size() != 4 || scales[0] != 1 || scales[1] != 1) return;
      inputs[2] = at_->graph().AddConstant(*list.View(2, {2}));
    }
    // As a node, which a resized plan folds again.
    if (at_->constant(at_->input(3)).elements() == 4) {
      inputs[3] = at_->Add("Gather", {at_->input(3), at_->AddInts({2, 3})});
    }
    attributes.Set("axes", Ints{2, 3});
    Unblock(at_->AddBlocked("Resize", std::move(inputs), std::move(attributes)));
  }

  // Padding the channels would move them from lane to lane, so that stays plain.
  void Pad(ValueId twin) {
    const Ints pads = *ConstantInts(at_->graph(), at_->input(1));
    if (at_->input(3) != kNoValue || pads[1] != 0 || pads[5] != 0) return;
    // As a node, which a resized plan folds again. The two zeros go to both ends of an axis, so the
    // shape no longer fits if either changes.
    const ValueId order = at_->AddInts({0, 1, 2, 3, 5, 4, 1, 6, 7, 5});
    Repeat({twin, at_->Add("Gather", {at_->input(1), order}), at_->input(2)});
  }

  // Ops whose first input is the image. Their outputs have types, so their parameters are constant.
  void WithBlockedImage() {
    const Node& node = at_->node();
    const std::string& op = node.op;
    const ValueId twin = twins_[at_->input(0)];
    const std::optional<Shape> input = ImageShape(at_->input(0));
    if (!input) return;
    if (op == "Split") return Split();
    if (op == "ReduceMean") return MeanOverPixels(twin, *input);
    const std::optional<Shape> output = ImageShape(node.outputs[0]);
    if (!output || (node.outputs.size() > 1 && node.outputs[1] != kNoValue)) return;
    if (FindOp(op)->takes_blocked && node.inputs.size() == 1) {
      Repeat({twin});
    } else if (op == "Identity" || op == "Dropout") {
      Unblock(twin);
    } else if (op == "_Affine") {
      const Shape column = {1, (*input)[1], 1, 1};
      Repeat({twin, ToBlocked(at_->input(1), column), ToBlocked(at_->input(2), column)});
    } else if (op == "Slice") {
      Slice(*input);
    } else if (op == "Pad") {
      Pad(twin);
    } else if (op == "Resize" && output->elements(0, 2) == input->elements(0, 2) &&
               (*output)[0] == (*input)[0]) {
      Resize(twin);
    }
  }

  Rewriter* at_ = nullptr;
  std::vector<bool> leads_to_conv_;
  std::map<ValueId, ValueId> twins_;      // Of plain values.
  std::map<ValueId, ValueId> same_as_;    // For blocked values that were made twice.
  std::map<ValueId, Channels> gathered_;  // Where the channels of a plain value came from.
  std::set<ValueId> zero_padded_;         // Twins that a convolution may read as they are.
};

}  // namespace

absl::Status KeepImagesBlocked(Graph& graph, const ModelOptions& /*options*/) {
  if (std::ranges::count(graph.nodes, "_FromBlocked", &Node::op) == 0) return absl::OkStatus();
  Blocker blocker(graph);
  return Rewrite(graph, [&](Rewriter& at) { blocker.Visit(at); });
}

}  // namespace aliquot::ops::dnn
