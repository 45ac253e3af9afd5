#include "runtime/model/stages.h"

#include <algorithm>

#include <absl/container/flat_hash_set.h>

#include "runtime/compile/phases.h"
#include "runtime/compile/specialize.h"
#include "runtime/execute/body.h"
#include "runtime/execute/step.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::internal {
namespace {

// Finding a stage goes over all that is left of the graph. The last one prepares its open ends in
// each step, with their tensors on the heap.
constexpr size_t kMaxStages = 64;

using NodeSet = std::vector<bool>;
using ValueSet = absl::flat_hash_set<ValueId>;

// Some nodes of a graph, as a graph. What they read of other nodes becomes its inputs.
struct Excerpt {
  Excerpt(const Graph& whole, const NodeSet& nodes, const std::vector<ValueId>& outputs,
          const absl::flat_hash_map<ValueId, Tensor>& tensors) {
    const auto rename = [&](ValueId& value) {
      if (value == kNoValue) return;
      const auto [entry, is_new] = renamed.try_emplace(value, static_cast<ValueId>(origins.size()));
      if (is_new) {
        origins.push_back(value);
        graph.values.push_back(whole.values[value]);
        if (const auto given = tensors.find(value); given != tensors.end()) {
          graph.inputs.push_back({.value = entry->second, .dtype = given->second.dtype()});
        }
      }
      value = entry->second;
    };
    for (size_t index = 0; index < nodes.size(); ++index) {
      if (!nodes[index]) continue;
      Node& node = graph.nodes.emplace_back(whole.nodes[index]);
      std::erase_if(node.after, [&](ValueId value) { return !renamed.contains(value); });
      for (auto* values : {&node.inputs, &node.after, &node.outputs}) {
        std::ranges::for_each(*values, rename);
      }
    }
    graph.outputs = outputs;
    std::ranges::for_each(graph.outputs, rename);
  }

  ValueId OriginOfInput(size_t input) const { return origins[graph.inputs[input].value]; }

