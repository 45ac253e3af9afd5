// Compares a graph with what the passes have made of it. If they part, it adds the passes one
// by one, until it finds the one that makes a node give another result from the same operands.
#include <algorithm>
#include <cstring>
#include <deque>

#include "kernels/threads.h"
#include "runtime/compile/phases.h"
#include "runtime/compile/specialize.h"
#include "runtime/graph/normalize.h"
#include "runtime/graph/prepare.h"
#include "runtime/model/model_state.h"
#include "safety/checkers.h"
#include "safety/graph_comparison.h"
#include "safety/rounding.h"

namespace aliquot::internal {
namespace {

// It takes bodies through the other passes of its phase, and no body can run without it.
constexpr const char* kLowerBodies = "lower-bodies";

bool HoldTheSame(const Value& a, const Value& b) {
  const Tensor &x = a.constant, &y = b.constant;
  return !x || !y ? !x && !y
                  : x.shape() == y.shape() && x.dtype() == y.dtype() &&
                        (x.bytes() == 0 || std::memcmp(x.raw(), y.raw(), x.bytes()) == 0);
}

// Bodies go through some of the passes only when they run.
bool MustRunAlike(const Graph& a, const Graph& b) {
  const auto same = [](const Node& x, const Node& y) {
    return x.bodies.empty() && std::tie(x.op, x.inputs, x.outputs, x.attributes, x.layout) ==
                                   std::tie(y.op, y.inputs, y.outputs, y.attributes, y.layout);
  };
  return a.outputs == b.outputs && std::ranges::equal(a.nodes, b.nodes, same) &&
         std::ranges::equal(a.values, b.values, HoldTheSame);
}

bool HasSideEffects(const Graph& graph, bool in_body = false) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return (FindOp(node.op)->has_side_effects && (in_body || node.op != kCollectiveOp)) ||
           std::ranges::any_of(node.bodies,
                               [](const auto& body) { return HasSideEffects(*body, true); });
  });
}

void TypeOnlyConstants(Graph& graph) {
  for (Value& value : graph.values) {
    value.type.reset();
    if (value.constant) value.type = TensorType{value.constant.dtype(), value.constant.shape()};
  }
}

std::multiset<std::string> OpsWithoutKernel(const Graph& graph) {
  std::multiset<std::string> ops;
  for (const Node& node : graph.nodes) {
    if (FindOp(node.op) == nullptr) ops.insert(node.op);
  }
  return ops;
}

// The passes without which the graph cannot run at all, since they lower ops that have no kernel.
absl::Status AddNeededLowerings(Graph graph, const Context& context, PassNames& needed) {
  for (const Node& node : graph.nodes) {
    for (const auto& body : node.bodies) {
      needed.insert(kLowerBodies);
      if (body) ALIQUOT_RETURN_IF_ERROR(AddNeededLowerings(*body, context, needed));
    }
  }
  TypeOnlyConstants(graph);
  for (const RegisteredPass& pass : AllPasses()) {
    ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
    const std::multiset<std::string> missing = OpsWithoutKernel(graph);
    if (missing.empty() || pass.phase != Phase::kLower) break;
    if (pass.name == kLowerBodies) continue;
    AddDefaultAttributes(graph);
    Graph lowered = graph;
    PassInput input(lowered, context);
    ALIQUOT_RETURN_IF_ERROR(pass.run(input));
    ALIQUOT_RETURN_IF_ERROR(SortAndPrune(lowered));
    if (std::ranges::includes(OpsWithoutKernel(lowered), missing)) continue;
    needed.insert(pass.name);
    graph = std::move(lowered);
  }
  return absl::OkStatus();
}

// A graph as some of the passes leave it.
struct PassStage {
  Graph graph;
  PassNames passes;
};

class PassCheck {
 public:
  // `start` is ready for the phase `first`, and names the passes that are taken on trust.
  PassCheck(const Context& context, std::span<const Tensor* const> feeds, PassStage start,
            Phase first, Phase last)
      : context_(context),
        feeds_(feeds),
        phase_(first),
        phase_start_(std::move(start.graph)),
        taken_(std::move(start.passes)) {
    for (RegisteredPass& pass : AllPasses()) {
      if (pass.phase > last) break;
      all_.insert(pass.name);
      if (pass.phase < first) taken_.insert(pass.name);
      if (!taken_.contains(pass.name)) left_.push_back(std::move(pass));
    }
  }

