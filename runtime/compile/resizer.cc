#include "runtime/compile/resizer.h"

#include <algorithm>
#include <numeric>

#include "runtime/compile/infer.h"
#include "runtime/compile/instruction.h"
#include "runtime/compile/planner.h"

namespace aliquot::internal {
namespace {

bool DoTheSame(const Node& a, const Node& b) {
  return a.op == b.op && a.inputs == b.inputs && a.outputs == b.outputs && a.layout == b.layout &&
         a.attributes == b.attributes && a.bodies == b.bodies;
}

ValueId AnyOutputOf(const Node& node) {
  return node.outputs.empty() ? kNoValue : std::ranges::max(node.outputs);
}

size_t BytesOfResult(const Result& result) { return result.type ? result.type->bytes() : 0; }

}  // namespace

Resizer::Resizer(Program& program, Journal journal, const Graph& source)
    : program_(program),
      graph_(program.graph),
      facts_(std::move(journal.facts)),
      pinned_(graph_.values.size()) {
  inputs_.reserve(source.inputs.size());
  for (const GraphInput& input : source.inputs) inputs_.push_back(input.value);
  for (auto& [value, tensor] : journal.constants) graph_.values[value].constant = std::move(tensor);
  for (const ValueId value : journal.pinned) pinned_[value] = true;
  ListTasks(journal);
  IndexTasks();
  rooms_.reserve(program.regions.size());
  for (const Region& region : program.regions) rooms_.push_back(region.bytes);
}

// A node that the passes left alone is one task, so that it is prepared once.
void Resizer::ListTasks(Journal& journal) {
  std::vector<Instruction*> maker(graph_.values.size());
  for (Instruction& instruction : program_.instructions) {
    const ValueId output = AnyOutputOf(*instruction.node);
    if (output != kNoValue) maker[output] = &instruction;
  }
  std::vector<bool> listed(program_.instructions.size());
  for (auto& [node, folded] : journal.entries) {
    const ValueId output = AnyOutputOf(node);
    Instruction* const same = folded || output == kNoValue ? nullptr : maker[output];
    if (same != nullptr && DoTheSame(*same->node, node)) {
      listed[same - program_.instructions.data()] = true;
      tasks_.push_back({same->node, same, true, false});
    } else {
      node.name = std::string();
      tasks_.push_back({&removed_nodes_.emplace_back(std::move(node)), nullptr, true, folded});
    }
  }
  for (size_t i = 0; i < listed.size(); ++i) {
    Instruction& instruction = program_.instructions[i];
    if (!listed[i] && !instruction.deferred) tasks_.push_back({instruction.node, &instruction});
  }
  dirty_.resize(tasks_.size());
}

void Resizer::IndexTasks() {
  std::vector<std::pair<ValueId, int>> pairs;
  for (int index = 0; index < std::ssize(tasks_); ++index) {
    const Task& task = tasks_[index];
    for (const ValueId value : task.node->inputs) {
      if (value != kNoValue) pairs.emplace_back(value, index);
    }
    for (const ValueId value : task.node->outputs) {
      if (value != kNoValue && !task.defines) pairs.emplace_back(value, index);
    }
  }
  std::ranges::sort(pairs);
  first_listener_.resize(graph_.values.size() + 1);
  listeners_.reserve(pairs.size());
  for (const auto& [value, task] : pairs) {
    ++first_listener_[value + 1];
    listeners_.push_back(task);
  }
  std::partial_sum(first_listener_.begin(), first_listener_.end(), first_listener_.begin());
}

Resizer::Outcome Resizer::Resize(std::span<const FeedForm> forms, const Context& context,
                                 const Allowance& allowance) {
  for (size_t i = 0; i < forms.size(); ++i) {
    const auto& [type, contents] = forms[i];
    if (!type) continue;
    const bool set = contents
                         ? SetConstant(inputs_[i], contents, type->layout)
                         : ByteSize(type->dtype, type->shape).ok() && SetType(inputs_[i], *type);
    if (!set) return Outcome::kUnlike;
  }
  for (size_t task = 0; task < tasks_.size(); ++task) {
    if (dirty_[task] == 0) continue;
    if (!Redo(tasks_[task], context)) return Outcome::kUnlike;
    dirty_[task] = 0;
  }
  if (!facts_.HoldFor(graph_)) return Outcome::kUnlike;
  const ModelOptions& options = *context.options;
  const bool fits = program_.arena_bytes <= options.memory_limit.value_or(program_.arena_bytes);
  if (placed_ && fits) return Outcome::kResized;
  absl::StatusOr<std::vector<size_t>> rooms = PlaceAgain(program_, options, allowance);
  placed_ = rooms.ok();
  if (!placed_) return Outcome::kTooLarge;
  rooms_ = *std::move(rooms);
  return Outcome::kResized;
}

void Resizer::Touch(ValueId value) {
  for (int i = first_listener_[value]; i < first_listener_[value + 1]; ++i) {
    dirty_[listeners_[i]] = 1;
  }
}

bool Resizer::SetType(ValueId value, const TensorType& type) {
  std::optional<TensorType>& known = graph_.values[value].type;
  if (known == type) return true;
  if (!known || known->dtype != type.dtype || known->shape.size() != type.shape.size())
    return false;
  known = type;
  Touch(value);
  return true;
}

bool Resizer::SetConstant(ValueId value, Tensor tensor, Layout layout) {
  Tensor& known = graph_.values[value].constant;
  if (HaveSameContents(known, tensor)) return true;
  if (pinned_[value] || !SetType(value, {tensor.dtype(), tensor.shape(), layout})) {
    return false;
  }
  known = std::move(tensor);
  Touch(value);
  return true;
}

bool Resizer::Redo(const Task& task, const Context& context) {
  const Node& node = *task.node;
  absl::StatusOr<PreparedNode> prepared = PreparedNode::Make(graph_, node, context);
  if (!prepared.ok() || prepared->deferred) return false;
  if (task.folded) {
    if (!IsSmallEnoughForPlan(*prepared)) return false;
    absl::StatusOr<std::vector<Tensor>> results = context.planner->Evaluate(graph_, node, context);
    for (size_t i = 0; results.ok() && i < node.outputs.size(); ++i) {
      const ValueId value = node.outputs[i];
      if (value != kNoValue && !SetConstant(value, std::move((*results)[i]), node.layout)) {
        return false;
      }
    }
    return results.ok();
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const ValueId value = node.outputs[i];
    const PreparedOutput& output = prepared->outputs[i];
    if (value == kNoValue || !graph_.values[value].type) continue;
    const bool holds = !task.defines ? graph_.values[value].type == output.type
                       : output.constant && node.after.empty()
                           ? SetConstant(value, output.constant, node.layout)
                           : !output.bounded && SetType(value, *output.type);
    if (!holds) return false;
  }
  if (task.instruction == nullptr) return true;
  if (prepared->outputs.size() != task.instruction->outputs.size()) return false;
  Update(*task.instruction, *std::move(prepared));
  return true;
}

void Resizer::Update(Instruction& instruction, PreparedNode prepared) {
  Instruction next = MakeInstruction(graph_, *instruction.node, std::move(prepared));
  placed_ = placed_ && next.join_offsets == instruction.join_offsets &&
            Fit(instruction.scratch_home, instruction.scratch_bytes, next.scratch_bytes);
  for (size_t i = 0; i < next.outputs.size(); ++i) {
    placed_ = placed_ && KeepsPlace(instruction, next, i);
    Result& result = instruction.outputs[i];
    Result& made = next.outputs[i];
    result.type = std::move(made.type);
    result.bounded = made.bounded;
    result.constant = std::move(made.constant);
    result.view_of = made.view_of;
    result.view_offset = made.view_offset;
    if (!placed_) result.refusals = std::move(made.refusals);
  }
  instruction.kernel = std::move(next.kernel);
  instruction.join_offsets = std::move(next.join_offsets);
  instruction.scratch_bytes = next.scratch_bytes;
  instruction.bodies = std::move(next.bodies);
}

// Whether the sharing that was decided for an output of `old` is right for that of `next`.
bool Resizer::KeepsPlace(const Instruction& old, const Instruction& next, size_t output) {
  const Result& was = old.outputs[output];
  const Result& is = next.outputs[output];
  const size_t bytes = BytesOfResult(is);
  const auto input_type = [&](int input) -> const TensorType& {
    return *graph_.values[old.inputs[input].value].type;
  };
  if (was.view_of != is.view_of || !was.constant != !is.constant ||
      (BytesOfResult(was) == 0) != (bytes == 0) ||
      !std::ranges::equal(was.refusals, is.refusals, {}, &Refusal::input, &Refusal::input)) {
    return false;
  }
  if (was.home.region < 0) return true;  // It is not made, or is a view of what is read-only.
  if (program_.regions[was.home.region].scope) {
    return bytes == BytesOfResult(was) && is.view_offset == was.view_offset;
  }
  if (was.home.allocated) return Fit(was.home, BytesOfResult(was), bytes);
  // Without a scope, it shares all of an input's bytes.
  if (is.view_of >= 0) return bytes == input_type(is.view_of).bytes();
  return was.forward_from >= 0 &&
         WhyTypesCannotForward(input_type(was.forward_from), *is.type) == Reason::kNone;
}

// Gives a lone tensor another size, if its region has the room.
bool Resizer::Fit(const Home& home, size_t before, size_t bytes) {
  if (bytes == before) return true;
  if (before == 0 || bytes == 0) return false;
  Region& region = program_.regions[home.region];
  region.bytes = bytes;
  return region.place != Place::kArena || bytes <= rooms_[home.region];
}

void Resizer::Count(PlanBytes& bytes) const {
  for (const Node& node : removed_nodes_) bytes.Add(node);
  bytes.AddBlockOf(removed_nodes_.size() * sizeof(Node));
  bytes.AddBlock(tasks_);
  bytes.AddBlock(first_listener_);
  bytes.AddBlock(listeners_);
  bytes.AddBlockOf(facts_.bytes());
  bytes.AddBlock(rooms_);
}

}  // namespace aliquot::internal