  Graph graph;
  std::vector<ValueId> origins;  // The id of each value in the whole.
  absl::flat_hash_map<ValueId, ValueId> renamed;
};

// What inference makes of the rest of a graph, in the ids of the whole.
struct Outlook {
  std::vector<ValueId> open_ends;
  ValueSet constants;  // The small integers that it folds.
};

// A stage cannot end inside a branch that was inlined, so there it ends with the first values after
// it that the graph had before, which are those below `first_added`.
std::vector<ValueId> OutsideBranches(const Graph& graph, const std::vector<ValueId>& ends,
                                     int64_t first_added) {
  const GraphIndex index(graph);
  std::vector<ValueId> outside;
  ValueSet seen(ends.begin(), ends.end());
  for (std::vector<ValueId> pending = ends; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (value < first_added) {
      if (!index.readers(value).empty()) outside.push_back(value);
      continue;
    }
    for (const int reader : index.readers(value)) {
      for (const ValueId output : graph.nodes[reader].outputs) {
        if (output != kNoValue && seen.insert(output).second) pending.push_back(output);
      }
    }
  }
  return outside;
}

// Adds to `bound` the inputs whose contents it needs.
absl::StatusOr<Outlook> LookAhead(const Excerpt& rest,
                                  const absl::flat_hash_map<ValueId, Tensor>& tensors,
                                  ValueSet& bound, const ModelOptions& options) {
  for (;;) {
    std::vector<FeedForm> forms(rest.graph.inputs.size());
    for (size_t i = 0; i < forms.size(); ++i) {
      const ValueId value = rest.OriginOfInput(i);
      forms[i] = FormOf(tensors.at(value), bound.contains(value));
    }
    Graph graph = rest.graph;
    Journal journal;
    const Journal::Scope scope(graph, &journal);
    ALIQUOT_RETURN_IF_ERROR(ApplyForms(graph, forms));
    ALIQUOT_RETURN_IF_ERROR(Settle(graph, options.threads));
    ALIQUOT_RETURN_IF_ERROR(RunPhase(Phase::kFuse, graph, options));  // It decides branches.
    const OpenEnds ends = FindOpenEnds(graph, options.threads);
    const size_t bound_before = bound.size();
    for (const size_t input : ends.inputs) bound.insert(rest.OriginOfInput(input));
    if (bound.size() > bound_before) continue;

    Outlook outlook;
    for (const ValueId value : OutsideBranches(graph, ends.values, std::ssize(rest.origins))) {
      outlook.open_ends.push_back(rest.origins[value]);
    }
    for (ValueId id = 0; id < std::ssize(rest.origins); ++id) {
      const Value& value = graph.values[id];
      if ((value.constant || journal.constants.contains(id)) &&
          (value.type->dtype == DType::kInt64 || value.type->dtype == DType::kInt32) &&
          value.type->shape.elements() <= kMaxBoundElements) {
        outlook.constants.insert(rest.origins[id]);
      }
    }
    return outlook;
  }
}

// The nodes, of those that are `left`, that have to run for the open ends.
NodeSet NodesFor(const Graph& graph, const NodeSet& left, const Outlook& outlook) {
  const GraphIndex index(graph);
  NodeSet chosen(left.size());
  const auto need = [&](ValueId value) {
    const int producer = index.producer(value);
    if (producer >= 0 && left[producer]) chosen[producer] = true;
  };
  std::ranges::for_each(outlook.open_ends, need);
  bool before_side_effect = false;
  for (size_t at = left.size(); at-- > 0;) {
    const Node& node = graph.nodes[at];
    if (left[at] && FindOp(node.op)->has_side_effects) {
      before_side_effect |= chosen[at];
      chosen[at] = before_side_effect;
    }
    if (!chosen[at]) continue;
    std::ranges::for_each(node.inputs, need);
    std::ranges::for_each(node.after, need);
  }
  // A tensor is not kept for a later stage just so that its shape can be read there.
  for (size_t at = 0; at < left.size(); ++at) {
    const Node& node = graph.nodes[at];
    if (!left[at] || node.inputs.size() != 1 || node.outputs.size() != 1) continue;
    const int producer = index.producer(node.inputs[0]);
    if (producer >= 0 && (chosen[producer] || !left[producer]) &&
        outlook.constants.contains(node.outputs[0]) &&
        !outlook.constants.contains(node.inputs[0])) {
      chosen[at] = true;
    }
  }
  return chosen;
}

ValueSet ValuesNeededBy(const Graph& graph, const NodeSet& nodes) {
  ValueSet values(graph.outputs.begin(), graph.outputs.end());
  for (size_t at = 0; at < nodes.size(); ++at) {
    if (!nodes[at]) continue;
    values.insert(graph.nodes[at].inputs.begin(), graph.nodes[at].inputs.end());
    values.insert(graph.nodes[at].after.begin(), graph.nodes[at].after.end());
  }
  values.erase(kNoValue);
  return values;
}

// Makes one step of the stages' events. To it, what a stage hands on is no output, but a tensor on
// the heap that lives until the last stage that reads it.
class OneStepSink final : public EventSink {
 public:
  // `sink` may be null.
  explicit OneStepSink(EventSink* sink) : sink_(sink) {}
  ~OneStepSink() override {
    while (!carried_.empty()) Drop(carried_.begin()->first);
    if (step_) sink_->Record({.kind = EventKind::kStepEnd, .step = *step_});
  }

  EventSink* ForStage(bool is_last) {
    is_last_ = is_last;
    return sink_ != nullptr ? this : nullptr;
  }

  // A stage lets go of its outputs as it ends, so they are told of again.
  void Carry(ValueId value, std::string_view name, const Tensor& tensor) {
    if (!step_ || tensor.bytes() == 0) return;
    Event event{.tensor = name,
                .dtype = NameOf(tensor.dtype()),
                .shape = tensor.shape(),
                .address = tensor.raw(),
                .bytes = tensor.bytes()};
    Tell({EventKind::kHold, EventKind::kAllocate}, event);
    carried_[value] = {.address = event.address, .bytes = event.bytes};
  }

  void Drop(ValueId value) {
    if (const auto entry = carried_.extract(value)) {
      Tell({EventKind::kRelease, EventKind::kDrop}, entry.mapped());
    }
  }

