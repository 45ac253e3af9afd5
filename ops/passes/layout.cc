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
#include <numeric>
#include <set>

#include "aliquot/runtime/model.h"
#include "kernels/simd.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"
#include "ops/tensor/slicing.h"

namespace aliquot::ops {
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
  explicit Blocker(const internal::PassInput& input) : leads_to_conv_(input.value_count()) {
    for (auto node = input.nodes().rbegin(); node != input.nodes().rend(); ++node) {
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
    if (!at.dtype(node.outputs[0]) || !node.after.empty()) return;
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

  // Whether it is a plain image that is not empty.
  bool IsImage(ValueId value) const {
    return at_->dtype(value) == DType::kFloat32 && at_->rank(value) == 4 &&
           !IsEmpty(at_->dims(value));
  }
  int64_t ChannelCount(ValueId image) const { return at_->dims(image)[1].Fix(); }

  // The twin of a value of rank 4. It is converted once, for all its readers.
  ValueId ToBlocked(ValueId value, int64_t channels) {
    const auto [twin, is_new] = twins_.try_emplace(value);
    if (is_new) {
      twin->second = at_->Add("_ToBlocked", {value}, {{"channels", channels}}, Layout::kBlocked);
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
    at_->Add("_FromBlocked", {twin}, {{"channels", ChannelCount(plain)}});
    at_->last().outputs = {std::exchange(at_->node().outputs[output], kNoValue)};
  }

  // The same op, on other inputs.
  void Repeat(std::vector<ValueId> inputs) {
    Unblock(at_->AddBlocked(at_->node().op, std::move(inputs), at_->node().attributes));
  }

  // Blocking splits the channel axis in two, so broadcasting means what it did as long as no
  // operand but a scalar is broadcast along that axis. Clip's bounds must stay scalars.
  void Elementwise() {
    const Node& node = at_->node();
    if (!IsImage(node.outputs[0]) || node.outputs.size() > 1) return;
    const int64_t channels = ChannelCount(node.outputs[0]);
    // A network's last few channels would be mostly padding.
    if (2 * channels <= BlockSize() && !leads_to_conv_[node.outputs[0]]) return;
    std::vector<size_t> images;  // Scalars stay as they are.
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] == kNoValue) continue;
      if (at_->dtype(node.inputs[i]) != DType::kFloat32) return;
      Dims sizes = at_->dims(node.inputs[i]);
      if (HasOneElement(sizes) && !HasOneElement(at_->dims(node.outputs[0]))) continue;
      sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
      if (sizes[1] != channels || (node.op == "Clip" && i > 0)) return;
      images.push_back(i);
    }
    std::vector<ValueId> inputs = node.inputs;
    for (const size_t i : images) {
      Ints added(4 - at_->rank(inputs[i]));
      std::iota(added.begin(), added.end(), 0);
      if (!added.empty()) inputs[i] = at_->Add("Unsqueeze", {inputs[i], at_->AddInts(added)});
      inputs[i] = ToBlocked(inputs[i], channels);
    }
    Repeat(std::move(inputs));
  }

