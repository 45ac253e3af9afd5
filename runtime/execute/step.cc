#include "runtime/execute/step.h"

#include <map>

#include "runtime/compile/compile.h"
#include "runtime/compile/instruction.h"

namespace aliquot::internal {

Step::Step(const Graph& graph, const Program& program, const Context& context,
           const RunOptions& run, Resources resources, std::shared_ptr<StepUsage> usage)
    : graph_(graph),
      program_(program),
      context_(context),
      options_(*context.options),
      usage_(std::move(usage)),
      events_(run.events != nullptr
                  ? std::make_unique<StepEvents>(*run.events, graph, resources.id, *usage_)
                  : nullptr),
      memory_(program, options_, run.outputs, std::move(resources), usage_, events_.get(),
              [this](size_t bytes, ValueId value) { return DescribeLive(bytes, value); }),
      slots_(program.slot_count) {}

absl::StatusOr<StepResult> Step::Run(const Program& program, const Context& context,
                                     std::span<const Tensor* const> feeds, const RunOptions& run,
                                     Resources resources) {
  ALIQUOT_RETURN_IF_ERROR(context.CheckStop());
  Step step(program.graph, program, context, run, std::move(resources),
            std::make_shared<StepUsage>());
  return Catching([&]() -> absl::StatusOr<StepResult> {
    ALIQUOT_RETURN_IF_ERROR(step.Feed(feeds));
    ALIQUOT_RETURN_IF_ERROR(step.RunInstructions());
    absl::InlinedVector<const Tensor*, 8> made;
    for (const Operand& output : program.outputs) made.push_back(&step.Read(output));
    ALIQUOT_ASSIGN_OR_RETURN(std::vector<Tensor> outputs, step.memory_.HandOver(made, step.stats_));
    const StepUsage::Counts counts = step.usage_->counts();
    step.stats_.arena_bytes = program.arena_bytes;
    step.stats_.live_bytes = counts.peak_live;
    step.stats_.unplanned_bytes = counts.peak_unplanned;
    return StepResult{std::move(outputs), step.stats_};
  });
}

Room Step::RoomFor(const KernelContext& kernel) {
  const StepMemory& memory = kernel.step_.memory_;
  Room room = memory.budget() != nullptr ? memory.budget()->RoomBeside(memory.held()) : Room();
  room.holds_outputs = true;
  return room;
}

absl::StatusOr<std::vector<Tensor>> Step::RunNested(KernelContext& context, const Program& body,
                                                    std::span<const Tensor* const> feeds,
                                                    std::vector<Tensor> buffers, bool in_scratch) {
  Step& outer = context.step_;
  Tensor arena = outer.scratch_;
  const size_t plan_bytes = in_scratch ? 0 : body.plan_bytes;
  if (!in_scratch) {
    ALIQUOT_RETURN_IF_ERROR(outer.memory_.Require({body.arena_bytes, plan_bytes}, kNoValue));
    ALIQUOT_ASSIGN_OR_RETURN(
        arena, AllocateUnplanned(context, DType::kUint8, {static_cast<int64_t>(body.arena_bytes)}));
  }
  Resources resources{.budget = outer.memory_.budget()};
  if (resources.budget != nullptr) resources.held = outer.memory_.held();
  resources.held.plans += plan_bytes;
  if (body.arena_bytes > 0) resources.arena = Storage::Adopt(arena);
  ALIQUOT_ASSIGN_OR_RETURN(
      StepResult result,
      Run(body, outer.context_, feeds, {.outputs = std::move(buffers)}, std::move(resources)));
  outer.copied_in_bodies_ += result.stats.copied_bytes;
  outer.stats_.forwarded += result.stats.forwarded;
  outer.stats_.collectives += result.stats.collectives;
  if (outer.usage_) outer.usage_->AddNestedPeak(result.stats.unplanned_bytes);
  return std::move(result.outputs);
}

absl::StatusOr<Tensor> Step::AllocateUnplanned(KernelContext& context, DType dtype,
                                               const Shape& shape) {
  ALIQUOT_RETURN_IF_ERROR(ByteSize(dtype, shape).status());
  return context.step_.memory_.Allocate({}, dtype, shape, kNoValue);
}

Tensor Step::ScratchTensor(KernelContext& context, size_t offset, const TensorType& type) {
  if (type.bytes() == 0) return Storage::EmptyTensor(type.dtype, type.shape);
  return Storage::BorrowTensor(type.dtype, type.shape, type.bytes(),
                               context.scratch().data() + offset, nullptr);
}

absl::StatusOr<std::vector<Tensor>> Step::Evaluate(const Graph& graph, const Node& node,
                                                   Context context) {
  const ModelOptions options{.threads = context.options->threads, .allocator = context.folded};
  context.options = &options;
  const Program nothing{.slot_count = static_cast<int>(node.outputs.size())};
  Step step(graph, nothing, context, {}, {}, nullptr);
  Instruction instruction = MakeInstruction(graph, node, {.op = FindOp(node.op), .deferred = true});
  for (Operand& input : instruction.inputs) input.outside_plan = true;
  for (int i = 0; i < std::ssize(instruction.outputs); ++i) instruction.outputs[i].slot = i;
  ALIQUOT_RETURN_IF_ERROR(step.ExecuteDeferred(instruction));
  std::vector<Tensor> outputs;
  outputs.reserve(step.slots_.size());
  for (Slot& slot : step.slots_) outputs.push_back(std::move(slot.tensor));
  return outputs;
}

absl::Status Step::Feed(std::span<const Tensor* const> feeds) {
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (program_.input_slots[i] < 0) continue;
    const Value& input = graph_.values[graph_.inputs[i].value];
    if (input.type &&
        (input.type->dtype != feeds[i]->dtype() || input.type->shape != feeds[i]->shape())) {
      return absl::InternalError(Text("'", input.name, "' was planned for ", *input.type,
                                      ", but is fed ", feeds[i]->dtype(), feeds[i]->shape()));
    }
    // Its giver may read it at any time.
    slots_[program_.input_slots[i]] = {*feeds[i], std::numeric_limits<int>::max()};
  }
  return absl::OkStatus();
}

