// aliquot._runtime: loads and runs models. `_runtime.pyi` gives the signatures.
#include "aliquot/runtime/model.h"
#include "aliquot/runtime/state.h"
#include "bindings/cores.h"
#include "bindings/python/arrays.h"
#include "bindings/python/capsule.h"
#include "bindings/python/interrupt.h"
#include "bindings/python/keywords.h"
#include "bindings/python/model_host.h"
#include "bindings/python/state_functions.h"
#include "bindings/python/tensor_object.h"
#include "runtime/model/load.h"
#include "runtime/model/model_state.h"
#include "runtime/model/step_report.h"

namespace aliquot::python {
namespace {

constexpr char kStopCapsule[] = "aliquot.Stop";

const Model& ToModel(PyObject* capsule) { return FromCapsule<Model>(capsule, kModelCapsule); }

template <typename T>
T* FromCapsuleOrNone(PyObject* capsule, const char* name) {
  return capsule == Py_None ? nullptr : &FromCapsule<T>(capsule, name);
}

ModelOptions ToModelOptions(Keywords& given) {
  ModelOptions options;
  options.threads =
      static_cast<int>(std::clamp<int64_t>(ToInt(given["threads"]), INT_MIN, INT_MAX));
  options.prefer = ToBool(given["prefer_memory"]) ? Prefer::kMemory : Prefer::kSpeed;
  options.memory_limit = ToOptionalInt(given["memory_limit"]);
  options.total_memory_limit = ToOptionalInt(given["total_memory_limit"]);
  options.cache_dir = ToBytes(given["cache_dir"]);
  options.weight_window = ToOptionalInt(given["weight_window"]);
  if (PyObject* seed = given["seed"]; seed != Py_None) {
    options.seed = PyLong_AsUnsignedLongLong(seed);
    if (PyErr_Occurred() != nullptr) throw Raised();
  }
  options.alias = ToBool(given["alias"]);
  options.forward = ToBool(given["forward"]);
  options.plan = ToBool(given["plan"]);
  if (const auto* host = FromCapsuleOrNone<ModelHost>(given["host"], ModelHost::kCapsule)) {
    options.allocator = options.weight_allocator = host->allocator;
    options.arena_allocator = host->arenas;
    options.keep_arenas = false;
  }
  return options;
}

// The bytes of a model, or its path. Valid while the arguments are.
struct GivenModel {
  explicit GivenModel(Keywords& given)
      : text(ToBytes(given["model"])), is_path(ToBool(given["is_path"])) {}

  std::span<const std::byte> bytes() const { return as_bytes(std::span(text)); }
  internal::ModelSource Open() const {
    return is_path ? ValueOrRaise(internal::OpenModel(std::string(text)))
                   : internal::ModelSource(bytes(), {});
  }

