// Making, reading and setting a State. state_step.cc runs it.
#include "aliquot/runtime/state.h"

#include <algorithm>

#include "runtime/execute/step.h"
#include "runtime/model/state_contents.h"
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
  ALIQUOT_ASSIGN_OR_RETURN(std::vector<Tensor> results,
                           Step::Evaluate(graph, graph.nodes[0], Context::Bare()));
  return std::move(results[0]);
}

// It may share the tensor's bytes.
absl::StatusOr<Tensor> InOrder(const Tensor& tensor, const Ints& order) {
  return order.empty() ? tensor : EvaluateOp("Transpose", {tensor}, {{"perm", order}});
}

// Finds outputs of another type or rank than their inputs, if the model can be planned with each
// free size as 1. A step would find them too, but later.
absl::Status CheckReplacements(ModelState& model, const CarryingModel& shared) {
  const absl::StatusOr<Planned> planned = model.PlanSmallest({}, model.ContextFor());
  if (!planned.ok()) return absl::OkStatus();
  const Program& program = *planned->program;
  for (const Carry& carry : shared.carries) {
    const auto& type = program.graph.values[program.outputs[carry.output].value].type;
    const Model::Input& input = model.inputs[carry.input];
    if (type && (type->dtype != input.dtype ||
                 (input.shape && type->shape.size() != input.shape->size()))) {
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

absl::StatusOr<Tensor> CopyInDeclaredOrder(const StatePart& part, const Ints& order) {
  Tensor stored = part.whole;
  if (part.past) {
    ALIQUOT_ASSIGN_OR_RETURN(stored, Tensor::Allocate(part.dtype(), part.shape()));
    part.past->CopyTo(stored.raw());
  }
  ALIQUOT_ASSIGN_OR_RETURN(Tensor value, InOrder(stored, InverseOrder(order)));
  return value.Overlaps(part.whole) ? value.Clone() : value;
}

absl::StatusOr<StatePart> PartHolding(const Tensor& value, const Carry& carry,
                                      const StateContents& state) {
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor stored, InOrder(value, carry.order));
  StatePart part;
  if (carry.kind != Carry::kGrows) {
    ALIQUOT_RETURN_IF_ERROR(state.MakeRoom(stored.bytes()));
    ALIQUOT_ASSIGN_OR_RETURN(part.whole, stored.Clone(*state.allocator));
    return part;
  }
  const int64_t rows = stored.shape()[0];
  Past& past = part.past.emplace(stored.dtype(), stored.shape());
  ALIQUOT_RETURN_IF_ERROR(state.MakeRoom(past.GrowthFor(rows)));
  ScopedAllocatorContainer scopes;
  ALIQUOT_ASSIGN_OR_RETURN(Past::Run run, past.Reserve(rows, *state.allocator, scopes, 0));
  std::copy_n(stored.raw(), stored.bytes(), run.rows.raw());
  past.Append(std::move(run));
  // A full window does not tell how many rows went before it.
  if (carry.shape_output < 0 || rows < std::max<int64_t>(carry.least_window, 1)) {
    part.length_axis = 0;
  }
  return part;
}

// In the stored order. Where the declared shapes do not tell, it is the first that has the batch's
// size, if no other has or it is a past's second.
absl::StatusOr<int> BatchAxisOfPart(const StateContents& state, int input, const Carry& carry) {
  const StatePart& part = state.parts[input];
  const Shape& shape = part.shape();
  const int positions = part.past ? static_cast<int>(carry.order[0]) : part.length_axis;
  int axis = BatchAxis(state.model.graph, input, positions);
  if (axis >= 0 && !carry.order.empty()) axis = static_cast<int>(InverseOrder(carry.order)[axis]);
  const auto others = std::span(shape).subspan(part.past ? 1 : 0);
  if (axis < 0 && (part.past || std::ranges::count(others, state.batch) == 1)) {
    axis = static_cast<int>(std::ranges::find(others, state.batch) - others.begin()) +
           (part.past ? 1 : 0);
  }
  if (axis < 0 || axis >= shape.rank() || (part.past && axis != 1) ||
      (state.batch > 0 && shape[axis] != state.batch)) {
    return Invalid("cannot reorder '", state.model.inputs[input].name,
                   "', since nothing tells which of its axes is the batch");
  }
  return axis;
}

absl::Status ReorderPart(const StateContents& state, int input, std::span<const int64_t> indices,
                         StatePart& part) {
  const auto found = std::ranges::find(state.shared.carries, input, &Carry::input);
  const Carry carry = found != state.shared.carries.end() ? *found : Carry();
  ALIQUOT_ASSIGN_OR_RETURN(const int axis, BatchAxisOfPart(state, input, carry));
  Shape shape = part.shape();
  const int64_t batch = std::exchange(shape[axis], std::ssize(indices));
  for (const int64_t index : indices) {
    if (index < 0 || index >= batch)
      return Invalid("there is no sequence ", index, " in a batch of ", batch);
  }
  const Model::Input& declared = state.model.inputs[input];
  if (!FitsInput(declared, part.dtype(), Reordered(shape, InverseOrder(carry.order)))) {
    return Invalid("the input '", declared.name, "' is ", DeclaredType(declared),
                   ", so it cannot have a batch of ", indices.size());
  }
  if (part.past) {
    part.past->Reorder(indices);
    return absl::OkStatus();
  }
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(part.dtype(), shape));
  ALIQUOT_RETURN_IF_ERROR(state.MakeRoom(bytes));
  ALIQUOT_ASSIGN_OR_RETURN(Tensor whole, Tensor::Allocate(part.dtype(), shape, *state.allocator));
  const size_t chunk = shape.elements(axis + 1, shape.rank()) * SizeOf(whole.dtype());
  std::byte* to = whole.raw();
  for (int64_t outer = 0; bytes > 0 && outer < shape.elements(0, axis); ++outer) {
    for (const int64_t index : indices) {
      to = std::copy_n(part.whole.raw() + (outer * batch + index) * chunk, chunk, to);
    }
  }
  part.whole = std::move(whole);
  return absl::OkStatus();
}

}  // namespace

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

