#include "aliquot/runtime/model.h"

#include <algorithm>

#include "kernels/threads.h"
#include "runtime/graph/dim_names.h"
#include "runtime/graph/graph_index.h"
#include "runtime/model/model_state.h"
#include "runtime/weights/constants.h"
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

// The caller's buffers, and pooled ones for the outputs that it is likely to feed back.
class CallersOutputs final : public OutputPlacer {
 public:
  CallersOutputs(ModelState& model, const Feeds& feeds, const std::vector<Tensor>& buffers)
      : model_(model), feeds_(feeds), buffers_(buffers) {}

  absl::StatusOr<std::vector<Tensor>> Place(const Program& program, bool /*is_whole*/) override {
    ALIQUOT_RETURN_IF_ERROR(CheckOutputBuffers(program, buffers_, feeds_));
    return model_.fed_back.Fill(model_, program, buffers_);
  }

 private:
  ModelState& model_;
  const Feeds& feeds_;
  const std::vector<Tensor>& buffers_;
};

}  // namespace

ModelState::ModelState(PackedGraph packed, ModelOptions given)
    : options(std::move(given)),
      graph(std::move(packed.graph)),
      outputs(std::move(packed.outputs)),
      metadata(std::move(packed.metadata)),
      mapped_bytes(packed.mapped_bytes),
      weight_bytes(mapped_bytes == 0 ? ConstantBytes(graph) : 0),
      narrowed_bytes(packed.narrowed_bytes),
      folded_defaults(std::move(packed.folded_defaults)) {
  if (packed.mapping.size() > options.weight_window.value_or(SIZE_MAX)) {
    window = std::make_unique<WeightWindow>(packed.mapping, *options.weight_window);
  }
  const GraphIndex index(graph);
  for (const GraphInput& input : graph.inputs) {
    const bool read = !index.readers(input.value).empty() || index.is_output(input.value);
    input_is_read.push_back(read);
    inputs.push_back({graph.values[input.value].name, input.dtype, input.shape, input.dim_names,
                      read && !input.fallback, static_cast<bool>(input.fallback)});
  }
  for (const Model::Output& output : outputs) output_names.push_back(output.name);
}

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

absl::StatusOr<std::vector<const Tensor*>> ModelState::MatchFeeds(
    const Feeds& feeds, const std::vector<bool>& held) const {
  std::vector<const Tensor*> matched(inputs.size());
  std::map<std::string_view, int64_t> named_dims;
  // Of a model that is two in one, each ignores some inputs, which callers fill with anything.
  const bool takes_placeholders = !graph.nodes.empty() && graph.nodes.back().bodies.size() == 2 &&
                                  FindOp(graph.nodes.back().op)->chooses_body;
  size_t known = 0;
  absl::Status missing;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto given = feeds.find(inputs[i].name);
    if (!held.empty() && held[i]) {
      if (given == feeds.end()) continue;
      return Invalid("the input '", inputs[i].name, "' is in the state, so it cannot be fed too");
    }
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
      if (std::ranges::count(folded_defaults, name, &DeclaredOutput::name) > 0) {
        return Invalid(
            "the default of the input '", name, "' was packed as a weight. To feed it with a ",
            "state, or to a model made from bytes, name it as a feed when you load the model");
      }
      if (std::ranges::count(inputs, name, &Model::Input::name) == 0) {
        return Invalid("the model has no input '", name, "'");
      }
    }
  }
  if (!missing.ok()) return missing;
  return matched;
}

absl::StatusOr<StepResult> ModelState::Run(const Feeds& feeds, const RunOptions& run,
                                           const StageVisitor* visit) {
  ALIQUOT_ASSIGN_OR_RETURN(const std::vector<const Tensor*> matched, MatchFeeds(feeds));
  CallersOutputs placer(*this, feeds, run.outputs);
  return RunStep(*this, {stages, matched, run, placer, nullptr, visit});
}

absl::StatusOr<Planned> ModelState::PlanSmallest(const Room& room, const Context& context) {
  std::vector<FeedForm> forms(inputs.size());
  for (size_t i = 0; i < forms.size(); ++i) {
    if (!input_is_read[i]) continue;
    if (!inputs[i].shape) return Invalid("the input '", inputs[i].name, "' has no shape");
    forms[i].type = TensorType{inputs[i].dtype, *inputs[i].shape};
    std::ranges::replace(forms[i].type->shape, kAnyDim, 1);
  }
  const ThreadCount threads(options.threads);
  return plans.For({.graph = graph, .room = room, .may_stage = true}, forms, context);
}

Stages& ModelState::StagesOf(const Graph& carrying_graph) {
  const Lock lock(mutex_);
  return carrying_stages_.try_emplace(&carrying_graph, carrying_graph, plans).first->second;
}

}  // namespace internal

Model::Model(std::unique_ptr<internal::ModelState> state) : state_(std::move(state)) {}
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

const std::vector<Model::Input>& Model::inputs() const { return state_->inputs; }
const std::vector<std::string>& Model::output_names() const { return state_->output_names; }

absl::StatusOr<StepResult> Model::Run(const Feeds& feeds, const RunOptions& options) const {
  if (state_->fed_defaults == nullptr) return state_->Run(feeds, options);
  ALIQUOT_ASSIGN_OR_RETURN(const auto other, state_->fed_defaults->ModelFor(feeds, options.stop));
  return (other != nullptr ? other->state_ : state_)->Run(feeds, options);
}

size_t Model::Trim() const {
  const size_t bytes = state_->arenas.Trim() + state_->fed_back.Trim();
  state_->plans.Trim();
  state_->options.allocator->Trim();
  return bytes;
}

}  // namespace aliquot