  // Where the channels of a plain value lie. A Concat or a shuffle that is only rearranged further
  // is looked through, so that a run of them moves the data once.
  Channels ChannelsOf(ValueId value) {
    const auto found = gathered_.find(value);
    if (found != gathered_.end() && IsOnlyRearranged(value)) return found->second;
    const int64_t count = ChannelCount(value);
    const ValueId twin = ToBlocked(value, count);
    Channels channels;
    for (int64_t i = 0; i < count; ++i) channels.push_back({twin, i});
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
    const auto is_image = [&](ValueId value) { return IsImage(value); };
    if (!std::ranges::all_of(node.inputs, is_image)) return;
    const int axis = *NormalizeAxis(node.attributes.Get<int64_t>("axis"), 4);
    const auto fills_blocks = [&](ValueId part) { return ChannelCount(part) % BlockSize() == 0; };
    if (axis != 1 || std::all_of(node.inputs.begin(), node.inputs.end() - 1, fills_blocks)) {
      std::vector<ValueId> parts;
      parts.reserve(node.inputs.size());
      for (const ValueId part : node.inputs) parts.push_back(ToBlocked(part, ChannelCount(part)));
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
    if (!IsImage(split->inputs[0]) || !at_->HaveSameType(split->inputs[0], output)) return;
    const Dims image = at_->dims(output), grouped = at_->dims(swap->inputs[0]);
    if (grouped[0] != image[0] || grouped[1] * grouped[2] != image[1]) return;
    const int64_t groups = grouped[1].Fix(), size = grouped[2].Fix();
    const Channels before = ChannelsOf(split->inputs[0]);
    Channels after;
    for (int64_t i = 0; i < groups * size; ++i) {
      after.push_back(before[i % groups * size + i / groups]);
    }
    Gather(after);
    gathered_[output] = std::move(after);
  }

  // Whole blocks are a view of the twin. Any other run of channels has to change lanes.
  void TakeChannels(const Channels& all, int64_t first, size_t output) {
    const ValueId plain = at_->node().outputs[output];
    const auto part = std::span(all).subspan(first, ChannelCount(plain));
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
    const auto is_image = [&](ValueId value) { return IsImage(value); };
    if (*NormalizeAxis(at_->node().attributes.Get<int64_t>("axis"), 4) != 1 ||
        !std::ranges::all_of(outputs, is_image)) {
      return;
    }
    const Channels channels = ChannelsOf(at_->input(0));
    int64_t first = 0;
    for (size_t i = 0; i < outputs.size(); ++i) {
      TakeChannels(channels, first, i);
      first += ChannelCount(outputs[i]);
    }
  }

  void Slice() {
    const Dims input = at_->dims(at_->input(0)), output = at_->dims(at_->node().outputs[0]);
    if (input[0] != output[0] || input[2] != output[2] || input[3] != output[3]) return;
    const auto list = [&](size_t index) { return *at_->ints(at_->input(index)); };
    const std::vector<AxisRange> ranges =
        *SliceRanges({2, input[1].Fix(), 2, 2}, list(1), list(2), list(3), list(4));
    if (std::ranges::count(ranges, 1, &AxisRange::step) < 4) return;
    TakeChannels(ChannelsOf(at_->input(0)), ranges[1].first, 0);
  }

  // Exporters write global pooling as ReduceMean. Pooling first leaves one pixel to convert.
  void MeanOverPixels(ValueId twin) {
    Ints axes = *NormalizeAxes(*at_->ints(at_->input(1)), 4);
    std::ranges::sort(axes);
    if (axes != Ints{2, 3}) return;
    const ValueId pooled = at_->AddBlocked("GlobalAveragePool", {twin});
    if (at_->node().attributes.Get<int64_t>("keepdims") != 0) return Unblock(pooled);
    at_->Finish("Flatten",
                {at_->Add("_FromBlocked", {pooled}, {{"channels", ChannelCount(at_->input(0))}})});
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
      inputs[2] = at_->AddConstant(*list.View(2, {2}));
    }
    // As a node, which a resized plan folds again.
    if (at_->is_constant(at_->input(3)) && at_->dims(at_->input(3)) == Dims{4}) {
      inputs[3] = at_->Add("Gather", {at_->input(3), at_->AddInts({2, 3})});
    }
    attributes.Set("axes", Ints{2, 3});
    Unblock(at_->AddBlocked("Resize", std::move(inputs), std::move(attributes)));
  }

  // Padding the channels would move them from lane to lane, so that stays plain.
  void Pad(ValueId twin) {
    const ValueId pads = at_->input(1);
    if (at_->input(3) != kNoValue || at_->element(pads, 1) != 0 || at_->element(pads, 5) != 0)
      return;
    // As a node, which a resized plan folds again.
    const ValueId order = at_->AddInts({0, 1, 2, 3, 5, 4, 1, 6, 7, 5});
    Repeat({twin, at_->Add("Gather", {at_->input(1), order}), at_->input(2)});
  }

  // Ops whose first input is the image. Their outputs have types, so their parameters are constant.
  void WithBlockedImage() {
    const Node& node = at_->node();
    const std::string& op = node.op;
    const ValueId twin = twins_[at_->input(0)];
    if (!IsImage(at_->input(0))) return;
    if (op == "Split") return Split();
    if (op == "ReduceMean") return MeanOverPixels(twin);
    if (!IsImage(node.outputs[0]) || (node.outputs.size() > 1 && node.outputs[1] != kNoValue))
      return;
    const Dims input = at_->dims(at_->input(0)), output = at_->dims(node.outputs[0]);
    if (FindOp(op)->takes_blocked && node.inputs.size() == 1) {
      Repeat({twin});
    } else if (op == "Identity" || op == "Dropout") {
      Unblock(twin);
    } else if (op == "_Affine") {
      const int64_t channels = input[1].Fix();
      const auto column = [&](ValueId list) {
        return ToBlocked(at_->Reshape(list, {1, channels, 1, 1}), channels);
      };
      Repeat({twin, column(at_->input(1)), column(at_->input(2))});
    } else if (op == "Slice") {
      Slice();
    } else if (op == "Pad") {
      Pad(twin);
    } else if (op == "Resize" && output[0] == input[0] && output[1] == input[1]) {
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

absl::Status KeepImagesBlocked(internal::PassInput& input) {
  if (std::ranges::count(input.nodes(), "_FromBlocked", &Node::op) == 0) return absl::OkStatus();
  Blocker blocker(input);
  return Rewrite(input, [&](Rewriter& at) { blocker.Visit(at); });
}

}  // namespace aliquot::ops