absl::Status Step::RunInstructions() {
  absl::Status status;
  for (const Instruction& instruction : program_.instructions) {
    if (context_.stop.stop_requested()) [[unlikely]] {
      status = context_.CheckStop();
      break;
    }
    current_ = &instruction;
    if (events_) events_->Enter(instruction.node);
    status = instruction.deferred ? ExecuteDeferred(instruction) : Execute(instruction);
    if (events_) {
      for (int i = 0; i < std::ssize(instruction.outputs); ++i) {
        const Result& result = instruction.outputs[i];
        if (result.value != kNoValue && Made(result))
          events_->Produced(i, {result.value, Made(result)});
      }
      events_->Leave();
    }
    if (!status.ok()) [[unlikely]]
      break;
    Retire(instruction);
  }
  if (events_) events_->Enter(nullptr);
  return status;
}

// Drops each tensor that has no read left.
inline void Step::Retire(const Instruction& instruction) {
  for (const Result& result : instruction.outputs) {
    slots_[result.slot].pending_reads = result.reads;
    if (result.reads == 0) Made(result).Reset();
  }
  for (const Operand& input : instruction.inputs) {
    if (input.constant == nullptr && --slots_[input.slot].pending_reads == 0)
      slots_[input.slot].tensor.Reset();
  }
}

void Step::FetchWeights(const Instruction& instruction) const {
  if (!instruction.node->bodies.empty()) return;
  for (int i = 0; i < std::ssize(instruction.inputs); ++i) {
    const Tensor& input = Read(instruction.inputs[i]);
    const bool is_viewed = std::ranges::count(instruction.outputs, i, &Result::view_of) > 0;
    if (!input || is_viewed || std::ranges::count(instruction.op->parted_inputs, i) > 0) continue;
    context_.window->Fetch({input.raw(), input.bytes()});
  }
}

absl::Status Step::Execute(const Instruction& instruction) {
  if (context_.window != nullptr) FetchWeights(instruction);
  absl::Status status = Catching([&]() -> absl::Status {
    for (const Result& result : instruction.outputs) {
      if (result.constant) {
        Made(result) = result.constant;
      } else if (result.view_of >= 0) {
        ALIQUOT_RETURN_IF_ERROR(MakeView(instruction, result));
      } else if (instruction.join_offsets && !instruction.kernel) {
        ALIQUOT_RETURN_IF_ERROR(MakeJoin(instruction, result));
      }
    }
    if (instruction.scratch_bytes > 0) {
      const Shape size = {static_cast<int64_t>(instruction.scratch_bytes)};
      ALIQUOT_ASSIGN_OR_RETURN(
          scratch_, memory_.Allocate(instruction.scratch_home, DType::kUint8, size, kNoValue));
    }
    if (instruction.kernel) {
      KernelContext context(*this, instruction);
      ALIQUOT_RETURN_IF_ERROR(instruction.kernel(context));
      if (copied_in_bodies_ > 0)
        context.RecordCopy(std::exchange(copied_in_bodies_, 0), Reason::kNotContiguous);
      stats_.collectives += instruction.op->has_side_effects ? 1 : 0;
    }
    scratch_.Reset();
    for (const Result& result : instruction.outputs) {
      if (result.value == kNoValue) continue;
      Tensor& made = Made(result);
      if (!made && result.type->bytes() == 0)
        made = Storage::EmptyTensor(result.type->dtype, result.type->shape);
      // Only running a body tells the type of some of its outputs.
      if (made && result.bounded && !instruction.node->bodies.empty()) continue;
      if (!made || made.dtype() != result.type->dtype ||
          (!result.bounded && made.shape() != result.type->shape)) {
        return absl::InternalError(
            Text("the kernel did not produce '", graph_.values[result.value].name, "' as stated"));
      }
    }
    return absl::OkStatus();
  });
  if (status.ok()) [[likely]] {
    return status;
  }
  return AtNode(status, *instruction.node);
}