  absl::Status Check(const Graph& last, CheckReport& report) {
    ALIQUOT_ASSIGN_OR_RETURN(const GraphResults final_results, ResultsOf({last, all_}));
    absl::StatusOr<PassStage> stage = FirstStage();
    absl::StatusOr<GraphResults> results = stage.ok() ? ResultsOf(*stage) : stage.status();
    // A pass may remove a node that cannot run, or the need for an input that was not given.
    while (!results.ok()) {
      if (absl::IsResourceExhausted(results.status())) return results.status();
      if (left_.empty()) return absl::OkStatus();
      stage = NextStage();
      results = stage.ok() ? ResultsOf(*stage) : stage.status();
    }
    report.passes_compared += std::ssize(left_);
    if (results->AgreeWith(final_results)) return absl::OkStatus();

    const size_t found_before = report.findings.size();
    for (bool is_last = false; !is_last;) {
      is_last = left_.empty();
      const std::string pass = is_last ? "" : left_.front().name;
      ALIQUOT_ASSIGN_OR_RETURN(PassStage next, is_last ? PassStage{last, all_} : NextStage());
      if (!MustRunAlike(stage->graph, next.graph)) {
        ALIQUOT_ASSIGN_OR_RETURN(GraphResults next_results, ResultsOf(next));
        if (!results->AgreeWith(next_results)) {
          ALIQUOT_RETURN_IF_ERROR(Blame(
              pass, *stage, next, Coarser(results->precision, next_results.precision), report));
          if (report.findings.size() > found_before) return absl::OkStatus();
        }
        results = std::move(next_results);
      }
      stage = std::move(next);
    }
    report.rounding_is_amplified = true;
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<PassStage> FirstStage() const {
    PassStage stage{phase_start_, taken_};
    if (phase_ == Phase::kLower) ALIQUOT_RETURN_IF_ERROR(RunTakenPasses(stage.graph));
    return stage;
  }

  // Each phase is run from its start, since a pass may take bodies through those after it.
  absl::StatusOr<PassStage> NextStage() {
    const RegisteredPass pass = std::move(left_.front());
    left_.pop_front();
    for (; phase_ < pass.phase; phase_ = static_cast<Phase>(static_cast<int>(phase_) + 1)) {
      ALIQUOT_RETURN_IF_ERROR(RunTakenPasses(phase_start_));
    }
    taken_.insert(pass.name);
    PassStage stage{phase_start_, taken_};
    // As at load, a pass may then rewrite weights in place.
    for (Value& value : stage.graph.values) {
      if (!value.constant) continue;
      ALIQUOT_ASSIGN_OR_RETURN(value.constant, value.constant.Clone());
    }
    ALIQUOT_RETURN_IF_ERROR(RunTakenPasses(stage.graph));
    return stage;
  }

  absl::Status RunTakenPasses(Graph& graph) const {
    Context context = context_;
    context.only_passes = &taken_;
    if (phase_ == Phase::kFuse) ALIQUOT_RETURN_IF_ERROR(Settle(graph, context));
    return RunPhase(phase_, graph, context);
  }

  absl::StatusOr<Interpreter> Start(const PassStage& stage) const {
    return Interpreter::Start(stage.graph, stage.passes, feeds_, context_);
  }

  absl::StatusOr<GraphResults> ResultsOf(const PassStage& stage) const {
    ALIQUOT_ASSIGN_OR_RETURN(Interpreter run, Start(stage));
    return GraphResults::Of(std::move(run));
  }

  absl::Status Blame(const std::string& pass, const PassStage& before, const PassStage& after,
                     DType precision, CheckReport& report) const {
    const std::string change = pass.empty() ? "in the model than when the passes are run again"
                                            : Text("after the pass '", pass, "'");
    ALIQUOT_ASSIGN_OR_RETURN(Interpreter first, Start(before));
    ALIQUOT_ASSIGN_OR_RETURN(Interpreter second, Start(after));
    ALIQUOT_ASSIGN_OR_RETURN(
        std::optional<Finding> finding,
        FindFirstParting(std::move(first), std::move(second), precision, change));
    // Ahead of that of a later pass.
    if (finding) report.findings.insert(report.findings.begin(), *std::move(finding))->pass = pass;
    return absl::OkStatus();
  }

  const Context& context_;
  const std::span<const Tensor* const> feeds_;
  Phase phase_;
  Graph phase_start_;
  PassNames taken_;
  PassNames all_;
  std::deque<RegisteredPass> left_;
};

}  // namespace

absl::Status CompareLoadPasses(Graph written, const Model& model, const Feeds& feeds,
                               CheckReport& report) {
  ModelState& state = ModelState::Of(model);
  if (written.inputs.size() != state.graph.inputs.size() ||
      written.outputs.size() != state.graph.outputs.size()) {
    return Invalid("the graph has other inputs or outputs than the model");
  }
  const auto is_other = [](const Finding& finding) { return finding.hazard != Hazard::kWrongPass; };
  if (std::ranges::any_of(report.findings, is_other) || HasSideEffects(state.graph))
    return absl::OkStatus();
  // With those that the model does not read, since the graph as written may.
  std::vector<const Tensor*> given;
  given.reserve(state.inputs.size());
  for (size_t i = 0; i < state.inputs.size(); ++i) {
    const auto feed = feeds.find(state.inputs[i].name);
    const Tensor& tensor = feed != feeds.end() ? feed->second : state.graph.inputs[i].fallback;
    given.push_back(tensor ? &tensor : nullptr);
  }
  const ThreadCount threads(state.options.threads);
  const Context context = state.ContextFor();
  return Catching([&]() -> absl::Status {
    PassStage start{std::move(written)};
    ALIQUOT_RETURN_IF_ERROR(AddNeededLowerings(start.graph, context, start.passes));
    TypeOnlyConstants(start.graph);
    return PassCheck(context, given, std::move(start), Phase::kLower, Phase::kSimplify)
        .Check(state.graph, report);
  });
}

absl::Status ComparePlanPasses(const Program& program, const Context& context,
                               std::span<const Tensor* const> feeds, CheckReport& report) {
  if (HasSideEffects(*program.source)) return absl::OkStatus();
  Graph graph = *program.source;
  std::vector<FeedForm> forms(feeds.size());
  for (size_t i = 0; i < feeds.size(); ++i) {
    const bool is_bound = program.graph.inputs[i].value != graph.inputs[i].value;
    if (feeds[i] != nullptr) forms[i] = FormOf(*feeds[i], is_bound);
  }
  ALIQUOT_RETURN_IF_ERROR(ApplyForms(graph, forms));
  return PassCheck(context, feeds, {std::move(graph)}, Phase::kFuse, Phase::kCut)
      .Check(program.graph, report);
}

}  // namespace aliquot::internal
