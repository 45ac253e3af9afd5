// What the parts of a State hold when a step begins.
#include <algorithm>
#include <cstring>

#include "runtime/compile/phases.h"
#include "runtime/graph/dim_names.h"
#include "runtime/model/state_contents.h"

namespace aliquot::internal {
namespace {

// The size that a feed gives to a named dimension.
struct FedSize {
  int64_t size;
  std::string_view input;
};
using FedSizes = std::map<std::string_view, FedSize>;

FedSizes SizesInFeeds(const std::vector<Model::Input>& inputs, const Feeds& feeds) {
  FedSizes sizes;
  for (const auto& [name, feed] : feeds) {
    const auto input = std::ranges::find(inputs, name, &Model::Input::name);
    if (input == inputs.end() || input->dim_names.size() != feed.shape().size()) continue;
    for (int axis = 0; axis < feed.shape().rank(); ++axis) {
      if (!NamesOneSize(input->dim_names[axis], inputs)) continue;
      sizes.emplace(input->dim_names[axis], FedSize{feed.shape()[axis], name});
    }
  }
  return sizes;
}

absl::Status CheckPartFitsFeeds(const Model::Input& input, const Shape& shape,
                                const FedSizes& sizes) {
  for (size_t axis = 0; axis < std::min(input.dim_names.size(), shape.size()); ++axis) {
    const auto fed = sizes.find(input.dim_names[axis]);
    if (fed == sizes.end() || fed->second.size == shape[axis]) continue;
    return Invalid("the input '", fed->second.input, "' has a '", fed->first, "' of ",
                   fed->second.size, ", but in the state's '", input.name, "' it is ", shape[axis]);
  }
  return absl::OkStatus();
}

// Finds the free sizes that no feed names, by what the graph makes of trial shapes.
class FirstShapes {
 public:
  FirstShapes(const StateContents& state, const Feeds& feeds, FedSizes sizes,
              const std::vector<StatePart>& parts)
      : model_(state.model),
        shared_(state.shared),
        sizes_(std::move(sizes)),
        batch_(BatchOf(model_.inputs, feeds)),
        shapes_(parts.size()) {
    for (size_t i = 0; i < parts.size(); ++i) {
      const auto fed = feeds.find(model_.inputs[i].name);
      const Tensor& given = fed != feeds.end() ? fed->second : model_.graph.inputs[i].fallback;
      if (given) shapes_[i] = given.shape();
      if (parts[i].is_set()) shapes_[i] = parts[i].shape();
    }
  }

  // In stored order. Until it is asked for, an unset part has the batch for each unnamed size.
  absl::Status Guess(const Carry& carry) {
    const Model::Input& input = model_.inputs[carry.input];
    if (!input.shape) {
      return Invalid("the input '", input.name, "' has no shape: set it in the state");
    }
    Shape& shape = shapes_[carry.input].emplace(Reordered(*input.shape, carry.order));
    for (int axis = 0; axis < shape.rank(); ++axis) {
      const auto named = sizes_.find(NameOf(carry, axis));
      if (shape[axis] == kAnyDim) shape[axis] = named != sizes_.end() ? named->second.size : batch_;
    }
    if (carry.kind == Carry::kGrows) shape[0] = 0;
    return absl::OkStatus();
  }

  // An empty past takes its other free sizes, such as the width of a head, from the step's rows.
  const Shape& OfPast(const Carry& carry) {
    Shape& shape = *shapes_[carry.input];
    for (int axis = 1; axis < shape.rank(); ++axis) {
      const std::string_view name = NameOf(carry, axis);
      if (!IsFree(carry, axis) || (name.empty() && carry.order[axis] == 0)) continue;
      if (const auto named = sizes_.find(name); named != sizes_.end()) {
        shape[axis] = named->second.size;
      } else if (const std::optional<int64_t> size = OutputSize(carry, axis, shape[axis])) {
        shape[axis] = *size;
        if (!name.empty()) sizes_.emplace(name, FedSize{*size, model_.inputs[carry.input].name});
      }
    }
    return shape;
  }

