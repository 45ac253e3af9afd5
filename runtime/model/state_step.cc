// One step with a State.
#include <algorithm>
#include <cstring>

#include <absl/cleanup/cleanup.h>

#include "runtime/graph/prepare.h"
#include "runtime/model/state_contents.h"
#include "runtime/state/carried_state.h"

namespace aliquot::internal {
namespace {

// Makes the state live for the whole of a step, for a sink that is told only of that step.
class StateEvents final : public EventSink {
 public:
  StateEvents(EventSink* sink, const StateContents& state) : sink_(sink), state_(state) {}

  void Record(const Event& event) override {
    if (event.kind == EventKind::kStepEnd) {
      Tell({EventKind::kRelease, EventKind::kDrop}, event.step);
    }
    sink_->Record(event);
    if (event.kind == EventKind::kStepBegin) {
      Tell({EventKind::kHold, EventKind::kAllocate}, event.step);
    }
  }

 private:
  void Tell(std::initializer_list<EventKind> kinds, int64_t step) const {
    const std::vector<Carry>& carries = state_.shared.carries;
    for (int i = 0; i < std::ssize(state_.parts); ++i) {
      const auto tell = [&](const Tensor& held) {
        for (const EventKind kind : kinds) {
          sink_->Record({.kind = kind,
                         .step = step,
                         .tensor = state_.model.inputs[i].name,
                         .dtype = NameOf(held.dtype()),
                         .shape = held.shape(),
                         .address = held.raw(),
                         .bytes = held.bytes(),
                         .place = Place::kOutput});
        }
      };
      const StatePart& part = state_.parts[i];
      if (part.past) {
        for (const Past::Run& run : part.past->runs()) tell(run.rows);
        continue;
      }
      // What is updated in place is told of as an output.
      const auto carry = std::ranges::find(carries, i, &Carry::input);
      if (part.bytes() > 0 && (carry == carries.end() || carry->kind != Carry::kUpdated)) {
        tell(part.whole);
      }
    }
  }

  EventSink* sink_;
  const StateContents& state_;
};

std::vector<const Past*> PastsOf(const StateContents& state) {
  std::vector<const Past*> pasts;
  pasts.reserve(state.parts.size());
  for (const StatePart& part : state.parts) pasts.push_back(part.past ? &*part.past : nullptr);
  return pasts;
}

// Only Commit changes what the state holds, but for updates in place, which a failure undoes.
class StateStep final : public OutputPlacer {
 public:
  StateStep(StateContents& state, const Feeds& feeds, const RunOptions& options, bool opens)
      : state_(state),
        model_(state.model),
        graph_(opens ? state.shared.opening : state.shared),
        feeds_(feeds),
        options_(options),
        carried_(PastsOf(state)),
        tails_(graph_.carries.size()) {}

  absl::StatusOr<StepResult> Run(const StageVisitor* visit) && {
    // Unique among the steps that are running, and apart from the executor's.
    const int64_t id = -static_cast<int64_t>(reinterpret_cast<uintptr_t>(this) / 2);
    scopes_ = model_.scopes.GetContainer(id);
    const absl::Cleanup end_scopes = [&] { model_.scopes.Cleanup(id); };
    absl::StatusOr<StepResult> result = Catching([&] { return Try(visit); });
    inputs_.clear();
    if (!result.ok()) carried_.RollBack();
    if (result.ok() && visit == nullptr) Commit(*result);
    return result;
  }

  size_t StateGrowth(const Program& program) const override {
    size_t bytes = 0;
    for (const Carry& carry : graph_.carries) {
      const std::optional<TensorType>& type = TypeOf(program, carry);
      if (!type || carry.kind == Carry::kKept) continue;
      if (carry.kind == Carry::kGrows) {
        if (Continues(carry, *type).ok()) bytes += PartOf(carry).past->GrowthFor(type->shape[0]);
      } else if (!CanUpdate(carry, *type)) {
        bytes += type->bytes();
      }
    }
    return bytes;
  }