  void Record(const Event& event) override {
    if (event.kind == EventKind::kStepEnd || (event.kind == EventKind::kStepBegin && step_)) return;
    if (!step_) step_ = event.step;
    Event told = event;
    told.step = *step_;
    if (!is_last_ && told.place == Place::kOutput) told.place = Place::kHeap;
    sink_->Record(told);
  }

 private:
  void Tell(std::initializer_list<EventKind> kinds, Event event) {
    for (const EventKind kind : kinds) {
      event.kind = kind;
      Record(event);
    }
  }

  EventSink* const sink_;
  std::optional<int64_t> step_;
  bool is_last_ = false;
  std::map<ValueId, Event> carried_;
};

// `stage` has the figures that are a model's, and gets those of the stages before it.
void AddEarlierStages(const StepStats& earlier, StepStats& stage) {
  stage.arena_bytes = std::max(stage.arena_bytes, earlier.arena_bytes);
  stage.unplanned_bytes = std::max(stage.unplanned_bytes, earlier.unplanned_bytes);
  stage.live_bytes = std::max(stage.live_bytes, earlier.live_bytes);
  stage.copied_bytes += earlier.copied_bytes;
  stage.forwarded += earlier.forwarded;
  stage.collectives += earlier.collectives;
  stage.plan_ms += earlier.plan_ms;
}

}  // namespace

absl::Status CheckStageLimit(size_t needed, size_t outside, const ModelOptions& options) {
  if (!options.memory_limit || needed <= *options.memory_limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      Text("the step needs at least ", needed, " bytes, past the memory limit of ",
           *options.memory_limit,
           outside == 0 ? ""
                        : Text(". Of those, ", outside,
                               " are outside the arena, because shapes depend on values")));
}

struct Stages::Stage {
  size_t index = 0;
  Graph graph;
  std::vector<ValueId> inputs, outputs;  // In the ids of the whole, as are the next two.
  std::vector<ValueId> spent;            // No later stage reads them.
  ValueSet bound;                        // Later stages are planned for their contents.
  NodeSet left;                          // For later stages. Empty in the last.
};

Stages::Stages(const Graph& graph, const ModelOptions& options, PlanCache& plans,
               const ArenaPool& arenas)
    : graph_(graph), options_(options), plans_(plans), arenas_(arenas) {}

Stages::~Stages() = default;

absl::StatusOr<StepResult> Stages::Run(std::span<const Tensor* const> feeds, EventSink* events,
                                       RunStage run_stage) {
  double milliseconds = 0;
  if (!needed_) {
    ALIQUOT_ASSIGN_OR_RETURN(const Planned whole,
                             plans_.For(graph_, feeds, arenas_.largest_bytes()));
    if (!whole.has_open_ends) return run_stage({whole, feeds, events, /*is_last=*/true});
    milliseconds = whole.milliseconds;
    needed_ = true;
    plans_.Forget(graph_);
  }
  Tensors tensors;
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (feeds[i] != nullptr) tensors[graph_.inputs[i].value] = *feeds[i];
  }
  absl::StatusOr<StepResult> result =
      Catching([&] { return RunInTurn(std::move(tensors), events, run_stage); });
  if (result.ok()) result->stats.plan_ms += milliseconds;
  return result;
}