absl::Status Step::ExecuteDeferred(const Instruction& deferred) {
  const size_t count = deferred.inputs.size();
  std::vector<TensorType> types(count);
  std::vector<const TensorType*> known_types(count);
  std::vector<const Tensor*> values(count);
  for (size_t i = 0; i < count; ++i) {
    const Tensor& input = Read(deferred.inputs[i]);
    if (!input) continue;
    types[i] = {input.dtype(), input.shape(), deferred.node->layout};
    known_types[i] = &types[i];
    values[i] = &input;
  }
  ALIQUOT_ASSIGN_OR_RETURN(PreparedNode prepared,
                           PreparedNode::Make(*deferred.node, known_types, values, context_));
  Instruction instruction = MakeInstruction(graph_, *deferred.node, std::move(prepared));
  instruction.inputs = deferred.inputs;
  // Outputs that the node leaves out get slots for now.
  const size_t slot_count = slots_.size();
  for (size_t i = 0; i < instruction.outputs.size(); ++i) {
    Result& result = instruction.outputs[i];
    if (i < deferred.outputs.size()) {
      result.slot = deferred.outputs[i].slot;
      result.is_graph_output = deferred.outputs[i].is_graph_output;
    } else {
      result.slot = static_cast<int>(slots_.size());
      slots_.emplace_back();
    }
  }
  ChooseDeferredSharing(instruction, types);
  absl::Status status = Execute(instruction);
  slots_.resize(slot_count);
  return status;
}

// The plan has counted on the lifetimes of its tensors, so only those outside it are shared.
void Step::ChooseDeferredSharing(Instruction& instruction,
                                 std::span<const TensorType> types) const {
  const Reason copied = options_.alias ? Reason::kShapeUnknown : Reason::kSwitchedOff;
  std::vector<bool> taken(types.size());
  for (Result& result : instruction.outputs) {
    if (instruction.join_offsets) {
      result.copied = copied;
      for (Operand& part : instruction.inputs) part.copied = copied;
    } else if (result.view_of >= 0) {
      if (!options_.alias || !instruction.inputs[result.view_of].outside_plan) {
        result.copied = copied;
      }
    }
    for (auto& [input, reason] : result.refusals) {
      const Operand& operand = instruction.inputs[input];
      const auto reads = std::ranges::count(instruction.inputs, operand.value, &Operand::value);
      reason = options_.forward ? WhyTypesCannotForward(types[input], *result.type)
                                : Reason::kSwitchedOff;
      if (reason != Reason::kNone) continue;
      reason = operand.constant != nullptr ? Reason::kReadOnly
               : !operand.last_use         ? Reason::kReadLater
               : !operand.outside_plan     ? Reason::kShapeUnknown
               : reads > 1 || taken[input] ? Reason::kGivenTwice
                                           : Read(operand).WhyNotExclusive();
      if (reason != Reason::kNone) continue;
      result.forward_from = input;
      taken[input] = true;
      break;
    }
  }
}

absl::StatusOr<Tensor> Step::Allocate(const Result& result) {
  return memory_.Allocate(result.home, result.type->dtype, result.type->shape, result.value,
                          result.is_graph_output ? Place::kOutput : Place::kHeap);
}

absl::Status Step::MakeView(const Instruction& instruction, const Result& result) {
  if (result.type->bytes() == 0) return absl::OkStatus();
  const Operand& source = instruction.inputs[result.view_of];
  const auto allocate = [&] { return Allocate(result); };
  OrElse or_else{result.copied == Reason::kNone, allocate};
  ALIQUOT_ASSIGN_OR_RETURN(
      Made(result),
      memory_.scopes().Split({Read(source), result.view_offset, result.type->shape}, or_else));
  if (or_else.copied) {
    CountCopy(instruction, source, result, result.type->bytes(), result.copied);
  } else if (events_) {
    RecordSharing(EventKind::kSlice, result, &source);
  }
  return absl::OkStatus();
}

