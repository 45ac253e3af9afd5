#include "aliquot/runtime/model.h"

#include <algorithm>

#include "runtime/execute/step.h"
#include "runtime/graph/dim_names.h"
#include "runtime/model/model_state.h"
#include "runtime/model/resident.h"
#include "scoped/storage.h"

namespace aliquot {
namespace internal {
namespace {

absl::Status CheckFeed(const Model::Input& input, const Tensor& feed,
                       const std::vector<Model::Input>& inputs,
                       std::map<std::string_view, int64_t>& named_dims) {
  if (IsOnDevice(feed)) return Invalid("the input '", input.name, "' is in a device's memory");
  if (feed.dtype() != input.dtype) {
    return Invalid("the input '", input.name, "' has the type ", input.dtype, ", but was given ",
                   feed.dtype());
  }
  if (!input.shape) return absl::OkStatus();
  const auto fits = [](int64_t declared, int64_t given) {
    return declared < 0 || declared == given;
  };
  if (!std::ranges::equal(*input.shape, feed.shape(), fits)) {
    return Invalid("the input '", input.name, "' has the shape ", DescribeShape(input),
                   ", but was given ", feed.shape());
  }
  for (size_t axis = 0; axis < std::min(input.dim_names.size(), feed.shape().size()); ++axis) {
    const std::string& name = input.dim_names[axis];
    if (name.empty()) continue;
    const int64_t size = named_dims.emplace(name, feed.shape()[axis]).first->second;
    if (size != feed.shape()[axis] && NamesOneSize(name, inputs)) {
      return Invalid("the input '", input.name, "' has the shape ", DescribeShape(input),
                     " and was given ", feed.shape(), ", but '", name, "' is ", size, " elsewhere");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string DescribeShape(const Model::Input& input) {
  std::string text;
  for (int axis = 0; axis < input.shape->rank(); ++axis) {
    const bool named = axis < std::ssize(input.dim_names) && !input.dim_names[axis].empty();
    const int64_t dim = (*input.shape)[axis];
    text += Text(axis > 0 ? ", " : "", dim >= 0 ? Text(dim) : named ? input.dim_names[axis] : "?");
  }
  return "[" + text + "]";
}

absl::Status CheckOutputBuffers(const Program& program, const std::vector<Tensor>& buffers,
                                const Feeds& feeds) {
  if (buffers.empty()) return absl::OkStatus();
  if (buffers.size() != program.outputs.size()) {
    return Invalid("the model has ", program.outputs.size(), " outputs, but was given ",
                   buffers.size(), " buffers");
  }
  std::vector<std::pair<const Tensor*, const std::string*>> by_address;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (!buffers[i]) continue;
    const Value& output = program.graph.values[program.outputs[i].value];
    if (IsOnDevice(buffers[i])) {
      return Invalid("the buffer of the output '", output.name, "' is in a device's memory");
    }
    if (output.type)
      ALIQUOT_RETURN_IF_ERROR(CheckOutputBuffer(buffers[i], *output.type, output.name));
    if (buffers[i].bytes() > 0) by_address.emplace_back(&buffers[i], &output.name);
    for (const auto& [name, feed] : feeds) {
      if (buffers[i].Overlaps(feed)) {
        return Invalid("the buffer of the output '", output.name, "' overlaps the input '", name,
                       "'");
      }
    }
  }
  std::ranges::sort(by_address, {}, [](const auto& entry) { return entry.first->raw(); });
  const auto clash = std::ranges::adjacent_find(
      by_address, [](const auto& a, const auto& b) { return a.first->Overlaps(*b.first); });
  if (clash == by_address.end()) return absl::OkStatus();
  return Invalid("the buffers of the outputs '", *clash[0].second, "' and '", *clash[1].second,
                 "' overlap");
}

absl::StatusOr<std::vector<const Tensor*>> ModelState::MatchFeeds(const Feeds& feeds) const {
  std::vector<const Tensor*> matched(inputs.size());
  std::map<std::string_view, int64_t> named_dims;
  // Of a model that is two in one, each ignores some inputs, which callers fill with anything.
  const bool takes_placeholders = !graph.nodes.empty() && graph.nodes.back().op == "If";
  size_t known = 0;
  absl::Status missing;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto given = feeds.find(inputs[i].name);
    known += given != feeds.end() ? 1 : 0;
    const Tensor& feed = given != feeds.end() ? given->second : graph.inputs[i].fallback;
    if (feed) {
      if (takes_placeholders) named_dims.clear();
      ALIQUOT_RETURN_IF_ERROR(CheckFeed(inputs[i], feed, inputs, named_dims));
      if (input_is_read[i]) matched[i] = &feed;
    } else if (input_is_read[i]) {
      missing.Update(Invalid("the input '", inputs[i].name, "' was not given"));
    }
  }
  if (known < feeds.size()) {
    for (const auto& [name, feed] : feeds) {
      if (std::ranges::count(inputs, name, &Model::Input::name) == 0) {
        return Invalid("the model has no input '", name, "'");
      }
    }
  }
  if (!missing.ok()) return missing;
  return matched;
}

absl::StatusOr<std::shared_ptr<const Program>> ModelState::ProgramFor(const Feeds& feeds) {
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<const Tensor*> matched, MatchFeeds(feeds));
  ALIQUOT_ASSIGN_OR_RETURN(Planned planned, plans.For(graph, matched, arenas.largest_bytes()));
  return std::move(planned.program);
}

absl::StatusOr<std::shared_ptr<const Program>> ModelState::ProgramFor(std::vector<Shape> shapes) {
  std::vector<FeedForm> forms(shapes.size());
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (input_is_read[i]) forms[i].shape = std::move(shapes[i]);
  }
  ALIQUOT_ASSIGN_OR_RETURN(Planned planned, plans.For(graph, std::move(forms), 0));
  return std::move(planned.program);
}

absl::Status ModelState::VisitPrograms(const Feeds& feeds, Visitor visit) {
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<const Tensor*> matched, MatchFeeds(feeds));
  const auto run_stage = [&](const Stages::Turn& turn) -> absl::StatusOr<StepResult> {
    ALIQUOT_RETURN_IF_ERROR(visit(*turn.planned.program, turn.feeds));
    return turn.is_last ? StepResult() : Run(turn.planned, turn.feeds, {});
  };
  return stages.Run(matched, nullptr, run_stage).status();
}

absl::StatusOr<StepResult> ModelState::Run(const Feeds& feeds, const RunOptions& run) {
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<const Tensor*> matched, MatchFeeds(feeds));
  const auto run_stage = [&](const Stages::Turn& turn) -> absl::StatusOr<StepResult> {
    if (!turn.is_last) return Run(turn.planned, turn.feeds, {.events = turn.events});
    const Program& program = *turn.planned.program;
    ALIQUOT_RETURN_IF_ERROR(CheckOutputBuffers(program, run.outputs, feeds));
    return Run(turn.planned, turn.feeds, {fed_back.Fill(*this, program, run.outputs), turn.events});
  };
  absl::StatusOr<StepResult> result = stages.Run(matched, run.events, run_stage);
  if (!result.ok()) return total_limit.Explain(result.status());
  return result;
}