  absl::StatusOr<std::vector<Tensor>> Place(const Program& program, bool is_whole) override {
    std::vector<Tensor> buffers(program.outputs.size());
    for (size_t i = 0; i < options_.outputs.size(); ++i) {
      buffers[state_.shared.outputs[i]] = options_.outputs[i];
    }
    if (!options_.outputs.empty()) {
      ALIQUOT_RETURN_IF_ERROR(CheckOutputBuffers(program, buffers, feeds_));
    }
    for (const Carry& carry : graph_.carries) {
      const std::optional<TensorType>& type = TypeOf(program, carry);
      if (!type || carry.kind == Carry::kKept) continue;
      if (is_whole && CanUpdate(carry, *type)) {
        carried_.Watch(TailOf(carry).rows = PartOf(carry).whole);
      } else {
        ALIQUOT_RETURN_IF_ERROR(Reserve(carry, *type));
      }
      buffers[carry.output] = TailOf(carry).rows;
    }
    return buffers;
  }

 private:
  StatePart& PartOf(const Carry& carry) const { return state_.parts[carry.input]; }
  const Model::Input& InputOf(const Carry& carry) const { return model_.inputs[carry.input]; }
  Past::Run& TailOf(const Carry& carry) { return tails_[&carry - graph_.carries.data()]; }

  static const std::optional<TensorType>& TypeOf(const Program& program, const Carry& carry) {
    return program.graph.values[program.outputs[carry.output].value].type;
  }

  // Not if a clone shares the part.
  bool CanUpdate(const Carry& carry, const TensorType& type) const {
    const Tensor& whole = PartOf(carry).whole;
    return carry.kind == Carry::kUpdated && type == TensorType{whole.dtype(), whole.shape()} &&
           is_exclusive_[carry.input];
  }

  absl::StatusOr<StepResult> Try(const StageVisitor* visit) {
    const size_t outputs = state_.shared.outputs.size();
    if (!options_.outputs.empty() && options_.outputs.size() != outputs) {
      return Invalid("with a state the model has ", outputs, " outputs, but was given ",
                     options_.outputs.size(), " buffers");
    }
    std::vector<bool> held;
    inputs_.reserve(state_.parts.size());
    for (const StatePart& part : state_.parts) {
      held.push_back(part.is_set());
      is_exclusive_.push_back(part.whole.bytes() > 0 && part.whole.IsExclusive());
      inputs_.push_back(FeedOf(part));
    }
    for (const Carry& carry : graph_.carries) held[carry.input] = true;
    ALIQUOT_ASSIGN_OR_RETURN(std::vector<const Tensor*> operands, model_.MatchFeeds(feeds_, held));
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i]) operands[i] = &inputs_[i];
    }
    StateEvents events(options_.events, state_);
    const RunOptions run{.events = options_.events != nullptr ? &events : nullptr,
                         .stop = options_.stop,
                         .measure_process = options_.measure_process};
    ALIQUOT_ASSIGN_OR_RETURN(
        StepResult result,
        RunStep(model_, {model_.StagesOf(graph_.graph), operands, run, *this, &carried_, visit}));
    for (const Carry& carry : graph_.carries) {
      if (visit == nullptr) ALIQUOT_RETURN_IF_ERROR(Accept(carry, result.outputs));
    }
    return result;
  }

  absl::Status Continues(const Carry& carry, const TensorType& type) const {
    const Past& past = *PartOf(carry).past;
    if (type.dtype == past.dtype() && !type.shape.empty() &&
        std::ranges::equal(std::span(type.shape).subspan(1), std::span(past.shape()).subspan(1))) {
      return absl::OkStatus();
    }
    const Ints order = InverseOrder(carry.order);
    return Invalid("the state holds ", past.dtype(), Reordered(past.shape(), order), " for '",
                   InputOf(carry).name, "', to which the step would add ", type.dtype,
                   Reordered(type.shape, order));
  }

  // Takes the memory for an output that the state will keep.
  absl::Status Reserve(const Carry& carry, const TensorType& type) {
    if (carry.kind != Carry::kGrows) {
      ALIQUOT_ASSIGN_OR_RETURN(TailOf(carry).rows,
                               Tensor::Allocate(type.dtype, type.shape, *state_.allocator));
      return absl::OkStatus();
    }
    ALIQUOT_RETURN_IF_ERROR(Continues(carry, type));
    ALIQUOT_ASSIGN_OR_RETURN(TailOf(carry),
                             PartOf(carry).past->Reserve(type.shape[0], *state_.allocator, *scopes_,
                                                         int64_t{2} * carry.input));
    return absl::OkStatus();
  }

  absl::Status Accept(const Carry& carry, const std::vector<Tensor>& outputs) {
    const Tensor& output = outputs[carry.output];
    const Model::Input& input = InputOf(carry);
    if (carry.kind == Carry::kKept) return absl::OkStatus();
    if (carry.kind != Carry::kGrows) {
      const Shape shape = Reordered(output.shape(), InverseOrder(carry.order));
      if (!FitsInput(input, output.dtype(), shape)) {
        return CannotCarry(model_.output_names[carry.output], {output.dtype(), shape}, input);
      }
    } else if (carry.starts_output >= 0) {
      const int64_t rows = PartOf(carry).past->rows();
      for (const int64_t start : outputs[carry.starts_output].values<int64_t>()) {
        if (start == rows) continue;
        return Invalid("the mask has a sequence go on at position ", start, ", but '", input.name,
                       "' has ", rows, ": in a state, GroupQueryAttention takes no padding");
      }
    }
    if (TailOf(carry).rows) return absl::OkStatus();
    // Its shape depended on values.
    ALIQUOT_RETURN_IF_ERROR(state_.MakeRoom(output.bytes()));
    ALIQUOT_RETURN_IF_ERROR(Reserve(carry, {output.dtype(), output.shape()}));
    std::copy_n(output.raw(), output.bytes(), TailOf(carry).rows.raw());
    return absl::OkStatus();
  }

  void Commit(StepResult& result) {
    std::vector<Tensor> all = std::exchange(result.outputs, {});
    for (const Carry& carry : graph_.carries) {
      StatePart& part = PartOf(carry);
      all[carry.output].Reset();
      if (carry.kind == Carry::kKept) continue;
      if (carry.kind != Carry::kGrows) {
        part.whole = std::move(TailOf(carry).rows);
        continue;
      }
      part.past->Append(std::move(TailOf(carry)));
      if (carry.shape_output < 0) continue;
      const int64_t kept = all[carry.shape_output].data<int64_t>()[carry.order[0]];
      part.past->Keep(part.past->rows() - kept, part.past->rows(), *state_.allocator);
    }
    result.outputs.reserve(state_.shared.outputs.size());
    for (const int index : state_.shared.outputs) result.outputs.push_back(std::move(all[index]));
    result.stats.state_bytes = state_.Bytes();
  }

  StateContents& state_;
  ModelState& model_;
  const CarryingGraph& graph_;
  const Feeds& feeds_;
  const RunOptions& options_;
  CarriedState carried_;
  std::vector<Tensor> inputs_;  // By input, as is the next.
  std::vector<bool> is_exclusive_;
  std::vector<Past::Run> tails_;  // For each carry, where its output goes.
  std::shared_ptr<ScopedAllocatorContainer> scopes_;
};

}  // namespace

