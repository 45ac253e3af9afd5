// aliquot._runtime: loads and runs models. `_runtime.pyi` gives the signatures.
#include "aliquot/allocator/status.h"
#include "aliquot/runtime/model.h"
#include "aliquot/runtime/state.h"
#include "bindings/python/capsule.h"
#include "bindings/python/loans.h"
#include "bindings/python/state_functions.h"
#include "bindings/python/tensor_object.h"
#include "runtime/model/load.h"

namespace aliquot::python {
namespace {

const Model& ToModel(PyObject* capsule) { return FromCapsule<Model>(capsule, kModelCapsule); }

Object Load(PyObject* args) {
  const char* path = nullptr;
  const char* cache_dir = nullptr;
  PyObject *feeds = nullptr, *fetches = nullptr, *limit = nullptr, *total_limit = nullptr;
  PyObject* allocator = nullptr;
  int prefer_memory = 0, alias = 0, forward = 0, plan = 0;
  ModelOptions options;
  Parse(args, "yOOipOOyOppp", &path, &feeds, &fetches, &options.threads, &prefer_memory, &limit,
        &total_limit, &cache_dir, &allocator, &alias, &forward, &plan);
  options.prefer = prefer_memory != 0 ? Prefer::kMemory : Prefer::kSpeed;
  options.memory_limit = ToOptionalInt(limit);
  options.total_memory_limit = ToOptionalInt(total_limit);
  options.cache_dir = cache_dir;
  if (allocator != Py_None) {
    options.allocator =
        static_cast<Allocator*>(PyCapsule_GetPointer(allocator, "aliquot.Allocator"));
    if (options.allocator == nullptr) throw Raised();
    options.weight_allocator = options.allocator;
  }
  options.alias = alias != 0;
  options.forward = forward != 0;
  options.plan = plan != 0;
  const internal::ImportOptions names{ToVector(feeds, ToName), ToVector(fetches, ToName)};

  return ToCapsule(
      ValueOrRaise(WithoutGil([&] { return internal::LoadModel(path, names, options); })),
      kModelCapsule);
}

Object FromInput(const Model::Input& input) {
  return Build("(OOOOO)", FromText(input.name).get(), FromText(NameOf(input.dtype)).get(),
               (input.shape ? ToTuple(*input.shape, FromInt) : None()).get(),
               ToTuple(input.dim_names, FromText).get(), input.required ? Py_True : Py_False);
}

Object Describe(PyObject* args) {
  PyObject* capsule = nullptr;
  Parse(args, "O", &capsule);
  const Model& model = ToModel(capsule);
  return Build("(OOO)", ToTuple(model.inputs(), FromInput).get(),
               ToTuple(model.output_names(), FromText).get(),
               ToTuple(model.warnings(), FromText).get());
}

Object Run(PyObject* args) {
  PyObject *capsule = nullptr, *names = nullptr, *arrays = nullptr, *buffers = nullptr;
  PyObject* carried = nullptr;
  Parse(args, "OOOOO", &capsule, &carried, &names, &arrays, &buffers);
  State* state = carried == Py_None ? nullptr : &FromCapsule<State>(carried, kStateCapsule);
  const Model& model = ToModel(capsule);
  Loans loans;
  const auto tensors = ToVector(arrays, [&](PyObject* array) { return loans.Borrow(array, 0); });
  Feeds feeds;
  size_t index = 0;
  for (const std::string& name : ToVector(names, ToName)) feeds[name] = tensors.at(index++);
  const RunOptions options{
      ToVector(buffers, [&](PyObject* array) { return loans.Borrow(array, PyBUF_WRITABLE); })};

  const StepResult result = ValueOrRaise(WithoutGil(
      [&] { return state != nullptr ? state->Run(feeds, options) : model.Run(feeds, options); }));
  const StepStats& stats = result.stats;
  return Build("(O(kkkklkkkkkd))", ToTuple(result.outputs, FromTensor).get(), stats.arena_bytes,
               stats.unplanned_bytes, stats.live_bytes, stats.copied_bytes, stats.forwarded,
               stats.weight_bytes, stats.mapped_bytes, stats.state_bytes, stats.cache_bytes,
               stats.resident_bytes, stats.plan_ms);
}

Object Trim(PyObject* args) {
  PyObject* capsule = nullptr;
  Parse(args, "O", &capsule);
  return Build("k", ToModel(capsule).Trim());
}

PyMethodDef functions[] = {
    Entry<Load>("load"), Entry<Describe>("describe"), Entry<Run>("run"), Entry<Trim>("trim"), {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "aliquot._runtime", nullptr, -1, functions};

Object MakeModule() {
  Object module = Own(PyModule_Create(&definition));
  AddTensorType(module.get());
  AddStateFunctions(module.get());
  return module;
}

}  // namespace
}  // namespace aliquot::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python fixes the name.
PyMODINIT_FUNC PyInit__runtime() { return aliquot::python::Translate(aliquot::python::MakeModule); }
