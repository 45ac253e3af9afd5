#include "runtime/execute/step.h"

#include <omp.h>

#include <cstring>

#include "runtime/compile/instruction.h"

namespace aliquot::internal {

ThreadCount::ThreadCount(int threads) : before_(omp_get_max_threads()) {
  omp_set_num_threads(threads);
}

ThreadCount::~ThreadCount() { omp_set_num_threads(before_); }

absl::StatusOr<StepResult> Step::Run(const Program& program, const ModelOptions& options,
                                     std::span<const Tensor* const> feeds, const RunOptions& run,
                                     Resources resources) {
  Step step(program.graph, options, program.slot_count);
  step.program_ = &program;
  step.run_ = &run;
  step.ledger_ = std::make_shared<Ledger>();
  step.events_ = run.events;
  step.resources_ = std::move(resources);
  step.output_storages_.resize(program.outputs.size());
  step.scope_backings_.resize(program.regions.size());
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (program.input_slots[i] >= 0) step.slots_[program.input_slots[i]] = *feeds[i];
  }
  if (run.events != nullptr) {
    run.events->Record(step.NewEvent(EventKind::kStepBegin));
    step.Enter(nullptr);
  }
  const StoragePin& arena = step.resources_.arena;
  if (arena) arena->Observe(step.ledger_, Place::kArena);

  absl::StatusOr<std::vector<Tensor>> outputs =
      Catching([&]() -> absl::StatusOr<std::vector<Tensor>> {
        ALIQUOT_RETURN_IF_ERROR(step.RunInstructions());
        return step.HandOverOutputs();
      });

  step.slots_.clear();
  step.scratch_.Reset();
  if (step.scopes_) step.resources_.manager->Cleanup(step.resources_.id);
  for (const StoragePin& storage : step.output_storages_) {
    if (storage) storage->Observe(nullptr, Place::kHeap);
  }
  if (arena) arena->Observe(nullptr, Place::kArena);
  if (run.events != nullptr) {
    step.ledger_->Report(nullptr, {});
    run.events->Record(step.NewEvent(EventKind::kStepEnd));
  }
  if (!outputs.ok()) return outputs.status();

  const Ledger::Counts counts = step.ledger_->counts();
  step.stats_.arena_bytes = program.arena_bytes;
  step.stats_.live_bytes = counts.peak_live;
  step.stats_.unplanned_bytes = counts.peak_unplanned;
  return StepResult{*std::move(outputs), step.stats_};
}

absl::StatusOr<std::vector<Tensor>> Step::Evaluate(const Graph& graph, const Node& node,
                                                   int threads) {
  const ModelOptions options{.threads = threads};
  Step step(graph, options, node.outputs.size());
  Instruction instruction = MakeInstruction(graph, node, {.op = FindOp(node.op), .deferred = true});
  for (Operand& input : instruction.inputs) input.outside_plan = true;
  for (int i = 0; i < std::ssize(instruction.outputs); ++i) instruction.outputs[i].slot = i;
  ALIQUOT_RETURN_IF_ERROR(step.ExecuteDeferred(instruction));
  return std::move(step.slots_);
}

absl::Status Step::RunInstructions() {
  for (const Instruction& instruction : program_->instructions) {
    current_ = &instruction;
    if (events_ != nullptr) Enter(&instruction);
    absl::Status status =
        instruction.deferred ? ExecuteDeferred(instruction) : Execute(instruction);
    if (events_ != nullptr) Leave(instruction);
    if (!status.ok()) [[unlikely]] {
      current_ = nullptr;
      if (events_ != nullptr) Enter(nullptr);
      return status;
    }
    for (const int slot : instruction.dead_slots) slots_[slot].Reset();
  }
  current_ = nullptr;
  if (events_ != nullptr) Enter(nullptr);
  return absl::OkStatus();
}

