#include "tools/state_steps.h"

#include <algorithm>

#include "aliquot/allocator/status.h"
#include "runtime/graph/graph_index.h"
#include "runtime/model/state_contents.h"
#include "runtime/state/carried_state.h"
#include "safety/checkers.h"

namespace aliquot::tools {
namespace {

using internal::Carry;

// A tensor of integers, of which `value(row, column)` gives each.
absl::StatusOr<Tensor> IntegerRows(DType dtype, const Shape& shape,
                                   absl::FunctionRef<int64_t(int64_t, int64_t)> value) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, shape));
  for (int64_t i = 0; i < tensor.elements(); ++i) {
    const int64_t each = value(i / shape.back(), i % shape.back());
    if (dtype == DType::kInt64) tensor.data<int64_t>()[i] = each;
    if (dtype == DType::kInt32) tensor.data<int32_t>()[i] = static_cast<int32_t>(each);
  }
  return tensor;
}

// The first node that computes with the elements of a value, rather than moving them about.
const Node* FirstUser(const Graph& graph, const internal::GraphIndex& index, ValueId value) {
  const Node* node = nullptr;
  while (value != kNoValue && !index.readers(value).empty()) {
    node = &graph.nodes[index.readers(value)[0]];
    if (FindOp(node->op)->views == Views::kNone) break;
    value = node->outputs[0];
  }
  return node;
}

std::string HowCarried(const Carry& carry, const Graph& graph, const internal::GraphIndex& index) {
  if (carry.kind == Carry::kKept) return "kept as it is";
  if (carry.kind == Carry::kUpdated) return "updated in place";
  if (carry.kind == Carry::kReplaced) {
    return "replaced whole, since its output is no Concat or scatter of it";
  }
  for (const Node& node : graph.nodes) {
    if (node.op != internal::kReadPastOp ||
        node.attributes.Get<int64_t>(internal::kPartAttribute) != carry.input) {
      continue;
    }
    const Node* user = FirstUser(graph, index, node.outputs[0]);
    return Text("grown in place, but copied for a ", user != nullptr ? user->op : node.op,
                " that is not part of any attention that is recognised");
  }
  return "grown in place, and read where it lies";
}

std::span<const std::byte> BytesIn(const Tensor& tensor) { return {tensor.raw(), tensor.bytes()}; }

bool HasRandomNode(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return FindOp(node.op)->is_random ||
           std::ranges::any_of(node.bodies, [](const auto& body) { return HasRandomNode(*body); });
  });
}

// The same step on a state that shares nothing, and has its rows in one block.
absl::StatusOr<StepResult> RunOnCopy(const State& state, State& copy, const Feeds& feeds) {
  const internal::StateContents& contents = internal::StateContents::Of(state);
  for (size_t i = 0; i < contents.parts.size(); ++i) {
    if (!contents.parts[i].is_set()) continue;
    const std::string& name = contents.model.inputs[i].name;
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor value, state.Get(name));
    ALIQUOT_RETURN_IF_ERROR(copy.Set(name, value));
  }
  const State keeps_it_from_being_updated_in_place = copy.Clone();
  return copy.Run(feeds);
}

absl::StatusOr<CheckReport> CheckStateStep(State& state, const Feeds& feeds) {
  CheckReport report;
  ALIQUOT_RETURN_IF_ERROR(internal::CheckStages(report, [&](const internal::StageVisitor& visit) {
    return internal::StateContents::Of(state).Run(feeds, {}, &visit).status();
  }));
  if (!report.findings.empty()) return report;
  State copy = state.Clone();
  ALIQUOT_ASSIGN_OR_RETURN(const StepResult wanted, RunOnCopy(state, copy, feeds));
  ALIQUOT_ASSIGN_OR_RETURN(const StepResult got, state.Run(feeds));

  const auto compare = [&](const Tensor& a, const Tensor& b, const std::string& name,
                           const char* reader) {
    ++report.tensors_compared;
    if (std::ranges::equal(BytesIn(a), BytesIn(b))) return;
    report.findings.push_back({.hazard = Hazard::kResultDiffers,
                               .victim = name,
                               .reader = reader,
                               .cause = "gives another result in a state than on copies of it"});
  };
  if (HasRandomNode(internal::StateContents::Of(state).shared.graph)) return report;
  for (size_t i = 0; i < got.outputs.size(); ++i) {
    compare(got.outputs[i], wanted.outputs[i], state.output_names()[i], "the caller");
  }
  for (const auto& [output, input] : state.pairs()) {
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor held, state.Get(input));
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor copied, copy.Get(input));
    compare(held, copied, input, "the next step");
  }
  return report;
}

}  // namespace

