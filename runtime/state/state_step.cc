// One step with a State.
#include <algorithm>
#include <cstring>

#include "runtime/graph/prepare.h"
#include "runtime/state/contents.h"
#include "runtime/state/undo_log.h"

namespace aliquot::internal {
namespace {

// Makes the state live for the whole of a step, for a sink that is told only of that step.
class StateEvents final : public EventSink {
 public:
  StateEvents(EventSink* sink, const StateContents& state, const StatePlan& plan)
      : sink_(sink), state_(state), plan_(plan) {}

  void Record(const Event& event) override {
    if (event.kind == EventKind::kStepEnd)
      Tell({EventKind::kRelease, EventKind::kDrop}, event.step);
    sink_->Record(event);
    if (event.kind == EventKind::kStepBegin) {
      Tell({EventKind::kHold, EventKind::kAllocate}, event.step);
    }
  }

 private:
  void Tell(std::initializer_list<EventKind> kinds, int64_t step) const {
    const std::vector<Carry>& carries = state_.shared.carries;
    for (int i = 0; i < std::ssize(plan_.inputs); ++i) {
      const Tensor& held = plan_.inputs[i];
      if (!state_.parts[i].tensor() || held.bytes() == 0) continue;
      // What is updated in place is told of as an output.
      const auto carry = std::ranges::find(carries, i, &Carry::input);
      if (carry != carries.end() && carry->kind == Carry::kUpdated) continue;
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
    }
  }

  EventSink* sink_;
  const StateContents& state_;
  const StatePlan& plan_;
};

// Everything that can fail comes before Commit, and RollBack undoes it.
class StateStep {
 public:
  StateStep(StateContents& state, StatePlan plan)
      : state_(state),
        shared_(state.shared),
        carries_(plan.opens ? shared_.opening.carries : shared_.carries),
        model_(state.model),
        plan_(std::move(plan)),
        old_rows_(carries_.size()) {
    for (size_t i = 0; i < carries_.size(); ++i) {
      const StatePart& part = PartOf(carries_[i]);
      old_rows_[i] = part.rows ? part.rows->rows() : kUnset;
    }
  }

  absl::StatusOr<StepResult> Run(const Feeds& feeds, const RunOptions& options) && {
    // Unique among the steps that are running, and apart from the executor's.
    const int64_t id = -static_cast<int64_t>(reinterpret_cast<uintptr_t>(this) / 2);
    scopes_ = model_.scopes.GetContainer(id);
    absl::StatusOr<StepResult> result = Catching([&] { return Try(feeds, options); });
    model_.scopes.Cleanup(id);
    plan_ = {};
    buffers_.clear();
    if (!result.ok()) {
      RollBack();
      return result;
    }
    Commit(*result);
    return result;
  }

 private:
  static constexpr int64_t kUnset = -1;

  StatePart& PartOf(const Carry& carry) { return state_.parts[carry.input]; }
  const Model::Input& InputOf(const Carry& carry) const { return model_.inputs[carry.input]; }
  Tensor& FeedOf(const Carry& carry) { return plan_.inputs[carry.input]; }

  absl::StatusOr<StepResult> Try(const Feeds& feeds, const RunOptions& options) {
    if (!options.outputs.empty() && options.outputs.size() != shared_.outputs.size()) {
      return Invalid("with a state the model has ", shared_.outputs.size(),
                     " outputs, but was given ", options.outputs.size(), " buffers");
    }
    const Program* const program = plan_.planned.program.get();
    buffers_.resize(program->outputs.size());
    for (size_t i = 0; i < options.outputs.size(); ++i) {
      buffers_[shared_.outputs[i]] = options.outputs[i];
    }
    if (!options.outputs.empty()) {
      ALIQUOT_RETURN_IF_ERROR(CheckOutputBuffers(*program, buffers_, feeds));
    }
    const auto type_of = [&](const Carry& carry) -> const std::optional<TensorType>& {
      return program->graph.values[program->outputs[carry.output].value].type;
    };
    size_t bytes = state_.Bytes();
    for (const Carry& carry : carries_) {
      if (!type_of(carry)) continue;
      if (carry.kind != Carry::kUpdated || !PartOf(carry).whole) bytes += type_of(carry)->bytes();
    }
    ALIQUOT_RETURN_IF_ERROR(state_.CheckFits(bytes, program->arena_bytes));
    for (const Carry& carry : carries_) {
      if (type_of(carry)) ALIQUOT_RETURN_IF_ERROR(PlaceOutput(carry, *type_of(carry)));
    }
    StateEvents events(options.events, state_, plan_);
    ALIQUOT_ASSIGN_OR_RETURN(StepResult result,
                             model_.Run(plan_.planned, plan_.Operands(),
                                        {buffers_, options.events != nullptr ? &events : nullptr}));
    for (size_t i = 0; i < carries_.size(); ++i) {
      ALIQUOT_RETURN_IF_ERROR(
          Accept(carries_[i], std::max<int64_t>(old_rows_[i], 0), result.outputs));
    }
    return result;
  }

  absl::Status PlaceOutput(const Carry& carry, const TensorType& type) {
    if (carry.kind == Carry::kGrows) {
      ALIQUOT_ASSIGN_OR_RETURN(buffers_[carry.output], Extend(carry, type));
    } else if (Tensor& feed = FeedOf(carry);
               carry.kind == Carry::kUpdated && type == TensorType{feed.dtype(), feed.shape()}) {
      Tensor& whole = PartOf(carry).whole;
      if (whole) {
        feed.Reset();
        const bool shared_with_clone = whole.bytes() > 0 && !whole.IsExclusive();
        if (shared_with_clone) {
          ALIQUOT_ASSIGN_OR_RETURN(whole, whole.Clone(*model_.options.allocator));
          copied_bytes_ += whole.bytes();
        }
        feed = whole;
      }
      undo_.Watch(feed);
      buffers_[carry.output] = feed;
    }
    return absl::OkStatus();
  }

