// Checks that NumPy's ufuncs, reductions and products read no memory that is unwritten or freed.
//
// NumPy has no hook for this, and `a > b` looks up no name that could be patched. So the C function
// behind each callable is swapped, which leaves every object the one that it was.
#include <algorithm>
#include <array>
#include <cstring>

#include "aliquot/allocator/status.h"
#include "bindings/python/check/checker.h"
#include "bindings/python/check/hosts.h"
#include "bindings/python/check/op_rules.h"
#include "bindings/python/check/unwritten.h"
#include "bindings/python/stacks.h"

namespace aliquot::python {
namespace {

// The first members of the structs, which the ABIs of NumPy 1 and 2 and of Python fix.
struct NumpyDescriptor {
  PyObject base;
  PyTypeObject* scalar;
  char kind, type, byte_order;
};
struct NumpyArray {
  PyObject base;
  const std::byte* data;
  int rank;
  const int64_t* sizes;
  const int64_t* strides;
  PyObject* owner;
  const NumpyDescriptor* descriptor;
};
struct NumpyUfunc {
  PyObject base;
  int inputs;
};
struct PythonType {
  PyVarObject base;
  const char* name;
  Py_ssize_t basic_size, item_size;
  void* dealloc;
  Py_ssize_t vectorcall_offset;
};

using Vectorcall = PyObject* (*)(PyObject*, PyObject* const*, size_t, PyObject*);
using FastMethod = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

// Guarded by the GIL.
PyObject* ndarray_type = nullptr;
Vectorcall numpys_ufunc_call = nullptr;

// Subclasses are left out: a masked array computes on what it hides.
std::optional<Elements> ElementsOfArray(PyObject* object) {
  using enum ElementType::Kind;
  constexpr std::string_view kCodes = "?bBhHiIlLqQefdFD";
  constexpr ElementType kTypes[] = {{"bool", 1, kBool},
                                    {"int8", 1},
                                    {"uint8", 1},
                                    {"int16", 2},
                                    {"uint16", 2},
                                    {"int32", 4},
                                    {"uint32", 4},
                                    {"int64", 8},
                                    {"uint64", 8},
                                    {"int64", 8},
                                    {"uint64", 8},
                                    {"float16", 2, kFloat},
                                    {"float32", 4, kFloat},
                                    {"float64", 8, kFloat},
                                    {"complex64", 8, kFloat},
                                    {"complex128", 16, kFloat}};
  if (object == nullptr || reinterpret_cast<PyObject*>(Py_TYPE(object)) != ndarray_type) {
    return std::nullopt;
  }
  const auto& array = *reinterpret_cast<const NumpyArray*>(object);
  const size_t type = kCodes.find(array.descriptor->type);
  if (type == std::string_view::npos || array.descriptor->byte_order == '>') return std::nullopt;
  const auto rank = static_cast<size_t>(array.rank);
  return Elements(array.data, kTypes[type], {array.sizes, rank}, {array.strides, rank}, 1);
}

// Whether the call comes from outside installed packages, at most through NumPy's thin wrappers.
// Libraries such as pandas compute on unwritten elements on purpose, and mask the results.
bool ScriptIsCalling(bool through_wrappers) {
  for (const StackFrame& frame : CurrentStack(through_wrappers ? 16 : 1)) {
    if (through_wrappers &&
        MatchesAny(frame.file,
                   "*/numpy/_core/* */numpy/core/* */numpy/linalg/* */numpy/testing/*") &&
        !MatchesAny(frame.file, "*/tests/*")) {
      continue;
    }
    return frame.file.find("-packages/") == std::string_view::npos;
  }
  return false;
}

// With a mask, a call neither reads all of its inputs nor writes all of its result.
bool HasMask(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  constexpr Py_ssize_t kMaskOfReduce = 6;
  if (count > kMaskOfReduce && arguments[kMaskOfReduce] != Py_True) return true;
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_Size(keywords); ++i) {
    if (PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, i), "where") == 0) {
      return arguments[count + i] != Py_True;
    }
  }
  return false;
}

// `ufunc` is null for a call that is none.
void CheckNumpyRead(PyObject* input, Py_ssize_t index, PyObject* ufunc, std::string_view method) {
  const std::optional<Elements> elements = ElementsOfArray(input);
  const std::optional<BadElements> bad = elements ? FindBadElements(*elements) : std::nullopt;
  if (!bad || !(bad->freed || ScriptIsCalling(/*through_wrappers=*/true))) return;
  std::string op = "numpy";
  if (ufunc != nullptr) {
    const Object name(PyObject_GetAttrString(ufunc, "__name__"));
    const char* text = name ? PyUnicode_AsUTF8AndSize(name.get(), nullptr) : nullptr;
    PyErr_Clear();
    op += Text('.', text != nullptr ? text : "ufunc");
  }
  if (!method.empty()) op += Text('.', method);
  ReportBadRead(*elements, *bad, Text("input ", index), op);
}

PyObject* WithContents(PyObject* result, Contents contents) {
  if (const std::optional<Elements> elements = ElementsOfArray(result)) {
    SetContents(*elements, contents, /*is_new=*/false);
  }
  return result;
}

PyObject* CheckedUfunc(PyObject* ufunc, PyObject* const* arguments, size_t flagged_count,
                       PyObject* keywords) {
  const auto count = static_cast<Py_ssize_t>(flagged_count & (SIZE_MAX >> 1));
  if (Guard() == nullptr || HasMask(arguments, count, keywords)) {
    return numpys_ufunc_call(ufunc, arguments, flagged_count, keywords);
  }
  const Py_ssize_t inputs =
      std::min<Py_ssize_t>(count, reinterpret_cast<NumpyUfunc*>(ufunc)->inputs);
  for (Py_ssize_t i = 0; i < inputs; ++i) CheckNumpyRead(arguments[i], i, ufunc, "");
  return WithContents(numpys_ufunc_call(ufunc, arguments, flagged_count, keywords),
                      Contents::kWritten);
}