absl::Status StartState(Session& session) {
  ALIQUOT_ASSIGN_OR_RETURN(State state, State::Create(session.model));
  const internal::CarryingModel& shared = internal::StateContents::Of(state).shared;
  if (shared.switch_input >= 0) {
    const std::string& name = session.model.inputs()[shared.switch_input].name;
    if (std::erase(session.random_inputs, name) > 0) session.feeds.erase(name);
  }
  for (const Carry& carry : shared.carries) {
    const Model::Input& input = session.model.inputs()[carry.input];
    const auto feed = session.feeds.extract(input.name);
    if (feed.empty()) continue;
    const bool random = std::erase(session.random_inputs, input.name) > 0;
    // One random row is only what a free size comes to if nobody names it.
    const bool is_default =
        carry.kind != Carry::kGrows || feed.mapped().shape()[carry.order[0]] == 1;
    if (random && is_default && carry.kind != Carry::kKept) continue;
    ALIQUOT_RETURN_IF_ERROR(state.Set(input.name, feed.mapped()));
    if (random) session.random_inputs.push_back(input.name);
  }
  session.state = std::move(state);
  return absl::OkStatus();
}

absl::Status AdvanceFeeds(const State& state, Session& session) {
  const auto find = [&](std::string_view ending, bool if_random = true) -> Tensor* {
    for (auto& [name, feed] : session.feeds) {
      if (if_random && std::ranges::count(session.random_inputs, name) == 0) continue;
      if (name.ends_with(ending) && !name.starts_with("encoder") && !feed.shape().empty()) {
        return &feed;
      }
    }
    return nullptr;
  };
  const Tensor* tokens = find("input_ids", false);
  if (tokens == nullptr) tokens = find("inputs_embeds", false);
  if (tokens == nullptr || tokens->shape().rank() < 2) return absl::OkStatus();
  const int64_t first = state.length();
  if (first == State::kUnknownLength) return absl::OkStatus();
  const auto is_integer = [](const Tensor* feed) {
    return feed != nullptr && (feed->dtype() == DType::kInt64 || feed->dtype() == DType::kInt32);
  };
  if (Tensor* mask = find("attention_mask"); is_integer(mask) && mask->shape().rank() == 2) {
    const Shape shape = {tokens->shape()[0], first + tokens->shape()[1]};
    ALIQUOT_ASSIGN_OR_RETURN(*mask,
                             IntegerRows(mask->dtype(), shape, [](int64_t, int64_t) { return 1; }));
  }
  for (Tensor* positions : {find("position_ids"), find("cache_position")}) {
    if (!is_integer(positions)) continue;
    const auto position = [&](int64_t, int64_t column) { return first + column; };
    ALIQUOT_ASSIGN_OR_RETURN(*positions,
                             IntegerRows(positions->dtype(), positions->shape(), position));
  }
  return absl::OkStatus();
}

absl::Status VisitNextPrograms(Session& session,
                               absl::FunctionRef<void(const internal::Program&)> visit) {
  const auto show = [&](const internal::Program& program, auto /*feeds*/,
                        const internal::Context&) {
    visit(program);
    return absl::OkStatus();
  };
  const internal::StageVisitor visitor = show;
  if (!session.state)
    return internal::ModelState::Of(session.model).Run(session.feeds, {}, &visitor).status();
  ALIQUOT_RETURN_IF_ERROR(AdvanceFeeds(*session.state, session));
  return internal::StateContents::Of(*session.state).Run(session.feeds, {}, &visitor).status();
}

std::vector<std::string> DescribeState(const Session& session, const internal::Program& program) {
  if (!session.state) return {};
  const internal::StateContents& contents = internal::StateContents::Of(*session.state);
  const internal::GraphIndex index(program.graph);
  std::map<std::string, std::vector<std::string_view>> ways;
  for (const Carry& carry : contents.shared.carries) {
    ways[HowCarried(carry, program.graph, index)].push_back(
        contents.model.inputs[carry.input].name);
  }
  std::vector<std::string> lines;
  lines.reserve(ways.size());
  for (const auto& [way, names] : ways) {
    lines.push_back(Text(names[0], names.size() > 1 ? Text(" and ", names.size() - 1, " more") : "",
                         ": ", way));
  }
  return lines;
}

absl::StatusOr<CheckReport> CheckStateSteps(Session& session) {
  State state = session.state->Clone();
  CheckReport all;
  for (int step = 0; step < session.flags.repeat && all.findings.empty(); ++step) {
    ALIQUOT_RETURN_IF_ERROR(AdvanceFeeds(state, session));
    ALIQUOT_ASSIGN_OR_RETURN(CheckReport report, CheckStateStep(state, session.feeds));
    internal::AddUp(std::move(report), all);
  }
  return all;
}

}  // namespace aliquot::tools