  // Adds rows of this type to a part, which may move it.
  absl::StatusOr<Tensor> Extend(const Carry& carry, const TensorType& type) {
    Tensor& feed = FeedOf(carry);
    Shape old = feed.shape();
    if (type.dtype != feed.dtype() || type.shape.empty() ||
        !std::equal(type.shape.begin() + 1, type.shape.end(), old.begin() + 1, old.end())) {
      const Ints order = InverseOrder(carry.order);
      return Invalid("the state holds ", feed.dtype(), Reordered(old, order), " for '",
                     InputOf(carry).name, "', to which the step would add ", type.dtype,
                     Reordered(type.shape, order));
    }
    std::optional<GrowingScope>& rows = PartOf(carry).rows;
    if (!rows) {
      ALIQUOT_ASSIGN_OR_RETURN(rows,
                               GrowingScope::Create(type.dtype, Shape(old.begin() + 1, old.end())));
    }
    feed.Reset();
    const size_t copied = rows->copied_bytes();
    ALIQUOT_ASSIGN_OR_RETURN(Tensor tail,
                             rows->Extend(type.shape[0], *scopes_, int64_t{2} * carry.input));
    copied_bytes_ += rows->copied_bytes() - copied;
    ALIQUOT_ASSIGN_OR_RETURN(feed, rows->joined().Slice(0, old[0]));
    return tail;
  }

  absl::Status Accept(const Carry& carry, int64_t old_rows, const std::vector<Tensor>& outputs) {
    const Tensor& output = outputs[carry.output];
    const Model::Input& input = InputOf(carry);
    if (carry.kind == Carry::kKept) return absl::OkStatus();
    if (carry.kind != Carry::kGrows) {
      const Shape shape = Reordered(output.shape(), InverseOrder(carry.order));
      if (FitsInput(input, output.dtype(), shape)) return absl::OkStatus();
      return CannotCarry(model_.output_names[carry.output], {output.dtype(), shape}, input);
    }
    if (carry.starts_output >= 0) {
      for (const int64_t start : outputs[carry.starts_output].values<int64_t>()) {
        if (start == old_rows) continue;
        return Invalid("the mask has a sequence go on at position ", start, ", but '", input.name,
                       "' has ", old_rows, ": in a state, GroupQueryAttention takes no padding");
      }
    }
    if (buffers_[carry.output]) return absl::OkStatus();
    // Its shape depended on values.
    ALIQUOT_RETURN_IF_ERROR(state_.CheckFits(state_.Bytes() + output.bytes()));
    ALIQUOT_ASSIGN_OR_RETURN(Tensor tail, Extend(carry, {output.dtype(), output.shape()}));
    std::memcpy(tail.raw(), output.raw(), tail.bytes());
    return absl::OkStatus();
  }

  void RollBack() {
    undo_.RollBack();
    for (size_t i = 0; i < carries_.size(); ++i) {
      StatePart& part = PartOf(carries_[i]);
      if (old_rows_[i] == kUnset) part.rows.reset();
      if (part.rows) part.rows->Keep(0, old_rows_[i]).IgnoreError();
    }
  }

  void Commit(StepResult& result) {
    std::vector<Tensor> all = std::exchange(result.outputs, {});
    for (const Carry& carry : carries_) {
      Tensor output = std::move(all[carry.output]);
      StatePart& part = PartOf(carry);
      if (carry.kind == Carry::kUpdated || carry.kind == Carry::kReplaced) {
        part.whole = std::move(output);
      } else if (carry.shape_output >= 0) {
        output.Reset();
        const int64_t rows = part.rows->rows();
        const int64_t dropped = rows - all[carry.shape_output].data<int64_t>()[carry.order[0]];
        part.rows->Keep(dropped, rows).IgnoreError();
        part.dropped += dropped;
      }
    }
    result.outputs.reserve(shared_.outputs.size());
    for (const int index : shared_.outputs) result.outputs.push_back(std::move(all[index]));
    result.stats.copied_bytes += copied_bytes_;
    result.stats.state_bytes = state_.Bytes();
  }

  StateContents& state_;
  const CarryingModel& shared_;
  const std::vector<Carry>& carries_;
  ModelState& model_;
  StatePlan plan_;
  std::vector<int64_t> old_rows_;  // For each carry.
  std::vector<Tensor> buffers_;    // For each output.
  std::shared_ptr<ScopedAllocatorContainer> scopes_;
  UndoLog undo_;
  size_t copied_bytes_ = 0;
};

}  // namespace

absl::StatusOr<StepResult> StateContents::Run(const Feeds& feeds, const RunOptions& options) {
  ALIQUOT_ASSIGN_OR_RETURN(StatePlan plan, Catching([&] { return Plan(feeds); }));
  if (!plan.opens) return StateStep(*this, std::move(plan)).Run(feeds, options);
  StateContents fresh = *this;
  for (const Carry& carry : shared.carries) fresh.parts[carry.input] = {};
  ALIQUOT_ASSIGN_OR_RETURN(StepResult result,
                           StateStep(fresh, std::move(plan)).Run(feeds, options));
  parts = std::move(fresh.parts);
  return result;
}

}  // namespace aliquot::internal
