#include "tools/state_steps.h"

#include <algorithm>

#include "aliquot/allocator/status.h"
#include "runtime/graph/graph_index.h"
#include "runtime/state/contents.h"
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
  for (const int reader : index.readers(graph.inputs[carry.input].value)) {
    const Node& node = graph.nodes[reader];
    if (FindOp(node.op)->views == Views::kNone) continue;
    const Node* user = FirstUser(graph, index, node.outputs[0]);
    return Text("grown in place, but copied for a ", user != nullptr ? user->op : node.op,
                " that is not part of any attention that is recognised");
  }
  return "grown in place, and read where it lies";
}

std::span<const std::byte> BytesIn(const Tensor& tensor) { return {tensor.raw(), tensor.bytes()}; }

// Whether `after` is the end of `before` and `added` together.
bool IsEndOfBoth(const Tensor& after, const Tensor& before, const Tensor& added) {
  const size_t fresh = std::min(after.bytes(), added.bytes());
  const size_t old = after.bytes() - fresh;
  return old <= before.bytes() &&
         std::ranges::equal(BytesIn(after).first(old), BytesIn(before).last(old)) &&
         std::ranges::equal(BytesIn(after).last(fresh), BytesIn(added).last(fresh));
}

absl::StatusOr<CheckReport> CheckStateStep(State& state, const Feeds& feeds) {
  const internal::StateContents& contents = internal::StateContents::Of(state);
  const internal::CarryingModel& shared = contents.shared;
  ALIQUOT_ASSIGN_OR_RETURN(internal::StatePlan copies, contents.Plan(feeds));
  for (Tensor& input : copies.inputs) {
    if (!input) continue;
    ALIQUOT_ASSIGN_OR_RETURN(input, input.Clone());
  }
  ALIQUOT_ASSIGN_OR_RETURN(
      CheckReport report,
      internal::CheckProgram(*copies.planned.program, contents.model.options, copies.Operands()));
  if (!report.findings.empty()) return report;
  ALIQUOT_ASSIGN_OR_RETURN(const StepResult wanted,
                           contents.model.Run(copies.planned, copies.Operands(), {}));
  copies.planned = {};
  ALIQUOT_ASSIGN_OR_RETURN(const StepResult got, state.Run(feeds));

  const auto compare = [&](bool same, const std::string& name, const char* reader) {
    ++report.tensors_compared;
    if (same) return;
    report.findings.push_back({.hazard = Hazard::kResultDiffers,
                               .victim = name,
                               .reader = reader,
                               .cause = "gives another result in a state than on copies of it"});
  };
  for (size_t i = 0; i < got.outputs.size(); ++i) {
    compare(std::ranges::equal(BytesIn(got.outputs[i]), BytesIn(wanted.outputs[shared.outputs[i]])),
            shared.output_names[i], "the caller");
  }
  for (const Carry& carry : shared.carries) {
    const std::string& name = contents.model.inputs[carry.input].name;
    compare(IsEndOfBoth(contents.parts[carry.input].tensor(), copies.inputs[carry.input],
                        wanted.outputs[carry.output]),
            name, "the next step");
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
    const int axis = internal::PositionAxis(carry, input);
    // One random row is only what a free size comes to if nobody names it.
    const bool is_default =
        axis < 0 || internal::Reordered(feed.mapped().shape(), carry.order)[axis] == 1;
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
  if (!session.state) {
    return internal::ModelState::Of(session.model)
        .VisitPrograms(session.feeds, [&](const internal::Program& program, auto /*feeds*/) {
          visit(program);
          return absl::OkStatus();
        });
  }
  ALIQUOT_RETURN_IF_ERROR(AdvanceFeeds(*session.state, session));
  ALIQUOT_ASSIGN_OR_RETURN(const internal::StatePlan plan,
                           internal::StateContents::Of(*session.state).Plan(session.feeds));
  visit(*plan.planned.program);
  return absl::OkStatus();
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
