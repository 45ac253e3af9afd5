#include <algorithm>
#include <deque>

#include "aliquot/allocator/status.h"
#include "aliquot/bindings/model.h"
#include "aliquot/runtime/state.h"
#include "bindings/c_errors.h"
#include "runtime/formats/model_file.h"
#include "runtime/model/resident.h"
#include "runtime/model/step_report.h"

struct aliquot_stop {
  std::stop_source source;
};

struct aliquot_model {
  std::shared_ptr<const aliquot::Model> model;
  // These point into it.
  std::vector<aliquot_port> inputs, outputs;
  std::deque<std::vector<const char*>> size_names;
  std::vector<const char*> metadata;
};

struct aliquot_state {
  std::shared_ptr<const aliquot::Model> model;
  aliquot::State state;
};

struct aliquot_result {
  aliquot::StepResult step;
  std::vector<std::string> names;
  std::vector<aliquot_tensor> outputs;
};

namespace aliquot::c {
namespace {

absl::Status CheckGiven(const auto*... arguments) {
  return ((arguments != nullptr) && ...) ? absl::OkStatus() : Invalid("an argument is null");
}

std::stop_token TokenOf(const aliquot_stop* stop) {
  return stop != nullptr ? stop->source.get_token() : std::stop_token();
}

ModelOptions OptionsFrom(const aliquot_model_options* given) {
  ModelOptions options;
  if (given == nullptr) return options;
  const auto unless_zero = [](size_t bytes) {
    return bytes > 0 ? std::optional(bytes) : std::nullopt;
  };
  if (given->threads != 0) options.threads = given->threads;
  if (given->prefer_memory != 0) options.prefer = Prefer::kMemory;
  options.memory_limit = unless_zero(given->memory_limit);
  options.total_memory_limit = unless_zero(given->total_memory_limit);
  if (given->cache_dir != nullptr) options.cache_dir = given->cache_dir;
  options.weight_window = unless_zero(given->weight_window);
  if (given->seed != nullptr) options.seed = *given->seed;
  options.stop = TokenOf(given->stop);
  return options;
}

template <typename Declared>
aliquot_port PortOf(const Declared& declared, std::optional<DType> dtype, aliquot_model& owner) {
  const std::optional<Shape>& shape = declared.shape;
  std::vector<const char*>& names = owner.size_names.emplace_back();
  for (const std::string& name : declared.dim_names) names.push_back(name.c_str());
  names.resize(shape ? shape->size() : 0, "");
  return {declared.name.c_str(), dtype ? static_cast<aliquot_type>(*dtype) : ALIQUOT_UNKNOWN_TYPE,
          shape ? shape->rank() : -1, shape ? shape->data() : nullptr, names.data()};
}

absl::Status HandOver(absl::StatusOr<Model> loaded, aliquot_model** result) {
  ALIQUOT_RETURN_IF_ERROR(loaded.status());
  auto handle = std::make_unique<aliquot_model>();
  handle->model = std::make_shared<const Model>(*std::move(loaded));
  for (const Model::Input& input : handle->model->inputs()) {
    handle->inputs.emplace_back(PortOf(input, input.dtype, *handle)).required =
        input.required ? 1 : 0;
  }
  for (const Model::Output& output : handle->model->outputs()) {
    handle->outputs.push_back(PortOf(output, output.dtype, *handle));
  }
  for (const auto& [key, value] : handle->model->metadata()) {
    handle->metadata.insert(handle->metadata.end(), {key.c_str(), value.c_str()});
  }
  *result = handle.release();
  return absl::OkStatus();
}

absl::Status HandOver(absl::StatusOr<StepResult> step, std::vector<std::string> names,
                      aliquot_result** result) {
  ALIQUOT_RETURN_IF_ERROR(step.status());
  auto handle =
      std::make_unique<aliquot_result>(aliquot_result{*std::move(step), std::move(names)});
  for (const Tensor& output : handle->step.outputs) {
    handle->outputs.push_back({handle->names[handle->outputs.size()].c_str(),
                               static_cast<aliquot_type>(output.dtype()), output.shape().size(),
                               output.shape().data(), output.raw()});
  }
  *result = handle.release();
  return absl::OkStatus();
}

absl::StatusOr<TensorType> TypeOf(const aliquot_tensor& tensor) {
  if (tensor.type > ALIQUOT_BFLOAT16 || SizeOf(static_cast<DType>(tensor.type)) == 0) {
    return Invalid("the number ", static_cast<int>(tensor.type), " names no type");
  }
  if (tensor.rank > 0 && tensor.shape == nullptr) return Invalid("the shape is null");
  TensorType type{static_cast<DType>(tensor.type), Shape(tensor.shape, tensor.shape + tensor.rank)};
  ALIQUOT_RETURN_IF_ERROR(ByteSize(type.dtype, type.shape).status());
  return type;
}

absl::StatusOr<Tensor> Borrow(const aliquot_tensor& tensor) {
  if (tensor.name == nullptr) return Invalid("a tensor has no name");
  const absl::StatusOr<TensorType> type = TypeOf(tensor);
  if (!type.ok()) return Annotate(type.status(), "'", tensor.name, "'");
  if (tensor.data == nullptr && type->bytes() > 0)
    return Invalid("'", tensor.name, "' has no data");
  return Tensor::Borrow(type->dtype, type->shape, const_cast<void*>(tensor.data));
}

// `runner` is a model or a state.
template <typename Runner>
absl::Status RunOneStep(Runner& runner, const aliquot_tensor* given, size_t count,
                        const aliquot_stop* stop, aliquot_result** result) {
  if (count > 0 && given == nullptr) return Invalid("the feeds are null");
  Feeds feeds;
  for (const aliquot_tensor& feed : std::span(given, count)) {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Borrow(feed));
    if (!feeds.emplace(feed.name, std::move(tensor)).second)
      return Invalid("'", feed.name, "' is fed twice");
  }
  return HandOver(runner.Run(feeds, {.stop = TokenOf(stop), .measure_process = false}),
                  runner.output_names(), result);
}

template <typename Handle, typename Item>
const Item* ListOf(const Handle* handle, std::vector<Item> Handle::* list, size_t* count,
                   size_t per_entry = 1) {
  if (count != nullptr) *count = handle != nullptr ? (handle->*list).size() / per_entry : 0;
  return handle != nullptr ? (handle->*list).data() : Refuse("the handle is null");
}

// Calls the function unless the check of its arguments has failed.
aliquot_status RunIf(const absl::Status& given, absl::FunctionRef<absl::Status()> function) {
  return Run([&] { return given.ok() ? function() : given; });
}

}  // namespace
}  // namespace aliquot::c