absl::Status Step::Execute(const Instruction& instruction) {
  absl::Status status = Catching([&]() -> absl::Status {
    for (const Result& result : instruction.outputs) {
      if (result.constant) {
        slots_[result.slot] = result.constant;
      } else if (result.view_of >= 0) {
        ALIQUOT_RETURN_IF_ERROR(MakeView(instruction, result));
      } else if (instruction.join_offsets) {
        ALIQUOT_RETURN_IF_ERROR(MakeJoin(instruction, result));
      }
    }
    if (instruction.scratch_bytes > 0) {
      const Shape size = {static_cast<int64_t>(instruction.scratch_bytes)};
      ALIQUOT_ASSIGN_OR_RETURN(scratch_,
                               Allocate(instruction.scratch_home, DType::kUint8, size, kNoValue));
    }
    if (instruction.kernel) {
      KernelContext context(*this, instruction);
      ALIQUOT_RETURN_IF_ERROR(instruction.kernel(context));
      stats_.collectives += instruction.op->has_side_effects ? 1 : 0;
    }
    scratch_.Reset();
    for (const Result& result : instruction.outputs) {
      if (result.value == kNoValue) continue;
      const Tensor& made = slots_[result.slot];
      if (!made && result.type->bytes() == 0) ALIQUOT_RETURN_IF_ERROR(Allocate(result));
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
  ALIQUOT_ASSIGN_OR_RETURN(PreparedNode prepared, PreparedNode::Make(*deferred.node, known_types,
                                                                     values, options_.threads));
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

absl::Status Step::MakeView(const Instruction& instruction, const Result& result) {
  const Operand& source = instruction.inputs[result.view_of];
  const size_t bytes = result.type->bytes();
  if (bytes == 0) return Allocate(result);
  if (result.copied == Reason::kNone) {
    slots_[result.slot] = Storage::View(Read(source), result.view_offset, result.type->shape);
    if (events_ != nullptr) RecordSharing(EventKind::kSlice, result, &source);
    return absl::OkStatus();
  }
  ALIQUOT_RETURN_IF_ERROR(Allocate(result));
  std::memcpy(slots_[result.slot].raw(), Read(source).raw() + result.view_offset, bytes);
  CountCopy(instruction, source, result, bytes, result.copied);
  return absl::OkStatus();
}

absl::Status Step::MakeJoin(const Instruction& instruction, const Result& result) {
  const TensorType& type = *result.type;
  const std::vector<size_t>& offsets = *instruction.join_offsets;
  absl::InlinedVector<const Tensor*, 32> parts;
  for (const Operand& part : instruction.inputs) parts.push_back(&Read(part));

  if (result.copied == Reason::kNone) {
    std::vector<Tensor> copies;  // Of the parts that were not born in their places.
    for (size_t i = 0; i < parts.size(); ++i) {
      const Operand& part = instruction.inputs[i];
      if (part.copied == Reason::kNone) continue;
      ALIQUOT_ASSIGN_OR_RETURN(
          Tensor copy, Allocate(part.copy_home, type.dtype, parts[i]->shape(), result.value));
      std::memcpy(copy.raw(), parts[i]->raw(), copy.bytes());
      CountCopy(instruction, part, result, copy.bytes(), part.copied);
      copies.reserve(parts.size());
      parts[i] = &copies.emplace_back(std::move(copy));
    }
    slots_[result.slot] = Storage::Join(parts, offsets, type.dtype, type.shape);
    if (slots_[result.slot]) {
      if (events_ != nullptr) RecordSharing(EventKind::kJoin, result, nullptr);
      return absl::OkStatus();
    }
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = &Read(instruction.inputs[i]);
  }

  // By plan, or because a part is not where the plan has it.
  const bool planned = result.copied != Reason::kNone;
  ALIQUOT_RETURN_IF_ERROR(Allocate(result));
  CopyParts(parts, offsets, slots_[result.slot]);
  for (const Operand& part : instruction.inputs) {
    CountCopy(instruction, part, result, Read(part).bytes(),
              planned ? part.copied : Reason::kPlacedElsewhere);
  }
  return absl::OkStatus();
}

Reason Step::Forward(const Instruction& instruction, const Result& result, int input) {
  const Operand& source = instruction.inputs[input];
  const Reason reason = Read(source).WhyNotExclusive();
  if (reason == Reason::kNone) {
    slots_[result.slot] = Storage::View(Read(source), 0, result.type->shape);
    ++stats_.forwarded;
  }
  if (events_ != nullptr) {
    RecordSharing(reason == Reason::kNone ? EventKind::kForward : EventKind::kForwardRefused,
                  result, &source, reason);
  }
  return reason;
}

void Step::CountCopy(const Instruction& instruction, const Operand& from, const Result& to,
                     size_t bytes, Reason reason) {
  if (bytes == 0) return;
  if (instruction.op->views != Views::kRelabels) stats_.copied_bytes += bytes;
  if (events_ != nullptr) RecordSharing(EventKind::kCopy, to, &from, reason, bytes);
}

}  // namespace aliquot::internal