  // An axis that the output lengthens starts empty. One that is the batch starts as that. Absent if
  // an axis is neither, or if the shapes of other parts are not yet right.
  std::optional<Shape> OfWhole(const Carry& carry) {
    Shape& shape = *shapes_[carry.input];
    const bool takes_any_size = carry.kind == Carry::kKept;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (!IsUnnamed(carry, axis)) continue;
      if (takes_any_size ? axis > 0 && axis == shape.rank() - 2 : Lengthens(carry, axis))
        shape[axis] = 0;
    }
    for (int axis = 0; axis < shape.rank() && !takes_any_size; ++axis) {
      if (!IsUnnamed(carry, axis) || shape[axis] == 0) continue;
      const bool follows_part = OutputSize(carry, axis, 0).value_or(0) == 0;
      if (OutputSize(carry, axis, batch_) != batch_ || (axis > 0 && !follows_part)) return {};
    }
    return shape;
  }

  // The axis that each step lengthens by as much, however long it is; -1 if there is none.
  int LengthAxis(const Carry& carry) {
    constexpr int64_t kLong = 1 << 20;
    for (int axis = 0; axis < shapes_[carry.input]->rank(); ++axis) {
      if (!IsUnnamed(carry, axis)) continue;
      const int64_t added = OutputSize(carry, axis, 0).value_or(0);
      if (added > 0 && OutputSize(carry, axis, kLong) == kLong + added) return axis;
    }
    return -1;
  }

 private:
  int DeclaredAxis(const Carry& carry, int axis) const {
    return carry.order.empty() ? axis : static_cast<int>(carry.order[axis]);
  }

  // Empty unless it stands for one size.
  std::string_view NameOf(const Carry& carry, int axis) const {
    const std::vector<std::string>& names = model_.inputs[carry.input].dim_names;
    const int own = DeclaredAxis(carry, axis);
    return own < std::ssize(names) && NamesOneSize(names[own], model_.inputs)
               ? std::string_view(names[own])
               : "";
  }

  bool IsFree(const Carry& carry, int axis) const {
    const std::optional<Shape>& declared = model_.inputs[carry.input].shape;
    return declared && (*declared)[DeclaredAxis(carry, axis)] == kAnyDim;
  }

  bool IsUnnamed(const Carry& carry, int axis) const {
    return IsFree(carry, axis) && !sizes_.contains(NameOf(carry, axis));
  }

  bool Lengthens(const Carry& carry, int axis) {
    const int64_t added = OutputSize(carry, axis, 0).value_or(0);
    return added > 0 && OutputSize(carry, axis, 1) > added;
  }

  // Along `axis`, if the part had this size there, as far as shapes tell.
  std::optional<int64_t> OutputSize(const Carry& carry, int axis, int64_t size) {
    Graph graph = shared_.graph;
    graph.outputs = {graph.outputs[carry.output]};
    for (int i = 0; i < std::ssize(shapes_); ++i) {
      if (!shapes_[i]) continue;
      Shape shape = *shapes_[i];
      if (i == carry.input) shape[axis] = size;
      const auto own = std::ranges::find(shared_.carries, i, &Carry::input);
      if (own != shared_.carries.end() && own->kind == Carry::kGrows)
        shape.insert(shape.begin(), 0);
      graph.values[graph.inputs[i].value].type =
          TensorType{graph.inputs[i].dtype, std::move(shape)};
    }
    if (!Settle(graph, model_.ContextFor()).ok()) return std::nullopt;
    const std::optional<TensorType>& type = graph.values[graph.outputs[0]].type;
    if (!type || type->shape.size() != shapes_[carry.input]->size()) return std::nullopt;
    return type->shape[axis];
  }

  ModelState& model_;
  const CarryingModel& shared_;
  FedSizes sizes_;
  const int64_t batch_;
  std::vector<std::optional<Shape>> shapes_;  // By input.
};

absl::Status StartAsZeros(const StateContents& state, DType dtype, Shape shape, StatePart& part) {
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  ALIQUOT_RETURN_IF_ERROR(state.MakeRoom(bytes));
  ALIQUOT_ASSIGN_OR_RETURN(part.whole, Tensor::Allocate(dtype, std::move(shape), *state.allocator));
  if (bytes > 0) std::memset(part.whole.raw(), 0, bytes);
  return absl::OkStatus();
}

}  // namespace

Tensor FeedOf(const StatePart& part) {
  if (!part.past) return part.whole;
  Shape shape = part.shape();
  shape.insert(shape.begin(), 0);
  return Storage::EmptyTensor(part.dtype(), std::move(shape));
}