absl::Status StateContents::MakeRoom(size_t bytes) const {
  const Context context = model.ContextFor();
  Ledger::Claim claim(model.ledger, context);
  claim.ExpectState(bytes);
  return claim.Require({}, [] { return std::string(); });
}

size_t StateContents::Bytes() const {
  size_t bytes = 0;
  for (const StatePart& part : parts) bytes += part.bytes();
  return bytes;
}

}  // namespace internal

using internal::Carry;
using internal::StateContents;
using internal::StatePart;

absl::StatusOr<State> State::Create(const Model& model, const StatePairs& pairs) {
  internal::ModelState& inside = internal::ModelState::Of(model);
  ALIQUOT_ASSIGN_OR_RETURN(const auto* shared, inside.carrying.For(pairs));
  if (!pairs.empty() && std::ranges::count(shared->carries, Carry::kReplaced, &Carry::kind) > 0) {
    ALIQUOT_RETURN_IF_ERROR(internal::CheckReplacements(inside, *shared));
  }
  return State(std::make_unique<StateContents>(StateContents{
      inside, *shared, inside.ledger.states(), std::vector<StatePart>(inside.inputs.size())}));
}

State::State(std::unique_ptr<StateContents> contents) : contents_(std::move(contents)) {}
State::State(State&&) noexcept = default;
State& State::operator=(State&&) noexcept = default;
State::~State() = default;

State State::Clone() const { return State(std::make_unique<StateContents>(*contents_)); }

void State::Reset() {
  std::ranges::fill(contents_->parts, StatePart());
  contents_->has_run = false;
  contents_->batch = 0;
}

const StatePairs& State::pairs() const { return contents_->shared.pairs; }
const std::vector<std::string>& State::output_names() const {
  return contents_->shared.output_names;
}
size_t State::bytes() const { return contents_->Bytes(); }

