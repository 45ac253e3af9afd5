#include "runtime/model/run_step.h"

#include <absl/cleanup/cleanup.h>

#include "kernels/threads.h"
#include "runtime/execute/step.h"
#include "runtime/model/model_state.h"
#include "runtime/model/one_step_sink.h"
#include "runtime/model/resident.h"

namespace aliquot::internal {
namespace {

// `stage` gets the figures of the stages before it.
void AddEarlierStages(const StepStats& earlier, StepStats& stage) {
  stage.arena_bytes = std::max(stage.arena_bytes, earlier.arena_bytes);
  stage.unplanned_bytes = std::max(stage.unplanned_bytes, earlier.unplanned_bytes);
  stage.live_bytes = std::max(stage.live_bytes, earlier.live_bytes);
  stage.copied_bytes += earlier.copied_bytes;
  stage.forwarded += earlier.forwarded;
  stage.collectives += earlier.collectives;
}

class StepRunner {
 public:
  StepRunner(ModelState& model, const StepRequest& request)
      : model_(model), request_(request), context_(model.ContextFor(request.run.stop)) {
    context_.state = request.state;
    if (request.run.events == nullptr) return;
    context_.stop = sink_.emplace(*request.run.events, request.run.stop).stop_token();
  }

  absl::StatusOr<StepResult> Run() && {
    const ThreadCount threads(model_.options.threads);
    absl::StatusOr<StepResult> result = Catching([&] { return RunWholeOrInStages(); });
    if (sink_) ALIQUOT_RETURN_IF_ERROR(sink_->Finish());
    if (result.ok() || absl::IsResourceExhausted(result.status())) {
      ALIQUOT_RETURN_IF_ERROR(claim_.Finish());
    }
    if (!result.ok()) return result;
    StepStats& stats = result->stats;
    stats.plan_ms = plan_ms_;
    stats.cache_bytes = model_.plans.bytes();
    stats.weight_bytes = model_.weight_bytes;
    stats.mapped_bytes = model_.mapped_bytes;
    stats.narrowed_bytes = model_.narrowed_bytes;
    if (request_.run.measure_process) stats.resident_bytes = PeakResidentBytes();
    return result;
  }

 private:
  using Operands = std::span<const Tensor* const>;

  absl::StatusOr<StepResult> RunWholeOrInStages() {
    ALIQUOT_RETURN_IF_ERROR(context_.CheckStop());
    Stages& stages = request_.stages;
    if (!stages.are_needed) {
      ALIQUOT_ASSIGN_OR_RETURN(const Planned whole, Plan(stages.graph(), request_.feeds, nullptr));
      if (!whole.needs_stages) return RunProgram(whole, request_.feeds, nullptr);
    }
    if (!stages.are_needed.exchange(true)) model_.plans.Shrink(0);
    return RunInStages();
  }

  absl::StatusOr<StepResult> RunInStages() {
    const Graph& graph = request_.stages.graph();
    claim_.BeOpenEnded();
    Stages::Tensors tensors;
    for (size_t i = 0; i < request_.feeds.size(); ++i) {
      if (request_.feeds[i] != nullptr) tensors[graph.inputs[i].value] = request_.feeds[i];
    }
    std::map<ValueId, Tensor> carried;
    StepStats earlier;
    for (const Stage* stage = nullptr;;) {
      ALIQUOT_ASSIGN_OR_RETURN(stage, request_.stages.After(stage, tensors, context_));
      std::vector<const Tensor*> feeds;
      feeds.reserve(stage->inputs.size());
      for (const ValueId value : stage->inputs) feeds.push_back(tensors.at(value));
      ALIQUOT_ASSIGN_OR_RETURN(const Planned planned, Plan(stage->graph, feeds, stage));
      ALIQUOT_ASSIGN_OR_RETURN(StepResult result, RunProgram(planned, feeds, stage));

      for (size_t i = 0; i < stage->outputs.size(); ++i) {
        const ValueId value = stage->outputs[i];
        const Tensor* tensor = tensors[value] = &(carried[value] = std::move(result.outputs[i]));
        carried_bytes_ += tensor->bytes();
        if (sink_) sink_->Carry(value, graph.values[value].name, *tensor);
      }
      result.stats.unplanned_bytes += carried_bytes_;
      result.stats.live_bytes += carried_bytes_;
      // Only running it has told the sizes of some of its outputs.
      const Need need = {result.stats.arena_bytes + result.stats.unplanned_bytes,
                         planned.program->plan_bytes};
      ALIQUOT_RETURN_IF_ERROR(claim_.Require(need, [&] {
        return Text("Of the step's, ", carried_bytes_,
                    " bytes are outside the arena, because shapes depend on values");
      }));
      AddEarlierStages(earlier, result.stats);
      if (stage->is_last()) return result;
      earlier = result.stats;
      for (const ValueId value : stage->spent) {
        if (sink_) sink_->Drop(value);
        tensors.erase(value);
        if (const auto spent = carried.extract(value)) carried_bytes_ -= spent.mapped().bytes();
      }
    }
  }

