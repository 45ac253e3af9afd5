// The inputs of a step with a State.
#include <algorithm>
#include <cstring>

#include "runtime/compile/phases.h"
#include "runtime/graph/dim_names.h"
#include "runtime/model/stages.h"
#include "runtime/state/contents.h"
#include "scoped/storage.h"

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

// The shape of one output, as far as the shapes of the inputs that lead to it tell.
std::optional<Shape> InferOutput(Graph graph, int output, std::span<const Tensor> inputs) {
  graph.outputs = {graph.outputs[output]};
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i]) continue;
    graph.values[graph.inputs[i].value].type = TensorType{inputs[i].dtype(), inputs[i].shape()};
  }
  if (!Settle(graph, /*threads=*/1).ok()) return std::nullopt;
  const std::optional<TensorType>& type = graph.values[graph.outputs[0]].type;
  return type ? std::optional(type->shape) : std::nullopt;
}

// An empty cache may have a free size that no feed names, such as the width of a head. It takes
// that from the rows that the step adds. In the order of the inputs, which is that of the layers.
absl::Status FitEmptyCaches(const CarryingGraph& carrying, FedSizes sizes,
                            const std::vector<Model::Input>& declared, std::span<Tensor> inputs) {
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (!inputs[i] || inputs[i].elements() > 0) continue;
    const auto carry = std::ranges::find(carrying.carries, i, &Carry::input);
    if (carry == carrying.carries.end() || carry->kind != Carry::kGrows) continue;
    const GraphInput& stored = carrying.graph.inputs[i];
    Shape shape = inputs[i].shape();
    for (int axis = 1; axis < shape.rank(); ++axis) {
      const bool named =
          !stored.dim_names.empty() && NamesOneSize(stored.dim_names[axis], declared);
      if ((*stored.shape)[axis] != kAnyDim || (!named && carry->order[axis] == 0)) continue;
      if (const auto known = named ? sizes.find(stored.dim_names[axis]) : sizes.end();
          known != sizes.end()) {
        shape[axis] = known->second.size;
      } else if (const std::optional<Shape> rows =
                     InferOutput(carrying.graph, carry->output, inputs);
                 rows && rows->rank() == shape.rank()) {
        shape[axis] = (*rows)[axis];
        if (named) sizes.emplace(stored.dim_names[axis], FedSize{shape[axis], declared[i].name});
      }
    }
    ALIQUOT_ASSIGN_OR_RETURN(inputs[i], Tensor::Allocate(stored.dtype, std::move(shape)));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<const Tensor*> StatePlan::Operands() const {
  std::vector<const Tensor*> feeds;
  feeds.reserve(inputs.size());
  for (const Tensor& input : inputs) feeds.push_back(input ? &input : nullptr);
  return feeds;
}

absl::StatusOr<Tensor> StateContents::FirstValue(const Carry& carry, const Feeds& feeds) const {
  const Model::Input& input = model.inputs[carry.input];
  if (!input.shape)
    return Invalid("the input '", input.name, "' has no shape: set it in the state");
  const FedSizes sizes = SizesInFeeds(model.inputs, feeds);
  // A free size that no feed names is taken for the batch.
  const auto first = std::ranges::find_if(model.inputs, [&](const Model::Input& each) {
    return feeds.contains(each.name) && !feeds.at(each.name).shape().empty();
  });
  const int64_t batch = first != model.inputs.end() ? feeds.at(first->name).shape()[0] : 1;
  Shape shape = *input.shape;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto fed =
        axis < input.dim_names.size() ? sizes.find(input.dim_names[axis]) : sizes.end();
    if (shape[axis] == kAnyDim) shape[axis] = fed != sizes.end() ? fed->second.size : batch;
  }
  shape = Reordered(shape, carry.order);
  if (const int axis = PositionAxis(carry, input); axis >= 0) shape[axis] = 0;

  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(input.dtype, shape));
  ALIQUOT_RETURN_IF_ERROR(CheckFits(Bytes() + bytes));
  ALIQUOT_ASSIGN_OR_RETURN(
      Tensor zeros, Tensor::Allocate(input.dtype, std::move(shape), *model.options.allocator));
  if (bytes > 0) std::memset(zeros.raw(), 0, bytes);
  return zeros;
}

absl::StatusOr<Tensor> StateContents::SwitchValue(const Feeds& feeds) const {
  const Model::Input& input = model.inputs[shared.switch_input];
  const auto fed = feeds.find(input.name);
  Tensor value = fed != feeds.end() ? fed->second : parts[shared.switch_input].whole;
  if (!value) {
    const Shape shape(input.shape ? input.shape->size() : 0, 1);
    return Tensor::FromValues<bool>(shape, {Length() > 0});
  }
  if (IsOnDevice(value)) return Invalid("the input '", input.name, "' is in a device's memory");
  if (value.dtype() == DType::kBool && value.elements() == 1) return value;
  return Invalid("the input '", input.name, "' must be one bool, but was given ", value.dtype(),
                 value.shape());
}

absl::StatusOr<StatePlan> StateContents::Plan(const Feeds& feeds) const {
  StatePlan plan;
  plan.inputs.reserve(parts.size());
  for (const StatePart& part : parts) plan.inputs.push_back(part.tensor());
  Feeds declared = feeds;
  if (shared.switch_input >= 0) {
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor choice, SwitchValue(feeds));
    declared[model.inputs[shared.switch_input].name] = choice;
    plan.opens = !*choice.data<bool>();
  }
  std::vector<const Ints*> orders(parts.size());
  for (const Carry& carry : shared.carries) {
    orders[carry.input] = &carry.order;
    if (plan.inputs[carry.input] && !plan.opens) continue;
    ALIQUOT_ASSIGN_OR_RETURN(plan.inputs[carry.input], FirstValue(carry, feeds));
  }

  // The parts are checked under their declared shapes, which are what errors should speak of.
  const FedSizes sizes = SizesInFeeds(model.inputs, feeds);
  for (size_t i = 0; i < parts.size(); ++i) {
    const Tensor& stored = plan.inputs[i];
    if (!stored) continue;
    const Model::Input& input = model.inputs[i];
    if (feeds.contains(input.name)) {
      return Invalid("the input '", input.name, "' is in the state, so it cannot be fed too");
    }
    Shape shape = stored.shape();
    if (orders[i] != nullptr) shape = Reordered(shape, InverseOrder(*orders[i]));
    if (!plan.opens) ALIQUOT_RETURN_IF_ERROR(CheckPartFitsFeeds(input, shape, sizes));
    ALIQUOT_ASSIGN_OR_RETURN(declared[input.name], stored.Reshape(std::move(shape)));
  }
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<const Tensor*> matched, model.MatchFeeds(declared));
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!plan.inputs[i] && matched[i] != nullptr) plan.inputs[i] = *matched[i];
  }
  const CarryingGraph& carrying = plan.opens ? shared.opening : shared;
  ALIQUOT_RETURN_IF_ERROR(FitEmptyCaches(carrying, sizes, model.inputs, plan.inputs));
  absl::StatusOr<Planned> planned =
      model.plans.For(carrying.graph, plan.Operands(), model.arenas.largest_bytes());
  const absl::Status fits = planned.ok()
                                ? CheckStageLimit(planned->program->arena_bytes, 0, model.options)
                                : planned.status();
  if (!fits.ok()) return model.total_limit.Explain(fits);
  plan.planned = *std::move(planned);
  return plan;
}

}  // namespace aliquot::internal
