// Making, reading and setting a State. state_step.cc runs it.
#include "aliquot/runtime/state.h"

#include <algorithm>

#include "runtime/execute/step.h"
#include "runtime/state/contents.h"
#include "scoped/storage.h"

namespace aliquot {
namespace internal {
namespace {

// What an op gives for constants.
absl::StatusOr<Tensor> EvaluateOp(const char* op, std::initializer_list<Tensor> inputs,
                                  Attributes attributes = {}) {
  Graph graph;
  std::vector<ValueId> values;
  values.reserve(inputs.size());
  for (const Tensor& input : inputs) values.push_back(graph.AddConstant(input));
  graph.AddNode(op, std::move(values), std::move(attributes));
  ALIQUOT_ASSIGN_OR_RETURN(std::vector<Tensor> results, Step::Evaluate(graph, graph.nodes[0], 1));
  return std::move(results[0]);
}

// It may share the tensor's bytes.
absl::StatusOr<Tensor> InOrder(const Tensor& tensor, const Ints& order) {
  return order.empty() ? tensor : EvaluateOp("Transpose", {tensor}, {{"perm", order}});
}

// Finds outputs of another type or rank than their inputs, if the model can be planned with each
// free size as 1. A step would find them too, but later.
absl::Status CheckReplacements(ModelState& model, const CarryingModel& shared) {
  std::vector<Shape> shapes;
  shapes.reserve(model.inputs.size());
  for (const Model::Input& input : model.inputs) {
    if (!input.shape) return absl::OkStatus();
    std::ranges::replace(shapes.emplace_back(*input.shape), kAnyDim, 1);
  }
  const auto program = model.ProgramFor(std::move(shapes));
  if (!program.ok()) return absl::OkStatus();
  for (const Carry& carry : shared.carries) {
    const auto& type = (*program)->graph.values[(*program)->outputs[carry.output].value].type;
    const Model::Input& input = model.inputs[carry.input];
    if (type && (type->dtype != input.dtype || type->shape.size() != input.shape->size())) {
      return CannotCarry(model.output_names[carry.output], *type, input);
    }
  }
  return absl::OkStatus();
}

struct NamedPart {
  const Model::Input& input;
  StatePart& part;
  Carry carry;  // With no input if the part is in no pair.
};

absl::StatusOr<NamedPart> FindPart(StateContents& state, std::string_view name) {
  const CarryingModel& shared = state.shared;
  const auto input = std::ranges::find(state.model.inputs, name, &Model::Input::name);
  if (input == state.model.inputs.end()) {
    return absl::NotFoundError(Text("the model has no input '", name, "'"));
  }
  const auto index = input - state.model.inputs.begin();
  const auto carry = std::ranges::find(shared.carries, index, &Carry::input);
  return NamedPart{*input, state.parts[index], carry != shared.carries.end() ? *carry : Carry()};
}

}  // namespace

int PositionAxis(const Carry& carry, const Model::Input& input) {
  if (carry.kind == Carry::kGrows) return 0;
  // Of a cache whose making cannot be followed, only the name tells.
  const int axis = input.shape ? input.shape->rank() - 2 : -1;
  return carry.kind != Carry::kUpdated && input.name.starts_with("past") && axis > 0 &&
                 (*input.shape)[axis] == kAnyDim
             ? axis
             : -1;
}

bool FitsInput(const Model::Input& input, DType dtype, const Shape& shape) {
  const auto fits = [](int64_t declared, int64_t size) { return declared < 0 || declared == size; };
  return dtype == input.dtype && (!input.shape || std::ranges::equal(*input.shape, shape, fits));
}

std::string DeclaredType(const Model::Input& input) {
  return Text(input.dtype, input.shape ? DescribeShape(input) : "");
}

absl::Status CannotCarry(const std::string& output, const TensorType& type,
                         const Model::Input& input) {
  return Invalid("the output '", output, "' is ", type, ", which cannot be carried to the input '",
                 input.name, "', which is ", DeclaredType(input));
}

absl::Status StateContents::CheckFits(size_t state_bytes, size_t arena_bytes) const {
  const std::optional<size_t> limit = model.options.total_memory_limit;
  if (!limit) return absl::OkStatus();
  const size_t others = model.weight_bytes + model.plans.bytes() + arena_bytes;
  if (others + state_bytes <= *limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      Text("the state would take ", state_bytes, " bytes, and the weights, plans and arena take ",
           others, ", which together is past the total memory limit of ", *limit));
}

size_t StateContents::Bytes() const {
  size_t bytes = 0;
  for (const StatePart& part : parts) bytes += part.tensor().bytes();
  return bytes;
}

int64_t StateContents::Length() const {
  int64_t length = 0;
  for (const Carry& carry : shared.carries) {
    const StatePart& part = parts[carry.input];
    const int axis = PositionAxis(carry, model.inputs[carry.input]);
    if (carry.kind == Carry::kKept || axis < 0 || !part.tensor()) continue;
    length = std::max(length, part.dropped + part.tensor().shape()[axis]);
  }
  return length;
}

}  // namespace internal

using internal::Carry;
using internal::StateContents;
using internal::StatePart;

absl::StatusOr<State> State::Create(const Model& model, const StatePairs& pairs) {
  internal::ModelState& inside = internal::ModelState::Of(model);
  ALIQUOT_ASSIGN_OR_RETURN(const auto* shared, inside.carrying.For(inside, pairs));
  if (!pairs.empty() && std::ranges::count(shared->carries, Carry::kReplaced, &Carry::kind) > 0) {
    ALIQUOT_RETURN_IF_ERROR(internal::CheckReplacements(inside, *shared));
  }
  return State(std::make_unique<StateContents>(
      StateContents{inside, *shared, std::vector<StatePart>(inside.inputs.size())}));
}

State::State(std::unique_ptr<StateContents> contents) : contents_(std::move(contents)) {}
State::State(State&&) noexcept = default;
State& State::operator=(State&&) noexcept = default;
State::~State() = default;

State State::Clone() const { return State(std::make_unique<StateContents>(*contents_)); }
void State::Reset() { std::ranges::fill(contents_->parts, StatePart()); }

const StatePairs& State::pairs() const { return contents_->shared.pairs; }
const std::vector<std::string>& State::output_names() const {
  return contents_->shared.output_names;
}
size_t State::bytes() const { return contents_->Bytes(); }
int64_t State::length() const { return contents_->Length(); }

absl::StatusOr<StepResult> State::Run(const Feeds& feeds, const RunOptions& options) {
  return contents_->Run(feeds, options);
}

absl::StatusOr<Tensor> State::Get(std::string_view name) const {
  ALIQUOT_ASSIGN_OR_RETURN(const auto found, internal::FindPart(*contents_, name));
  const auto& [input, part, carry] = found;
  if (part.tensor()) {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor value,
                             internal::InOrder(part.tensor(), internal::InverseOrder(carry.order)));
    return value.Overlaps(part.tensor()) ? value.Clone() : value;
  }
  if (&part - contents_->parts.data() == contents_->shared.switch_input) {
    return contents_->SwitchValue({});
  }
  if (carry.input < 0) return absl::NotFoundError(Text("the state does not hold '", name, "'"));
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor first, contents_->FirstValue(carry, {}));
  return internal::InOrder(first, internal::InverseOrder(carry.order));
}

