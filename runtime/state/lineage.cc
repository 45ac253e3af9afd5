#include "runtime/state/lineage.h"

#include <algorithm>
#include <numeric>

#include "aliquot/runtime/kernel.h"

namespace aliquot::internal {
namespace {

constexpr int kMaxDepth = 16;  // Of the nodes between an input and its output.

Ints FirstAxes(size_t rank) {
  Ints axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

// -1 if there is no such axis.
int64_t AxisOf(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  return axis < -count || axis >= count ? -1 : (axis + count) % count;
}

int64_t Clamped(int64_t index, int64_t size) {
  return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
}

}  // namespace

Lineage LineageTracer::Trace(ValueId output) {
  const Tensor& constant = graph_.values[BeforeIdentities(output)].constant;
  if (InputAt(output) >= 0 || (constant && constant.elements() == 0)) {
    return {Carry::kKept, InputAt(output)};
  }
  if (std::optional<Share> share = ShareOf(output, 0); share && share->grown >= 0) {
    const Shape& shape = *graph_.inputs[share->lineage.input].shape;
    if (share->axes == FirstAxes(shape.size()) && share->begin == Ints(shape.size()) &&
        std::ranges::equal(share->end, shape) &&
        (share->windowed < 0 || share->windowed == share->grown)) {
      share->lineage.axis = share->grown;
      return std::move(share->lineage);
    }
  }
  return TraceUpdate(output).value_or(Lineage());
}

std::optional<LineageTracer::Share> LineageTracer::ShareOf(ValueId value, int depth) {
  if (const int input = InputAt(value); input >= 0) {
    const Shape& shape = *graph_.inputs[input].shape;
    return Share{{Carry::kGrows, input},
                 FirstAxes(shape.size()),
                 Ints(shape.size()),
                 Ints(shape.begin(), shape.end())};
  }
  const int node = index_.producer(value);
  if (node < 0 || depth == kMaxDepth || graph_.nodes[node].inputs.empty()) return std::nullopt;
  if (!shares_.contains(value)) shares_.emplace(value, ShareAfter(node, value, depth + 1));
  return shares_.at(value);
}

std::optional<LineageTracer::Share> LineageTracer::ShareAfter(int at, ValueId output, int depth) {
  const Node& node = graph_.nodes[at];
  std::optional<Share> share = ShareOf(node.inputs[0], depth);
  if (!share) return std::nullopt;
  const std::string& op = node.op;
  bool follows = op == "Identity";
  if (op == "Cast") {
    follows = node.attributes.Get<int64_t>("to") ==
              static_cast<int64_t>(graph_.inputs[share->lineage.input].dtype);
  } else if (op == "Transpose") {
    const Ints& order = node.attributes.Get<Ints>("perm");
    follows = std::ranges::is_permutation(order, FirstAxes(share->axes.size()));
    if (follows) share->axes = Reordered(share->axes, order);
  } else if (op == "Concat" || op == "_ExtendCache") {
    follows = Join(at, *share, depth);
  } else if (op == "Slice") {
    follows = Slice(at, *share);
  } else if (op == "Split") {
    follows = Split(node, output, *share);
  } else if (op == "Gather") {
    follows = Pick(node, *share);
  } else if (op == "Squeeze" || op == "Unsqueeze") {
    follows = Resqueeze(node, *share);
  }
  return follows ? share : std::nullopt;
}

// Along a free axis it adds rows. Along any other, it puts neighbouring boxes together again.
bool LineageTracer::Join(int at, Share& share, int depth) {
  const Node& node = graph_.nodes[at];
  const int64_t axis =
      AxisOf(node.op == "Concat" ? node.attributes.Get<int64_t>("axis") : 2, share.axes.size());
  if (axis < 0 || node.inputs.size() < 2) return false;
  int64_t& along = share.axes[axis];
  if (along >= 0 && share.end[along] == kAnyDim) {
    share.lineage.joins.insert(at);
    return std::exchange(share.grown, static_cast<int>(along)) < 0;
  }
  if (node.op != "Concat") return false;
  const Ints axes = share.axes;
  for (const ValueId part : std::span(node.inputs).subspan(1)) {
    std::optional<Share> next = ShareOf(part, depth);
    if (!next || next->lineage.input != share.lineage.input || next->axes != axes ||
        next->grown != share.grown || next->windowed != share.windowed) {
      return false;
    }
    const auto differing =
        std::ranges::mismatch(share.begin, next->begin).in1 - share.begin.begin();
    if (along < 0 && std::ranges::count(axes, differing) == 0) along = differing;
    if (along != differing || along == std::ssize(share.begin) ||
        std::exchange(next->begin[along], share.begin[along]) !=
            std::exchange(share.end[along], next->end[along]) ||
        next->begin != share.begin || next->end != share.end) {
      return false;
    }
    share.lineage.joins.merge(next->lineage.joins);
    share.lineage.windows.merge(next->lineage.windows);
    share.lineage.least_window = std::min(share.lineage.least_window, next->lineage.least_window);
  }
  return true;
}

// Along a free axis it must run to the end, and is a window.
bool LineageTracer::Slice(int at, Share& share) const {
  const Node& node = graph_.nodes[at];
  const std::optional<Ints> starts = IntsAt(node, 1, {}), ends = IntsAt(node, 2, {}),
                            axes = IntsAt(node, 3, {0});
  if (!ends || ends->size() != 1 || !axes || axes->size() != 1 || IntsAt(node, 4, {1}) != Ints{1}) {
    return false;
  }
  const int64_t axis = AxisOf((*axes)[0], share.axes.size());
  const int64_t along = axis < 0 ? -1 : share.axes[axis];
  if (along < 0) return false;
  const bool has_start = starts && starts->size() == 1;
  if (share.end[along] == kAnyDim) {
    const int64_t window = has_start ? -std::clamp<int64_t>((*starts)[0], -INT32_MAX, 0) : 0;
    Lineage& lineage = share.lineage;
    lineage.least_window =
        lineage.windows.empty() ? window : std::min(lineage.least_window, window);
    lineage.windows.insert(at);
    const int earlier = std::exchange(share.windowed, static_cast<int>(along));
    return (*ends)[0] >= INT32_MAX && (earlier < 0 || earlier == along);
  }
  if (!has_start) return false;
  const int64_t first = share.begin[along], size = share.end[along] - first;
  share.begin[along] = first + Clamped((*starts)[0], size);
  share.end[along] = first + Clamped((*ends)[0], size);
  return share.begin[along] < share.end[along];
}

bool LineageTracer::Split(const Node& node, ValueId output, Share& share) const {
  const int64_t axis = AxisOf(node.attributes.Get<int64_t>("axis"), share.axes.size());
  const int64_t along = axis < 0 ? -1 : share.axes[axis];
  if (along < 0 || share.end[along] == kAnyDim) return false;
  const int64_t size = share.end[along] - share.begin[along], count = std::ssize(node.outputs);
  const std::optional<Ints> sizes = IntsAt(node, 1, Ints(count, size / count));
  const auto is_part = [&](int64_t each) { return each > 0 && each <= size; };
  if (!sizes || std::ssize(*sizes) != count || !std::ranges::all_of(*sizes, is_part) ||
      std::reduce(sizes->begin(), sizes->end()) != size) {
    return false;
  }
  const auto own =
      sizes->begin() + (std::ranges::find(node.outputs, output) - node.outputs.begin());
  share.begin[along] += std::reduce(sizes->begin(), own);
  share.end[along] = share.begin[along] + *own;
  return true;
}

// A Gather by one constant index.
bool LineageTracer::Pick(const Node& node, Share& share) const {
  const int64_t axis = AxisOf(node.attributes.Get<int64_t>("axis"), share.axes.size());
  const int64_t along = axis < 0 ? -1 : share.axes[axis];
  const std::optional<Ints> index = IntsAt(node, 1, {});
  if (along < 0 || share.end[along] == kAnyDim || !index || index->size() != 1 ||
      !graph_.values[node.inputs[1]].constant.shape().empty()) {
    return false;
  }
  const int64_t own = AxisOf((*index)[0], share.end[along] - share.begin[along]);
  share.begin[along] += own;
  share.end[along] = share.begin[along] + 1;
  share.axes.erase(share.axes.begin() + axis);
  return own >= 0;
}

bool LineageTracer::Resqueeze(const Node& node, Share& share) const {
  const bool adds = node.op == "Unsqueeze";
  const std::optional<Ints> axes = IntsAt(node, 1, {});
  if (!axes || axes->size() != 1) return false;
  const int64_t axis = AxisOf((*axes)[0], share.axes.size() + (adds ? 1 : 0));
  if (axis < 0) return false;
  if (adds) {
    share.axes.insert(share.axes.begin() + axis, -1);
    return true;
  }
  const int64_t along = share.axes[axis];
  share.axes.erase(share.axes.begin() + axis);
  return along < 0 || share.end[along] - share.begin[along] == 1;
}

// Scatters, perhaps between a Transpose and its inverse, which are all that see the old elements.
std::optional<Lineage> LineageTracer::TraceUpdate(ValueId output) const {
  const auto transpose_of = [&](ValueId value) {
    const Node* node = Maker(value);
    return node != nullptr && node->op == "Transpose" ? node : nullptr;
  };
  const Node* back = transpose_of(output);
  Lineage lineage{.kind = Carry::kUpdated, .updated = back != nullptr ? back->inputs[0] : output};
  ValueId value = lineage.updated;
  for (const Node* scatter = Maker(value);
       scatter != nullptr && FindOp(scatter->op)->updates_in_place; scatter = Maker(value)) {
    value = scatter->inputs[0];
    lineage.first_node = OnlyReader(value);
    if (lineage.first_node < 0 || BeforeIdentities(value) != value) return std::nullopt;
  }
  if (lineage.first_node < 0) return std::nullopt;
  if (back != nullptr) {
    const Node* forth = transpose_of(value);
    if (forth == nullptr) return std::nullopt;
    value = forth->inputs[0];
    lineage.order = forth->attributes.Get<Ints>("perm");
    lineage.first_node = BeforeIdentities(value) == value ? OnlyReader(value) : -1;
  }
  lineage.input = InputAt(value);
  if (lineage.input < 0 || lineage.first_node < 0) return std::nullopt;
  if (back == nullptr) return lineage;
  const Ints axes = FirstAxes(graph_.inputs[lineage.input].shape->size());
  const bool undone = !axes.empty() && std::ranges::is_permutation(lineage.order, axes) &&
                      InverseOrder(lineage.order) == back->attributes.Get<Ints>("perm");
  return undone ? std::optional(lineage) : std::nullopt;
}

// Absent unless the input is constant.
std::optional<Ints> LineageTracer::IntsAt(const Node& node, size_t input, Ints if_absent) const {
  if (input >= node.inputs.size() || node.inputs[input] == kNoValue) return if_absent;
  const auto values = graph_.values[node.inputs[input]].constant.values<int64_t>();
  return values.empty() ? std::nullopt : std::optional(Ints(values.begin(), values.end()));
}

ValueId LineageTracer::BeforeIdentities(ValueId value) const {
  while (index_.producer(value) >= 0 && graph_.nodes[index_.producer(value)].op == "Identity") {
    value = graph_.nodes[index_.producer(value)].inputs[0];
  }
  return value;
}

const Node* LineageTracer::Maker(ValueId value) const {
  const int at = index_.producer(BeforeIdentities(value));
  return at >= 0 ? &graph_.nodes[at] : nullptr;
}

int LineageTracer::InputAt(ValueId value) const {
  const auto found = std::ranges::find(graph_.inputs, BeforeIdentities(value), &GraphInput::value);
  return found != graph_.inputs.end() && found->shape
             ? static_cast<int>(found - graph_.inputs.begin())
             : -1;
}

// The one node that reads the elements of a value that is no output; -1 if there is not just one.
int LineageTracer::OnlyReader(ValueId value) const {
  std::vector<int> readers = index_.readers(value);
  std::erase_if(readers, [&](int node) { return graph_.nodes[node].op == "Shape"; });
  return readers.size() == 1 && !index_.is_output(value) ? readers[0] : -1;
}

}  // namespace aliquot::internal