absl::StatusOr<StepResult> StateContents::Run(const Feeds& given, const RunOptions& options,
                                              const StageVisitor* visit) {
  return Catching([&]() -> absl::StatusOr<StepResult> {
    std::optional<Feeds> switched;
    bool opens = false;
    if (shared.switch_input >= 0) {
      ALIQUOT_ASSIGN_OR_RETURN(const Tensor choice, SwitchValue(given));
      opens = !*choice.data<bool>();
      if (!parts[shared.switch_input].is_set()) {
        switched.emplace(given)[model.inputs[shared.switch_input].name] = choice;
      }
    }
    const Feeds& feeds = switched ? *switched : given;
    if (!opens) ALIQUOT_RETURN_IF_ERROR(CheckFit(feeds));
    const auto is_set = [&](const Carry& carry) { return parts[carry.input].is_set(); };
    std::optional<StateContents> started;
    if (opens || !has_run || !std::ranges::all_of(shared.carries, is_set)) {
      ALIQUOT_ASSIGN_OR_RETURN(std::vector<StatePart> first, Start(feeds, opens));
      started.emplace(StateContents{model, shared, allocator, std::move(first)});
    }
    ALIQUOT_ASSIGN_OR_RETURN(
        StepResult result, StateStep(started ? *started : *this, feeds, options, opens).Run(visit));
    if (visit != nullptr) return result;
    if (started) parts = std::move(started->parts);
    has_run = !opens;
    batch = BatchOf(model.inputs, given);
    return result;
  });
}

}  // namespace aliquot::internal