int64_t BatchOf(const std::vector<Model::Input>& inputs, const Feeds& feeds) {
  for (const Model::Input& input : inputs) {
    const auto fed = feeds.find(input.name);
    if (fed != feeds.end() && !fed->second.shape().empty()) return fed->second.shape()[0];
  }
  return 1;
}

absl::StatusOr<std::vector<StatePart>> StateContents::Start(const Feeds& feeds, bool opens) const {
  std::vector<StatePart> started = parts;
  std::vector<const Carry*> unset;
  for (const Carry& carry : shared.carries) {
    if (opens) started[carry.input] = {};
    if (!started[carry.input].is_set()) unset.push_back(&carry);
  }
  FirstShapes shapes(*this, feeds, SizesInFeeds(model.inputs, feeds), started);
  for (const Carry* carry : unset) ALIQUOT_RETURN_IF_ERROR(shapes.Guess(*carry));
  // A part's shape may show only once those of the layers before it are right.
  while (!unset.empty()) {
    absl::Status status;
    const auto start = [&](const Carry* carry) {
      StatePart& part = started[carry->input];
      const DType dtype = model.inputs[carry->input].dtype;
      if (carry->kind == Carry::kGrows) {
        part = {.past = Past(dtype, shapes.OfPast(*carry)), .length_axis = 0};
        return true;
      }
      if (opens) return true;  // The step does not read it.
      const std::optional<Shape> shape = shapes.OfWhole(*carry);
      if (shape) status.Update(StartAsZeros(*this, dtype, *shape, part));
      return shape.has_value();
    };
    if (std::erase_if(unset, start) == 0) {
      // A missing feed is the likelier cause.
      std::vector<bool> held(started.size());
      for (size_t i = 0; i < held.size(); ++i) {
        held[i] = started[i].is_set() || std::ranges::count(shared.carries, i, &Carry::input) > 0 ||
                  (std::cmp_equal(i, shared.switch_input) && !feeds.contains(model.inputs[i].name));
      }
      ALIQUOT_RETURN_IF_ERROR(model.MatchFeeds(feeds, held).status());
      const Model::Input& input = model.inputs[unset[0]->input];
      return Invalid("nothing tells how the input '", input.name, "', which is ",
                     DeclaredType(input), ", starts: set it in the state");
    }
    ALIQUOT_RETURN_IF_ERROR(status);
  }
  // One part that tells the length is enough.
  for (const Carry& carry : shared.carries) {
    if (opens || std::ranges::count(started, -1, &StatePart::length_axis) < std::ssize(started))
      break;
    if (carry.kind == Carry::kReplaced) started[carry.input].length_axis = shapes.LengthAxis(carry);
  }
  return started;
}

absl::Status StateContents::CheckFit(const Feeds& feeds) const {
  const FedSizes sizes = SizesInFeeds(model.inputs, feeds);
  std::vector<const Ints*> orders(parts.size());
  for (const Carry& carry : shared.carries) orders[carry.input] = &carry.order;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!parts[i].is_set()) continue;
    const Shape& stored = parts[i].shape();
    ALIQUOT_RETURN_IF_ERROR(CheckPartFitsFeeds(
        model.inputs[i],
        orders[i] != nullptr ? Reordered(stored, InverseOrder(*orders[i])) : stored, sizes));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> StateContents::SwitchValue(const Feeds& feeds) const {
  const Model::Input& input = model.inputs[shared.switch_input];
  const auto fed = feeds.find(input.name);
  Tensor value = fed != feeds.end() ? fed->second : parts[shared.switch_input].whole;
  if (!value) {
    const auto has_past = [&](const Carry& carry) {
      return carry.kind != Carry::kKept && parts[carry.input].bytes() > 0;
    };
    return Tensor::FromValues<bool>(Shape(input.shape ? input.shape->size() : 0, 1),
                                    {std::ranges::any_of(shared.carries, has_past)});
  }
  if (IsOnDevice(value)) return Invalid("the input '", input.name, "' is in a device's memory");
  if (value.dtype() == DType::kBool && value.elements() == 1) return value;
  return Invalid("the input '", input.name, "' must be one bool, but was given ", value.dtype(),
                 value.shape());
}

}  // namespace aliquot::internal