  static bool IsLast(const Stage* stage) { return stage == nullptr || stage->is_last(); }

  // Without the arena. What a stage hands on counts, unlike the caller's outputs.
  Need NeedOf(const Program& program, const Stage* stage) const {
    return {carried_bytes_ + (IsLast(stage) ? 0 : program.output_bytes), program.plan_bytes};
  }

  // `stage` is null for the whole graph.
  absl::StatusOr<Planned> Plan(const Graph& graph, Operands feeds, const Stage* stage) {
    const auto room = [&] {
      Room left = claim_.RoomBeside({carried_bytes_});
      left.holds_outputs = !IsLast(stage);
      return left;
    };
    for (;;) {
      const PlanRequest request{graph, room(), model_.arenas.largest_bytes(), stage == nullptr};
      ALIQUOT_ASSIGN_OR_RETURN(Planned planned, model_.plans.For(request, feeds, context_));
      plan_ms_ += planned.milliseconds;
      if (!claim_.is_limited() || planned.needs_stages) return planned;
      const Program& program = *planned.program;
      if (program.is_open) claim_.BeOpenEnded();
      if (IsLast(stage)) claim_.ExpectState(request_.placer.StateGrowth(program));
      Need need = NeedOf(program, stage);
      need.tensors += program.arena_bytes;
      ALIQUOT_RETURN_IF_ERROR(claim_.AwaitTurn(need));
      // The room has changed if this step or another has grown a state.
      if (room().Holds(program) || room().total == request.room.total) return planned;
    }
  }

  absl::StatusOr<StepResult> RunProgram(const Planned& planned, Operands feeds,
                                        const Stage* stage) {
    const Program& program = *planned.program;
    Need need = NeedOf(program, stage);
    ALIQUOT_ASSIGN_OR_RETURN(StoragePin arena, claim_.TakeArena(program, need));
    const absl::Cleanup give_back = [&] { model_.arenas.GiveBack(std::move(arena)); };
    if (request_.visit != nullptr) {
      Context planned_in = context_;
      planned_in.plans_least = planned.is_least;
      ALIQUOT_RETURN_IF_ERROR((*request_.visit)(program, feeds, planned_in));
      if (IsLast(stage)) return StepResult();
    }
    RunOptions run{.events = sink_ ? &*sink_ : nullptr};
    if (sink_) sink_->BeginStage(IsLast(stage));
    if (IsLast(stage)) {
      ALIQUOT_ASSIGN_OR_RETURN(run.outputs, request_.placer.Place(program, stage == nullptr));
      claim_.ExpectState(0);
    }
    return Step::Run(
        program, context_, feeds, run,
        {model_.next_step++, arena, &model_.scopes, claim_.is_limited() ? &claim_ : nullptr, need});
  }

  ModelState& model_;
  const StepRequest& request_;
  Context context_;
  std::optional<OneStepSink> sink_;
  Ledger::Claim claim_{model_.ledger, context_};
  size_t carried_bytes_ = 0;  // From earlier stages.
  double plan_ms_ = 0;
};

}  // namespace

absl::StatusOr<StepResult> RunStep(ModelState& model, const StepRequest& request) {
  return StepRunner(model, request).Run();
}

}  // namespace aliquot::internal