using namespace aliquot;
using namespace aliquot::c;

size_t aliquot_tensor_bytes(const aliquot_tensor* tensor) {
  size_t bytes = 0;
  RunIf(CheckGiven(tensor), [&]() -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(const TensorType type, TypeOf(*tensor));
    bytes = type.bytes();
    return absl::OkStatus();
  });
  return bytes;
}

aliquot_stop* aliquot_stop_create() {
  aliquot_stop* stop = nullptr;
  Run([&] { return stop = new aliquot_stop, absl::OkStatus(); });
  return stop;
}

void aliquot_stop_request(aliquot_stop* stop) {
  if (stop != nullptr) stop->source.request_stop();
}

void aliquot_stop_destroy(aliquot_stop* stop) { delete stop; }

aliquot_status aliquot_model_load(const char* path, const aliquot_model_options* options,
                                  aliquot_model** model) {
  return RunIf(CheckGiven(path, model),
               [&] { return HandOver(Model::Load(path, OptionsFrom(options)), model); });
}

aliquot_status aliquot_model_load_bytes(const void* onnx, size_t bytes,
                                        const aliquot_model_options* options,
                                        aliquot_model** model) {
  return RunIf(CheckGiven(onnx, model), [&] {
    return HandOver(
        Model::LoadBytes({static_cast<const std::byte*>(onnx), bytes}, OptionsFrom(options)),
        model);
  });
}

aliquot_status aliquot_model_check_ops(const char* path) {
  return RunIf(CheckGiven(path), [&]() -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(internal::ModelSource source, internal::OpenModel(path));
    return Annotate(internal::CheckOnnxOps(source), path);
  });
}

void aliquot_model_destroy(aliquot_model* model) { delete model; }

const aliquot_port* aliquot_model_inputs(const aliquot_model* model, size_t* count) {
  return ListOf(model, &aliquot_model::inputs, count);
}

