#include "bindings/python/tracing/functions.h"

#include <absl/container/node_hash_set.h>

#include "bindings/python/tracing/activity.h"
#include "bindings/python/tracing/numpy_arrays.h"
#include "bindings/python/tracing/tracer.h"

namespace aliquot::python {
namespace {

Tracer& LatestTracer() {
  if (Tracer::Latest() == nullptr) Raise(PyExc_RuntimeError, "nothing is being traced");
  return *Tracer::Latest();
}

Object ObserverTableAddress(PyObject*) {
  LatestTracer();
  return Build("k", reinterpret_cast<uintptr_t>(&Activity::Table()));
}

Object TraceArrays(PyObject* args) {
  PyObject* type = nullptr;
  int active = 0;
  Parse(args, "Op", &type, &active);
  LatestTracer();
  WatchArrays(type, active != 0);
  return None();
}

Object TraceEnterModule(PyObject* args) {
  static auto& paths = *new absl::node_hash_set<std::string>;  // The GIL guards it.
  const char* path = nullptr;
  Parse(args, "s", &path);
  LatestTracer();
  const bool begins_pass = Activity::OfThisThread().EnterModule(*paths.emplace(path).first);
  return Own(PyBool_FromLong(begins_pass ? 1 : 0));
}

Object TraceLeaveModule(PyObject*) {
  Activity::OfThisThread().LeaveModule();
  return None();
}

Object TraceOptimizer(PyObject* args) {
  uintptr_t optimizer = 0;
  int begins = 0;
  Parse(args, "kp", &optimizer, &begins);
  Activity::OfThisThread().SetOptimizing(begins != 0);
  if (begins != 0) {
    LatestTracer().BeginOptimizer(optimizer);
  } else {
    LatestTracer().EndOptimizer();
  }
  return None();
}

// Its texts are those of the tuple.
NamedTensor ToNamedTensor(PyObject* tuple) {
  NamedTensor tensor;
  uintptr_t address = 0, offset = 0;
  const char *name = nullptr, *module = nullptr, *dtype = nullptr;
  PyObject* shape = nullptr;
  Parse(tuple, "kkkbsssO", &address, &offset, &tensor.bytes, &tensor.role, &name, &module, &dtype,
        &shape);
  tensor.address = reinterpret_cast<const void*>(address);
  tensor.block = reinterpret_cast<const void*>(address - offset);
  tensor.name = name;
  tensor.module = module;
  tensor.dtype = dtype;
  tensor.shape = ToVector(shape, ToInt);
  return tensor;
}

Object TraceTensors(PyObject* args) {
  uintptr_t owner = 0;
  PyObject* tensors = nullptr;
  Parse(args, "kO!", &owner, &PyList_Type, &tensors);
  LatestTracer().Name(owner, ToVector(tensors, ToNamedTensor));
  return None();
}

Object TraceKnows(PyObject* args) {
  PyObject* addresses = nullptr;
  Parse(args, "O", &addresses);
  const auto to_address = [](PyObject* item) { return reinterpret_cast<const void*>(ToInt(item)); };
  return Own(PyBool_FromLong(LatestTracer().AreNamed(ToVector(addresses, to_address)) ? 1 : 0));
}

Object TraceUnbuffered(PyObject*) {
  LatestTracer().WriteThrough();
  return None();
}

PyMethodDef tracing_functions[] = {Entry<ObserverTableAddress>("observer_table"),
                                   Entry<TraceArrays>("trace_arrays"),
                                   Entry<TraceEnterModule>("trace_enter_module"),
                                   Entry<TraceLeaveModule>("trace_leave_module"),
                                   Entry<TraceOptimizer>("trace_optimizer"),
                                   Entry<TraceTensors>("trace_tensors"),
                                   Entry<TraceKnows>("trace_knows"),
                                   Entry<TraceUnbuffered>("trace_unbuffered"),
                                   {}};

}  // namespace

void AddTracingFunctions(PyObject* module) {
  if (PyModule_AddFunctions(module, tracing_functions) != 0) throw Raised();
}

}  // namespace aliquot::python