absl::Status State::Set(std::string_view name, const Tensor& value) {
  ALIQUOT_ASSIGN_OR_RETURN(const auto found, internal::FindPart(*contents_, name));
  const auto& [input, part, carry] = found;
  if (internal::IsOnDevice(value)) return Invalid("the input '", name, "' is in a device's memory");
  if (!value || !internal::FitsInput(input, value.dtype(), value.shape())) {
    return Invalid("the input '", name, "' is ", internal::DeclaredType(input), ", but was given ",
                   value ? Text(value.dtype(), value.shape()) : "null");
  }
  ALIQUOT_RETURN_IF_ERROR(contents_->CheckFits(bytes() - part.tensor().bytes() + value.bytes()));
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor stored, internal::InOrder(value, carry.order));
  StatePart next;
  if (carry.kind == Carry::kGrows) {
    const Shape row(stored.shape().begin() + 1, stored.shape().end());
    ALIQUOT_ASSIGN_OR_RETURN(next.rows, GrowingScope::Create(stored.dtype(), row));
    ALIQUOT_RETURN_IF_ERROR(next.rows->Append(stored));
  } else {
    ALIQUOT_ASSIGN_OR_RETURN(next.whole, stored.Clone(*contents_->model.options.allocator));
  }
  part = std::move(next);
  return absl::OkStatus();
}

absl::Status State::Truncate(int64_t length) {
  const int64_t now = this->length();
  if (length < 0 || length > now) {
    return Invalid("cannot truncate a state of ", now, " positions to ", length);
  }
  std::vector<StatePart> parts = contents_->parts;
  for (const Carry& carry : contents_->shared.carries) {
    const Model::Input& input = contents_->model.inputs[carry.input];
    StatePart& part = parts[carry.input];
    const int axis = PositionAxis(carry, input);
    if (carry.kind == Carry::kKept || !part.tensor()) continue;
    if (length == 0) {
      part = {};
    } else if (length == now) {
      continue;
    } else if (axis < 0) {
      return Invalid("cannot truncate '", input.name, "', which is not a list of positions");
    } else if (part.dropped > 0 || part.tensor().shape()[axis] < now) {
      return Invalid("cannot truncate '", input.name, "', whose window has dropped positions");
    } else if (!part.rows) {
      const auto list = [](int64_t value) { return *Tensor::FromValues<int64_t>({1}, {value}); };
      ALIQUOT_ASSIGN_OR_RETURN(
          part.whole,
          internal::EvaluateOp("Slice", {part.whole, list(0), list(length), list(axis)}));
    }
  }
  contents_->parts = std::move(parts);
  // Now that nothing else covers the rows, their pages go back.
  for (StatePart& part : contents_->parts) {
    if (part.rows && length < now) ALIQUOT_RETURN_IF_ERROR(part.rows->Keep(0, length));
  }
  return absl::OkStatus();
}

}  // namespace aliquot
