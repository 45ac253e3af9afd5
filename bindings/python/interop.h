// What both extensions need to talk to Python. They use the stable ABI, so one build serves every
// Python from 3.11 on. Everything here needs the GIL unless it says otherwise.
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "aliquot/scoped/tensor.h"

namespace aliquot::python {

// Thrown once a Python exception is set, and caught by Entry.
struct Raised {};

struct DropReference {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Object = std::unique_ptr<PyObject, DropReference>;

// Takes over the new reference that a call returned, or throws if that failed.
inline Object Own(PyObject* result) {
  if (result == nullptr) throw Raised();
  return Object(result);
}

inline Object None() { return Object(Py_NewRef(Py_None)); }

template <typename... Values>
Object Build(const char* format, Values... values) {
  return Own(Py_BuildValue(format, values...));
}

template <typename... Targets>
void Parse(PyObject* tuple, const char* format, Targets*... targets) {
  if (PyArg_ParseTuple(tuple, format, targets...) == 0) throw Raised();
}

[[noreturn]] void Raise(PyObject* type, const char* message);
[[noreturn]] void Raise(const absl::Status& status);

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  if (!result.ok()) Raise(result.status());
  return *std::move(result);
}

int64_t ToInt(PyObject* number);
std::optional<int64_t> ToOptionalInt(PyObject* number);
Shape ToShape(PyObject* sequence);
DType ToDType(const char* name);

// Bytes that are not UTF-8 survive, as in file names.
Object FromText(std::string_view text);

// What `convert` makes of each item.
template <typename Function>
auto ToVector(PyObject* sequence, Function convert) {
  const Object items = Own(PySequence_Tuple(sequence));
  std::vector<std::invoke_result_t<Function, PyObject*>> values;
  values.reserve(PyTuple_Size(items.get()));
  for (Py_ssize_t i = 0; i < PyTuple_Size(items.get()); ++i) {
    values.push_back(convert(PyTuple_GetItem(items.get(), i)));
  }
  return values;
}

template <typename Values, typename Function>
Object ToTuple(const Values& values, Function convert) {
  Object tuple = Own(PyTuple_New(std::ssize(values)));
  Py_ssize_t index = 0;
  for (const auto& value : values) PyTuple_SetItem(tuple.get(), index++, convert(value).release());
  return tuple;
}

inline Object FromInt(int64_t value) { return Own(PyLong_FromLongLong(value)); }

// Calls `function`, which must not touch Python, while other threads run.
template <typename Function>
auto WithoutGil(Function function) {
  PyThreadState* const state = PyEval_SaveThread();
  std::optional<std::invoke_result_t<Function>> result;
  std::exception_ptr error;
  try {
    result.emplace(function());
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  // Not in a destructor: at shutdown this ends a daemon thread by unwinding it.
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
  return *std::move(result);
}

// Calls `function`, and turns what it throws into a Python exception and a null result.
template <typename Function>
PyObject* Translate(Function function) try {
  return function().release();
} catch (const Raised&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

// A function of a module, which takes its arguments as a tuple.
template <Object (*kFunction)(PyObject*)>
constexpr PyMethodDef Entry(const char* name) {
  return {name,
          [](PyObject*, PyObject* args) { return Translate([args] { return kFunction(args); }); },
          METH_VARARGS, nullptr};
}

}  // namespace aliquot::python