absl::Status Step::MakeJoin(const Instruction& instruction, const Result& result) {
  const TensorType& type = *result.type;
  const bool may_share = result.copied == Reason::kNone;
  absl::InlinedVector<const Tensor*, 32> parts;
  std::vector<Tensor> moved;  // The parts that could not be born in their places, copied there.
  for (const Operand& part : instruction.inputs) {
    const Tensor& tensor = *parts.emplace_back(&Read(part));
    if (!may_share || part.copied == Reason::kNone) continue;
    const auto allocate = [&] {
      return memory_.Allocate(part.copy_home, type.dtype, tensor.shape(), result.value);
    };
    OrElse copy{/*may_share=*/false, allocate};
    moved.reserve(instruction.inputs.size());
    ALIQUOT_ASSIGN_OR_RETURN(moved.emplace_back(),
                             memory_.scopes().Split({tensor, 0, tensor.shape()}, copy));
    CountCopy(instruction, part, result, tensor.bytes(), part.copied);
    parts.back() = &moved.back();
  }
  const auto allocate = [&] { return Allocate(result); };
  OrElse or_else{may_share, allocate};
  ALIQUOT_ASSIGN_OR_RETURN(
      Made(result),
      memory_.scopes().Concat({parts, *instruction.join_offsets, type.dtype, type.shape}, or_else));
  if (or_else.copied) {
    for (const Operand& part : instruction.inputs) {
      CountCopy(instruction, part, result, Read(part).bytes(),
                may_share ? Reason::kPlacedElsewhere : part.copied);
    }
  } else if (events_) {
    RecordSharing(EventKind::kJoin, result, nullptr);
  }
  return absl::OkStatus();
}

// Trusts nothing that the plan has decided.
inline Reason Step::WhyNotOverwrite(const Operand& source, const Result& result) const {
  const Tensor& tensor = Read(source);
  if (tensor.dtype() != result.type->dtype) return Reason::kTypeDiffers;
  if (tensor.elements() != result.type->shape.elements()) return Reason::kSizeDiffers;
  if (source.constant != nullptr) return Reason::kReadOnly;
  return slots_[source.slot].pending_reads > 1 ? Reason::kReadLater : tensor.WhyNotExclusive();
}

Reason Step::Forward(const Instruction& instruction, const Result& result, int input) {
  const Operand& source = instruction.inputs[input];
  const bool declared = std::ranges::count(result.refusals, input, &Refusal::input) > 0;
  const Reason reason = declared ? WhyNotOverwrite(source, result) : Reason::kNotDeclared;
  if (reason == Reason::kNone) {
    Made(result) = Storage::Forward(Read(source), result.type->shape);
    ++stats_.forwarded;
  }
  if (events_) {
    RecordSharing(reason == Reason::kNone ? EventKind::kForward : EventKind::kForwardRefused,
                  result, &source, reason);
  }
  return reason;
}

void Step::CountCopy(const Instruction& instruction, const Operand& from, const Result& to,
                     size_t bytes, Reason reason) {
  if (bytes == 0) return;
  if (instruction.op->views != Views::kRelabels) stats_.copied_bytes += bytes;
  if (events_) RecordSharing(EventKind::kCopy, to, &from, reason, bytes);
}

void Step::RecordSharing(EventKind kind, const Result& result, const Operand* source, Reason reason,
                         std::optional<size_t> bytes) {
  std::optional<Named> named;
  if (source != nullptr) named.emplace(Named{source->value, Read(*source)});
  events_->Shared(kind, result, Made(result), named, reason, bytes);
}

std::string Step::DescribeLive(size_t bytes, ValueId value) const {
  const auto name_of = [&](ValueId id) { return id == kNoValue ? "" : graph_.values[id].name; };
  std::map<int, ValueId> value_in_slot;
  for (const Instruction* done = program_.instructions.data(); done != current_; ++done) {
    for (const Result& result : done->outputs) value_in_slot[result.slot] = result.value;
  }
  std::vector<std::pair<size_t, std::string>> holders = {{bytes, name_of(value)}};
  for (const auto& [slot, id] : value_in_slot) {
    if (slots_[slot].tensor) holders.emplace_back(slots_[slot].tensor.bytes(), name_of(id));
  }
  return DescribePeak(*current_->node, std::move(holders));
}

}  // namespace aliquot::internal