absl::StatusOr<StepResult> ModelState::Run(const Program& program, const Feeds& feeds,
                                           const RunOptions& run) {
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<const Tensor*> matched, MatchFeeds(feeds));
  ALIQUOT_RETURN_IF_ERROR(CheckOutputBuffers(program, run.outputs, feeds));
  return Run(Planned{{std::shared_ptr<void>(), &program}}, matched, run);
}

absl::StatusOr<StepResult> ModelState::Run(const Planned& planned,
                                           std::span<const Tensor* const> feeds,
                                           const RunOptions& run) {
  ALIQUOT_RETURN_IF_ERROR(total_limit.Check(planned.program->arena_bytes, plans.bytes()));
  ALIQUOT_ASSIGN_OR_RETURN(StoragePin arena, arenas.Take(planned.program->arena_bytes));
  const ThreadCount threads(options.threads);
  const CodeCache::Scope code(plans.code());
  absl::StatusOr<StepResult> result = Step::Run(*planned.program, options, feeds, run,
                                                {next_step++, arena, &scopes, planned.held_bytes});
  arenas.GiveBack(std::move(arena));
  if (code.grew()) plans.Shrink();
  if (!result.ok()) return total_limit.Explain(result.status());
  StepStats& stats = result->stats;
  stats.plan_ms = planned.milliseconds + code.generating_ms();
  stats.cache_bytes = plans.bytes();
  stats.weight_bytes = weight_bytes;
  stats.mapped_bytes = mapped_bytes;
  stats.resident_bytes = PeakResidentBytes();
  return result;
}

}  // namespace internal

Model::Model(std::unique_ptr<internal::ModelState> state) : state_(std::move(state)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

const std::vector<Model::Input>& Model::inputs() const { return state_->inputs; }
const std::vector<std::string>& Model::output_names() const { return state_->output_names; }

absl::StatusOr<StepResult> Model::Run(const Feeds& feeds, const RunOptions& options) const {
  return state_->Run(feeds, options);
}

size_t Model::Trim() const {
  const size_t bytes = state_->arenas.Trim() + state_->fed_back.Trim();
  state_->plans.Trim();
  state_->options.allocator->Trim();
  return bytes;
}

}  // namespace aliquot
