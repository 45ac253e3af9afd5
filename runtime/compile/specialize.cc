#include "runtime/compile/specialize.h"

#include <algorithm>

#include "runtime/compile/phases.h"
#include "runtime/compile/repeats.h"

namespace aliquot::internal {
namespace {

bool CanVary(const Graph& graph, std::span<const FeedForm> forms) {
  for (size_t i = 0; i < forms.size(); ++i) {
    const std::optional<Shape>& declared = graph.inputs[i].shape;
    const bool is_free = !declared || std::ranges::count(*declared, kAnyDim) > 0;
    if (forms[i].contents || (forms[i].shape && is_free)) return true;
  }
  return false;
}

absl::StatusOr<bool> IsSmallUncut(const Graph& graph, const ModelOptions& options, size_t bytes) {
  if (bytes == 0) return false;
  ALIQUOT_ASSIGN_OR_RETURN(
      const MemoryProfile profile,
      ProfileMemory(graph, options.threads, /*plan=*/options.memory_limit.has_value()));
  return std::cmp_less_equal(std::max(profile.peak_bytes, profile.arena_bytes), bytes);
}

}  // namespace

absl::Status ApplyForms(Graph& graph, std::span<const FeedForm> forms) {
  for (size_t i = 0; i < forms.size(); ++i) {
    if (!forms[i].shape) continue;
    GraphInput& input = graph.inputs[i];
    Value& value = graph.values[input.value];
    ALIQUOT_RETURN_IF_ERROR(
        Annotate(ByteSize(input.dtype, *forms[i].shape).status(), "the input '", value.name, "'"));
    value.type = TensorType{input.dtype, *forms[i].shape};
    if (!forms[i].contents) continue;
    value.constant = forms[i].contents;
    // An input that nothing reads takes its place.
    input.value = graph.AddValue(value.name);
    graph.values[input.value].type = TensorType{input.dtype, *forms[i].shape};
  }
  return absl::OkStatus();
}

absl::StatusOr<Specialization> Specialize(const Graph& source, std::span<const FeedForm> forms,
                                          const ModelOptions& options, const Allowance& allowance) {
  Graph graph = source;
  ALIQUOT_RETURN_IF_ERROR(ApplyForms(graph, forms));
  Journal journal;
  const bool passes_allow = PassesHoldForOtherSizes();
  Journal* kept = passes_allow && CanVary(source, forms) ? &journal : nullptr;
  const Journal::Scope scope(graph, kept);
  ALIQUOT_RETURN_IF_ERROR(Settle(graph, options.threads));
  for (const Phase phase : {Phase::kFuse, Phase::kLayout}) {
    ALIQUOT_RETURN_IF_ERROR(RunPhase(phase, graph, options));
  }
  Specialization made{.open_ends = FindOpenEnds(graph, options.threads)};
  ALIQUOT_ASSIGN_OR_RETURN(const bool is_small,
                           IsSmallUncut(graph, options, passes_allow ? allowance.uncut_bytes : 0));
  made.sought_cuts = !is_small;
  if (!is_small) {
    const auto sizes = [&] { return std::pair(graph.nodes.size(), graph.values.size()); };
    const auto uncut = sizes();
    ALIQUOT_RETURN_IF_ERROR(RunPhase(Phase::kCut, graph, options));
    if (sizes() != uncut) kept = nullptr;
  }
  // This plan gives way to ones that know those contents, which may well need less.
  ModelOptions limits = options;
  if (!made.open_ends.inputs.empty() || !made.open_ends.values.empty()) limits.memory_limit.reset();
  ALIQUOT_ASSIGN_OR_RETURN(made.program, Compile(std::move(graph), limits,
                                                 options.memory_limit ? 0 : allowance.free_bytes));
  made.program->source = &source;
  PlanBytes bytes(source);
  if (kept != nullptr) {
    DropRepeats(journal, made.program->graph, source);
    made.resizer = std::make_unique<Resizer>(*made.program, std::move(journal), source, forms);
    made.resizer->Count(bytes);
  }
  bytes.Add(*made.program);
  made.bytes = bytes.total();
  return made;
}

}  // namespace aliquot::internal