struct NumpyMethod {
  enum class Of : uint8_t { kUfunc, kArray, kModule };

  Of of;
  const char* name;
  int reads;  // How many of its first arguments, beside an array's self; -1 if it makes an empty
              // one.
  FastMethod own = nullptr;
};

std::array<NumpyMethod, 17> numpy_methods = {{{NumpyMethod::Of::kUfunc, "reduce", 1},
                                              {NumpyMethod::Of::kUfunc, "accumulate", 1},
                                              {NumpyMethod::Of::kUfunc, "outer", 2},
                                              {NumpyMethod::Of::kArray, "argmax", 0},
                                              {NumpyMethod::Of::kArray, "argmin", 0},
                                              {NumpyMethod::Of::kArray, "argsort", 0},
                                              {NumpyMethod::Of::kArray, "sort", 0},
                                              {NumpyMethod::Of::kArray, "partition", 0},
                                              {NumpyMethod::Of::kArray, "dot", 1},
                                              {NumpyMethod::Of::kModule, "dot", 2},
                                              {NumpyMethod::Of::kModule, "vdot", 2},
                                              {NumpyMethod::Of::kModule, "inner", 2},
                                              {NumpyMethod::Of::kModule, "count_nonzero", 1},
                                              {NumpyMethod::Of::kModule, "bincount", 1},
                                              {NumpyMethod::Of::kModule, "where", 1},
                                              {NumpyMethod::Of::kModule, "empty", -1},
                                              {NumpyMethod::Of::kModule, "empty_like", -1}}};

PyObject* CallChecked(const NumpyMethod& method, PyObject* self, PyObject* const* arguments,
                      Py_ssize_t count, PyObject* keywords) {
  const bool of_ufunc = method.of == NumpyMethod::Of::kUfunc;
  if (Guard() == nullptr || (of_ufunc && HasMask(arguments, count, keywords))) {
    return method.own(self, arguments, count, keywords);
  }
  const Py_ssize_t first = method.of == NumpyMethod::Of::kArray ? 1 : 0;
  if (first == 1) CheckNumpyRead(self, 0, nullptr, method.name);
  for (Py_ssize_t i = 0; i < std::min<Py_ssize_t>(count, method.reads); ++i) {
    CheckNumpyRead(arguments[i], first + i, of_ufunc ? self : nullptr, method.name);
  }
  PyObject* result = method.own(self, arguments, count, keywords);
  if (method.reads >= 0) return of_ufunc ? WithContents(result, Contents::kWritten) : result;
  return ScriptIsCalling(/*through_wrappers=*/false) ? WithContents(result, Contents::kUnwritten)
                                                     : result;
}

template <size_t... kIndices>
constexpr auto CheckedMethods(std::index_sequence<kIndices...> /*indices*/) {
  return std::array<FastMethod, sizeof...(kIndices)>{
      [](PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
        return CallChecked(numpy_methods[kIndices], self, arguments, count, keywords);
      }...};
}

// A method that this NumPy calls in another way is left as it is.
void SwapMethods(NumpyMethod::Of of, PyMethodDef* table) {
  static constexpr auto kChecked = CheckedMethods(std::make_index_sequence<numpy_methods.size()>());
  for (; table != nullptr && table->ml_name != nullptr; ++table) {
    for (size_t i = 0; i < numpy_methods.size(); ++i) {
      NumpyMethod& method = numpy_methods[i];
      if (method.of != of || std::strcmp(method.name, table->ml_name) != 0) continue;
      if ((table->ml_flags & ~METH_KEYWORDS) != METH_FASTCALL) continue;
      if (of == NumpyMethod::Of::kUfunc && (table->ml_flags & METH_KEYWORDS) == 0) continue;
      // Without METH_KEYWORDS there is no last argument: it is passed on, and never looked at.
      method.own = reinterpret_cast<FastMethod>(reinterpret_cast<void (*)()>(table->ml_meth));
      table->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kChecked[i]));
    }
  }
}

PyMethodDef* MethodsOf(PyObject* type) {
  return static_cast<PyMethodDef*>(
      PyType_GetSlot(reinterpret_cast<PyTypeObject*>(type), Py_tp_methods));
}

}  // namespace

void CheckNumpy(PyObject* module, PyObject* ufuncs) {
  if (ndarray_type != nullptr) return;
  const std::vector<PyObject*> all = ToVector(ufuncs, [](PyObject* ufunc) { return ufunc; });
  const PyModuleDef* definition = PyModule_GetDef(module);
  if (definition == nullptr || all.empty()) Raise(PyExc_RuntimeError, "this is not NumPy's module");
  ndarray_type = Own(PyObject_GetAttrString(module, "ndarray")).release();
  auto* ufunc_type = reinterpret_cast<PyObject*>(Py_TYPE(all[0]));
  const Py_ssize_t offset = reinterpret_cast<const PythonType*>(ufunc_type)->vectorcall_offset;
  for (PyObject* ufunc : all) {
    auto& call = *reinterpret_cast<Vectorcall*>(reinterpret_cast<char*>(ufunc) + offset);
    if (numpys_ufunc_call == nullptr) numpys_ufunc_call = call;
    if (call == numpys_ufunc_call) call = CheckedUfunc;
  }
  SwapMethods(NumpyMethod::Of::kUfunc, MethodsOf(ufunc_type));
  SwapMethods(NumpyMethod::Of::kArray, MethodsOf(ndarray_type));
  SwapMethods(NumpyMethod::Of::kModule, definition->m_methods);
}

}  // namespace aliquot::python