  std::string_view text;
  bool is_path;
};

Object Load(Keywords& given) {
  ModelOptions options = ToModelOptions(given);
  std::vector<std::string> external_files;
  const internal::ImportOptions import{.feeds = ToVector(given["feeds"], ToName),
                                       .fetches = ToVector(given["fetches"], ToName),
                                       .external_files = &external_files};
  const GivenModel model(given);
  const auto load = [&](std::stop_token stop) {
    options.stop = std::move(stop);
    return model.is_path ? internal::LoadModel(std::string(model.text), import, options)
                         : internal::LoadModel(model.bytes(), import, options);
  };
  Object loaded = ToCapsule(Interruptibly({}, load), kModelCapsule);
  return Record(
      {{"model", std::move(loaded)}, {"external_files", ToTuple(external_files, FromText)}});
}

Object Outline(Keywords& given) {
  internal::ModelSource source = GivenModel(given).Open();
  const std::string outline = ValueOrRaise(internal::OutlineOnnxModel(source));
  return Own(PyBytes_FromStringAndSize(outline.data(), std::ssize(outline)));
}

Object HasAllOps(Keywords& given) {
  internal::ModelSource source = GivenModel(given).Open();
  return FromBool(internal::CheckOnnxOps(source).ok());
}

// A dimension that may vary is its name, or None.
Object FromDeclaredShape(const std::optional<Shape>& shape, const std::vector<std::string>& names) {
  if (!shape) return None();
  size_t axis = 0;
  return ToTuple(*shape, [&](int64_t size) {
    const std::string_view name = axis < names.size() ? names[axis] : std::string_view();
    ++axis;
    return size >= 0 ? FromInt(size) : name.empty() ? None() : FromText(name);
  });
}

Object FromInput(const Model::Input& input) {
  return Record({{"name", FromText(input.name)},
                 {"dtype", FromText(NameOf(input.dtype))},
                 {"shape", FromDeclaredShape(input.shape, input.dim_names)},
                 {"required", FromBool(input.required)},
                 {"has_default", FromBool(input.has_default)}});
}

Object FromOutput(const Model::Output& output) {
  return Record({{"name", FromText(output.name)},
                 {"dtype", output.dtype ? FromText(NameOf(*output.dtype)) : None()},
                 {"shape", FromDeclaredShape(output.shape, output.dim_names)}});
}

Object Describe(Keywords& given) {
  const Model& model = ToModel(given["model"]);
  return Record(
      {{"inputs", ToTuple(model.inputs(), FromInput)},
       {"outputs", ToTuple(model.outputs(), FromOutput)},
       {"folded_defaults", ToTuple(internal::ModelState::Of(model).folded_defaults, FromOutput)},
       {"metadata", FromTextMap(model.metadata())},
       {"warnings", ToTuple(model.warnings(), FromText)}});
}

Object FromStats(const StepStats& stats) {
  const auto from_number = []<typename Number>(Number number) {
    if constexpr (std::is_integral_v<Number>) {
      return FromInt(static_cast<int64_t>(number));
    } else {
      return Own(PyFloat_FromDouble(number));
    }
  };
  Object record = Record({});
  for (const auto& [name, value] : internal::FiguresOf(stats)) {
    AddField(record.get(), {name, std::visit(from_number, value)});
  }
  return record;
}

// `convert` is called with the name and the value of each feed that is not an array.
Feeds ToFeeds(PyObject* mapping, PyObject* convert, Loans& loans) {
  const Object items = Own(PyMapping_Items(mapping));
  Feeds feeds;
  for (Py_ssize_t i = 0; i < PyList_Size(items.get()); ++i) {
    PyObject *name = nullptr, *value = nullptr;
    PyObject* const item = PyList_GetItem(items.get(), i);
    if (PyArg_UnpackTuple(item, "feed", 2, 2, &name, &value) == 0) throw Raised();
    feeds[ToName(name)] =
        loans.Read(IsArray(value) ? value : Own(PyObject_CallObject(convert, item)).get());
  }
  return feeds;
}

Object Run(Keywords& given) {
  const Model& model = ToModel(given["model"]);
  auto* const state = FromCapsuleOrNone<State>(given["state"], kStateCapsule);
  Loans loans;
  const Feeds feeds = ToFeeds(given["feeds"], given["convert"], loans);
  RunOptions options{ToVector(given["out"], [&](PyObject* array) { return loans.Write(array); })};
  const bool reports = options.measure_process = ToBool(given["report"]);
  if (const auto* host = FromCapsuleOrNone<ModelHost>(given["host"], ModelHost::kCapsule)) {
    options.events = host->events;
  }
  const auto* const source = FromCapsuleOrNone<std::stop_source>(given["stop"], kStopCapsule);

  const auto run = [&](std::stop_token stop) {
    options.stop = std::move(stop);
    return state != nullptr ? state->Run(feeds, options) : model.Run(feeds, options);
  };
  const StepResult result =
      Interruptibly(source != nullptr ? source->get_token() : std::stop_token(), run);
  return Record({{"outputs", ToTuple(result.outputs, ToArray)},
                 {"stats", reports ? FromStats(result.stats) : None()}});
}

Object Trim(Keywords& given) {
  return FromInt(static_cast<int64_t>(ToModel(given["model"]).Trim()));
}

Object NewStop(Keywords&) { return ToCapsule(std::stop_source(), kStopCapsule); }

Object RequestStop(Keywords& given) {
  FromCapsule<std::stop_source>(given["stop"], kStopCapsule).request_stop();
  return None();
}

Object CountCores(Keywords&) { return FromInt(internal::UsableCores()); }

Object MakeModule() {
  static PyMethodDef functions[] = {Entry<Load>("load"),
                                    Entry<Outline>("outline"),
                                    Entry<HasAllOps>("has_all_ops"),
                                    Entry<Describe>("describe"),
                                    Entry<Run>("run"),
                                    Entry<Trim>("trim"),
                                    Entry<NewStop>("new_stop"),
                                    Entry<RequestStop>("request_stop"),
                                    Entry<CountCores>("usable_cores"),
                                    {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "aliquot._runtime", nullptr, -1,
                                   functions};
  Object module = Own(PyModule_Create(&definition));
  FindMainThread();
  AddTensorType(module.get());
  AddStateFunctions(module.get());
  return module;
}

}  // namespace
}  // namespace aliquot::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python fixes the name.
PyMODINIT_FUNC PyInit__runtime() { return aliquot::python::Translate(aliquot::python::MakeModule); }