int64_t State::length() const {
  int64_t length = kUnknownLength;
  bool is_new = true;
  for (const Carry& carry : contents_->shared.carries) {
    const StatePart& part = contents_->parts[carry.input];
    is_new &= carry.kind == Carry::kKept || !part.is_set();
    if (part.length_axis < 0) continue;
    length =
        std::max(length, part.shape()[part.length_axis] + (part.past ? part.past->dropped() : 0));
  }
  return is_new ? 0 : length;
}

absl::StatusOr<StepResult> State::Run(const Feeds& feeds, const RunOptions& options) {
  return contents_->Run(feeds, options);
}

absl::StatusOr<Tensor> State::Get(std::string_view name) const {
  ALIQUOT_ASSIGN_OR_RETURN(const auto found, internal::FindPart(*contents_, name));
  const auto& [input, part, carry] = found;
  if (part.is_set()) return internal::CopyInDeclaredOrder(part, carry.order);
  if (&part - contents_->parts.data() == contents_->shared.switch_input) {
    return contents_->SwitchValue({});
  }
  if (carry.input < 0) return absl::NotFoundError(Text("the state does not hold '", name, "'"));
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<StatePart> first,
                           contents_->Start({}, /*opens=*/false));
  return internal::CopyInDeclaredOrder(first[carry.input], carry.order);
}

absl::Status State::Set(std::string_view name, const Tensor& value) {
  ALIQUOT_ASSIGN_OR_RETURN(const auto found, internal::FindPart(*contents_, name));
  const auto& [input, part, carry] = found;
  if (internal::IsOnDevice(value)) return Invalid("the input '", name, "' is in a device's memory");
  if (!value || !internal::FitsInput(input, value.dtype(), value.shape())) {
    return Invalid("the input '", name, "' is ", internal::DeclaredType(input), ", but was given ",
                   value ? Text(value.dtype(), value.shape()) : "null");
  }
  ALIQUOT_ASSIGN_OR_RETURN(part, internal::PartHolding(value, carry, *contents_));
  contents_->has_run = false;
  contents_->batch = 0;
  return absl::OkStatus();
}

absl::Status State::Truncate(int64_t length) {
  const int64_t now = this->length();
  if (length < 0 || (now != kUnknownLength && length > now)) {
    return Invalid("cannot truncate a state of ", now == kUnknownLength ? "some" : Text(now),
                   " positions to ", length);
  }
  for (const Carry& carry : contents_->shared.carries) {
    const StatePart& part = contents_->parts[carry.input];
    const std::string& name = contents_->model.inputs[carry.input].name;
    if (length == 0 || length == now || carry.kind == Carry::kKept || !part.is_set()) continue;
    if (!part.past) {
      return Invalid("cannot truncate '", name, "', which is not a list of positions");
    }
    if (part.length_axis < 0 || part.past->rows() < now) {
      return Invalid("cannot truncate '", name, "', whose window has dropped positions");
    }
  }
  for (const Carry& carry : contents_->shared.carries) {
    StatePart& part = contents_->parts[carry.input];
    if (carry.kind == Carry::kKept) continue;
    if (length == 0) part = {};
    if (part.past && length < now) part.past->Keep(0, length, *contents_->allocator);
  }
  return absl::OkStatus();
}

absl::Status State::Reorder(std::span<const int64_t> indices) {
  if (indices.empty()) return Invalid("there are no sequences to keep");
  std::vector<StatePart> parts = contents_->parts;
  for (int input = 0; input < std::ssize(parts); ++input) {
    if (!parts[input].is_set() || input == contents_->shared.switch_input) continue;
    ALIQUOT_RETURN_IF_ERROR(internal::ReorderPart(*contents_, input, indices, parts[input]));
  }
  contents_->parts = std::move(parts);
  contents_->batch = std::ssize(indices);
  return absl::OkStatus();
}

}  // namespace aliquot
