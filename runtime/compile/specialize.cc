#include "runtime/compile/specialize.h"

#include <algorithm>

#include "runtime/compile/open_ends.h"
#include "runtime/compile/phases.h"
#include "runtime/compile/repeats.h"

namespace aliquot::internal {
namespace {

absl::StatusOr<bool> IsSmallUncut(const Graph& graph, const Context& context, size_t bytes) {
  if (bytes == 0) return false;
  ALIQUOT_ASSIGN_OR_RETURN(
      const MemoryProfile profile,
      ProfileMemory(graph, context, /*plan=*/context.options->memory_limit.has_value()));
  return std::cmp_less_equal(std::max(profile.peak_bytes, profile.arena_bytes), bytes);
}

size_t BytesKept(const Specialization& plan, const Graph& source) {
  PlanBytes bytes(source);
  if (plan.resizer) plan.resizer->Count(bytes);
  bytes.Add(*plan.program);
  return bytes.total();
}

}  // namespace

absl::Status ApplyForms(Graph& graph, std::span<const FeedForm> forms) {
  for (size_t i = 0; i < forms.size(); ++i) {
    const auto& [type, contents] = forms[i];
    if (!type) continue;
    GraphInput& input = graph.inputs[i];
    Value& value = graph.values[input.value];
    ALIQUOT_RETURN_IF_ERROR(
        Annotate(ByteSize(type->dtype, type->shape).status(), "the input '", value.name, "'"));
    value.type = type;
    if (!contents) continue;
    value.constant = contents;
    // An input that nothing reads takes its place.
    input.value = graph.AddValue(value.name);
    graph.values[input.value].type = type;
  }
  return absl::OkStatus();
}

absl::StatusOr<Specialization> Specialize(const Graph& source, std::span<const FeedForm> forms,
                                          const Context& context, const Allowance& allowance,
                                          bool may_vary) {
  Graph graph = source;
  ALIQUOT_RETURN_IF_ERROR(ApplyForms(graph, forms));
  Journal journal;
  Journal* const kept = may_vary ? &journal : nullptr;
  ALIQUOT_RETURN_IF_ERROR(Settle(graph, context, kept));
  for (const Phase phase : {Phase::kFuse, Phase::kLayout}) {
    ALIQUOT_RETURN_IF_ERROR(RunPhase(phase, graph, context, kept));
  }
  OpenEnds ends = FindOpenEnds(graph, context);
  Specialization made;
  ALIQUOT_ASSIGN_OR_RETURN(const bool is_small,
                           IsSmallUncut(graph, context, allowance.uncut_bytes));
  made.sought_cuts = !is_small;
  if (!is_small) ALIQUOT_RETURN_IF_ERROR(RunPhase(Phase::kCut, graph, context, kept));
  const size_t free_bytes = context.options->memory_limit ? 0 : allowance.free_bytes;
  ALIQUOT_ASSIGN_OR_RETURN(made.program, Compile(std::move(graph), context, free_bytes));
  made.program->awaited_inputs = std::move(ends.inputs);
  made.program->awaits_values = !ends.values.empty();
  if (may_vary && !journal.pins_all) {
    DropRepeats(journal, made.program->graph, source);
    made.resizer = std::make_unique<Resizer>(*made.program, std::move(journal), source);
  }
  made.bytes = BytesKept(made, source);
  return made;
}

absl::StatusOr<Specialization> CompileAsItIs(const Graph& source, const Context& context) {
  Specialization made;
  ALIQUOT_ASSIGN_OR_RETURN(made.program, Compile(source, context));
  made.bytes = BytesKept(made, source);
  return made;
}

void SumUp(Specialization& plan) {
  Program& program = *plan.program;
  program.output_bytes = 0;
  for (const ValueId output : program.graph.outputs) {
    if (const auto& type = program.graph.values[output].type) program.output_bytes += type->bytes();
  }
  program.plan_bytes = plan.bytes;
  program.is_open = false;
  for (const Instruction& instruction : program.instructions) {
    program.is_open |=
        instruction.deferred || (!instruction.node->bodies.empty() && instruction.bodies.empty());
    for (const auto& body : instruction.bodies) {
      program.plan_bytes += body->plan_bytes;
      program.is_open |= body->is_open;
    }
  }
}

}  // namespace aliquot::internal