absl::StatusOr<StepResult> Stages::RunInTurn(Tensors tensors, EventSink* events,
                                             RunStage run_stage) {
  OneStepSink sink(events);
  StepStats earlier;
  absl::flat_hash_map<ValueId, size_t> carried;
  size_t carried_bytes = 0;
  for (const Stage* stage = nullptr;;) {
    const auto start = std::chrono::steady_clock::now();
    ALIQUOT_ASSIGN_OR_RETURN(stage, StageAfter(stage, tensors));
    std::vector<const Tensor*> feeds;
    feeds.reserve(stage->inputs.size());
    for (const ValueId value : stage->inputs) feeds.push_back(&tensors.at(value));
    ALIQUOT_ASSIGN_OR_RETURN(
        Planned planned, plans_.For(stage->graph, feeds, arenas_.largest_bytes(), carried_bytes));
    if (planned.milliseconds > 0) planned.milliseconds = MillisecondsSince(start);

    const bool last = stage->left.empty();
    size_t outside = carried_bytes;
    for (const Operand& output : planned.program->outputs) {
      const std::optional<TensorType>& type = planned.program->graph.values[output.value].type;
      if (type && !last) outside += type->bytes();
    }
    ALIQUOT_RETURN_IF_ERROR(
        CheckStageLimit(planned.program->arena_bytes + outside, outside, options_));
    planned.held_bytes = carried_bytes;
    ALIQUOT_ASSIGN_OR_RETURN(StepResult result,
                             run_stage({planned, feeds, sink.ForStage(last), last}));

    for (size_t i = 0; !last && i < stage->outputs.size(); ++i) {
      const ValueId value = stage->outputs[i];
      sink.Carry(value, graph_.values[value].name, result.outputs[i]);
      carried_bytes += carried[value] = result.outputs[i].bytes();
      tensors[value] = std::move(result.outputs[i]);
    }
    StepStats& stats = result.stats;
    stats.unplanned_bytes += carried_bytes;
    stats.live_bytes += carried_bytes;
    AddEarlierStages(earlier, stats);
    ALIQUOT_RETURN_IF_ERROR(CheckStageLimit(stats.arena_bytes + stats.unplanned_bytes,
                                            stats.unplanned_bytes, options_));
    if (last) return result;
    earlier = stats;
    for (const ValueId value : stage->spent) {
      sink.Drop(value);
      tensors.erase(value);
      carried_bytes -= carried[value];
    }
  }
}

absl::StatusOr<const Stages::Stage*> Stages::StageAfter(const Stage* before,
                                                        const Tensors& tensors) {
  const size_t index = before != nullptr ? before->index + 1 : 0;
  {
    const Lock lock(mutex_);
    if (index < stages_.size()) return stages_[index].get();
  }
  const ThreadCount threads(options_.threads);
  const CodeCache::Scope code(plans_.code());
  const BodyOptions bodies(options_);
  ALIQUOT_ASSIGN_OR_RETURN(std::unique_ptr<Stage> stage, Find(before, tensors));
  const Lock lock(mutex_);
  if (index == stages_.size()) {  // Unless another step has found it meanwhile.
    for (size_t i = 0; i < stage->inputs.size(); ++i) {
      if (stage->bound.contains(stage->inputs[i])) plans_.Bind(stage->graph, i);
    }
    stage->index = index;
    stages_.push_back(std::move(stage));
  }
  return stages_[index].get();
}

absl::StatusOr<std::unique_ptr<Stages::Stage>> Stages::Find(const Stage* before,
                                                            const Tensors& tensors) const {
  auto stage = std::make_unique<Stage>();
  const NodeSet left = before != nullptr ? before->left : NodeSet(graph_.nodes.size(), true);
  if (before != nullptr) stage->bound = before->bound;
  Excerpt excerpt(graph_, left, graph_.outputs, tensors);
  ALIQUOT_ASSIGN_OR_RETURN(const Outlook outlook,
                           LookAhead(excerpt, tensors, stage->bound, options_));

  if (!outlook.open_ends.empty() && (before == nullptr || before->index + 2 < kMaxStages)) {
    const NodeSet chosen = NodesFor(graph_, left, outlook);
    stage->left = left;
    for (size_t at = 0; at < left.size(); ++at) stage->left[at] = left[at] && !chosen[at];
    const ValueSet needed = ValuesNeededBy(graph_, stage->left);
    for (size_t at = 0; at < left.size(); ++at) {
      if (!chosen[at]) continue;
      for (const ValueId value : graph_.nodes[at].outputs) {
        if (!needed.contains(value)) continue;
        stage->outputs.push_back(value);
        if (outlook.constants.contains(value)) stage->bound.insert(value);
      }
    }
    for (const auto& [value, tensor] : tensors) {
      if (!needed.contains(value)) stage->spent.push_back(value);
    }
    excerpt = Excerpt(graph_, chosen, stage->outputs, tensors);
  }
  stage->inputs.reserve(excerpt.graph.inputs.size());
  for (size_t i = 0; i < excerpt.graph.inputs.size(); ++i) {
    stage->inputs.push_back(excerpt.OriginOfInput(i));
  }
  stage->graph = std::move(excerpt.graph);
  return stage;
}

}  // namespace aliquot::internal