const aliquot_port* aliquot_model_outputs(const aliquot_model* model, size_t* count) {
  return ListOf(model, &aliquot_model::outputs, count);
}

const char* const* aliquot_model_metadata(const aliquot_model* model, size_t* count) {
  return ListOf(model, &aliquot_model::metadata, count, 2);
}

size_t aliquot_model_trim(const aliquot_model* model) {
  return model != nullptr ? model->model->Trim() : 0;
}

aliquot_status aliquot_model_run(const aliquot_model* model, const aliquot_tensor* feeds,
                                 size_t count, const aliquot_stop* stop, aliquot_result** result) {
  return RunIf(CheckGiven(model, result),
               [&] { return RunOneStep(*model->model, feeds, count, stop, result); });
}

const aliquot_tensor* aliquot_result_outputs(const aliquot_result* result, size_t* count) {
  return ListOf(result, &aliquot_result::outputs, count);
}

aliquot_status aliquot_result_figure(const aliquot_result* result, const char* key, double* value) {
  return RunIf(CheckGiven(result, key, value), [&] {
    StepStats stats = result->step.stats;
    stats.resident_bytes = internal::PeakResidentBytes();  // Not in each step, which may be tiny.
    for (const internal::StepFigure& figure : internal::FiguresOf(stats)) {
      if (std::string_view(figure.name) != key) continue;
      *value = std::visit([](auto number) { return static_cast<double>(number); }, figure.value);
      return absl::OkStatus();
    }
    return Invalid("there is no figure '", key, "'");
  });
}

void aliquot_result_destroy(aliquot_result* result) { delete result; }

aliquot_status aliquot_state_create(const aliquot_model* model, const char* const* pairs,
                                    size_t count, aliquot_state** state) {
  return RunIf(CheckGiven(model, state), [&]() -> absl::Status {
    if (count > 0 && pairs == nullptr) return Invalid("the pairs are null");
    StatePairs named;
    for (size_t i = 0; i < count; ++i) {
      ALIQUOT_RETURN_IF_ERROR(CheckGiven(pairs[2 * i], pairs[2 * i + 1]));
      named[pairs[2 * i]] = pairs[2 * i + 1];
    }
    ALIQUOT_ASSIGN_OR_RETURN(State made, State::Create(*model->model, named));
    *state = new aliquot_state{model->model, std::move(made)};
    return absl::OkStatus();
  });
}

aliquot_status aliquot_state_clone(const aliquot_state* state, aliquot_state** clone) {
  return RunIf(CheckGiven(state, clone), [&] {
    *clone = new aliquot_state{state->model, state->state.Clone()};
    return absl::OkStatus();
  });
}

void aliquot_state_destroy(aliquot_state* state) { delete state; }

aliquot_status aliquot_state_run(aliquot_state* state, const aliquot_tensor* feeds, size_t count,
                                 const aliquot_stop* stop, aliquot_result** result) {
  return RunIf(CheckGiven(state, result),
               [&] { return RunOneStep(state->state, feeds, count, stop, result); });
}

int64_t aliquot_state_length(const aliquot_state* state) {
  return state != nullptr ? state->state.length() : State::kUnknownLength;
}

aliquot_status aliquot_state_get(const aliquot_state* state, const char* input,
                                 aliquot_result** result) {
  return RunIf(CheckGiven(state, input, result), [&]() -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor value, state->state.Get(input));
    return HandOver(StepResult{{std::move(value)}}, {input}, result);
  });
}

aliquot_status aliquot_state_set(aliquot_state* state, const aliquot_tensor* value) {
  return RunIf(CheckGiven(state, value), [&]() -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(const Tensor tensor, Borrow(*value));
    return state->state.Set(value->name, tensor);
  });
}

aliquot_status aliquot_state_truncate(aliquot_state* state, int64_t length) {
  return RunIf(CheckGiven(state), [&] { return state->state.Truncate(length); });
}

aliquot_status aliquot_state_reorder(aliquot_state* state, const int64_t* indices, size_t count) {
  return RunIf(CheckGiven(state, indices), [&] { return state->state.Reorder({indices, count}); });
}

aliquot_status aliquot_state_reset(aliquot_state* state) {
  return RunIf(CheckGiven(state), [&] { return state->state.Reset(), absl::OkStatus(); });
}
