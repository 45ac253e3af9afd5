// Checks that NumPy's ufuncs, methods and indexing read no memory that is unwritten or freed, and
// give no element two values through a view that overlaps itself.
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
#include "bindings/python/check/self_overlap.h"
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
struct NumpyScalar {
  PyObject base;
  std::byte value[16];  // As many as its type has.
};
struct NumpyUfunc {
  PyObject base;
  int inputs;
};
struct SequenceSlots {
  void *length, *concat, *repeat;
  ssizeargfunc item;
};
struct MappingSlots {
  void* length;
  binaryfunc subscript;
  objobjargproc assign;
};
struct PythonType {
  PyVarObject base;
  const char* name;
  Py_ssize_t basic_size, item_size;
  void* dealloc;
  Py_ssize_t vectorcall_offset;
  void *getattr, *setattr, *as_async, *repr, *as_number;
  SequenceSlots* as_sequence;
  MappingSlots* as_mapping;
};

using Vectorcall = PyObject* (*)(PyObject*, PyObject* const*, size_t, PyObject*);
using FastMethod = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

template <typename To, typename From>
To AsFunction(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

// Guarded by the GIL.
PyObject* ndarray_type = nullptr;
Vectorcall numpys_ufunc_call = nullptr;
ssizeargfunc numpys_item = nullptr;
binaryfunc numpys_subscript = nullptr;
objobjargproc numpys_assign = nullptr;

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

// Visits an array, or those in a list or a tuple.
void ForEachArray(PyObject* object, absl::FunctionRef<void(const Elements&)> visit) {
  if (object == nullptr) return;
  const bool is_list = PyList_CheckExact(object);
  if (!is_list && !PyTuple_CheckExact(object)) {
    if (const std::optional<Elements> elements = ElementsOfArray(object)) visit(*elements);
    return;
  }
  for (Py_ssize_t i = 0; i < Py_SIZE(object); ++i) {
    PyObject* item = is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i);
    if (const std::optional<Elements> elements = ElementsOfArray(item)) visit(*elements);
  }
}

// Libraries such as pandas compute on unwritten elements on purpose, and mask the results. So do
// some of NumPy's functions, but only with arrays of their own.
constexpr std::string_view kThinWrappers =
    "*/numpy/_core/* */numpy/core/* */numpy/linalg/* */numpy/testing/*";
constexpr std::string_view kNumpysFunctions =
    "*/numpy/_core/* */numpy/core/* */numpy/linalg/* */numpy/testing/* */numpy/lib/* "
    "*/numpy/fft/* */numpy/polynomial/*";

// Whether the call comes from outside installed packages, at most `through` files that match.
bool ScriptIsCalling(std::string_view through) {
  for (const StackFrame& frame : CurrentStack(through.empty() ? 1 : 16)) {
    if (MatchesAny(frame.file, through) && !MatchesAny(frame.file, "*/numpy/*/tests/*")) continue;
    return frame.file.find("-packages/") == std::string_view::npos;
  }
  return false;
}

// Null if the call has no such keyword.
PyObject* KeywordArgument(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords,
                          const char* name) {
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_Size(keywords); ++i) {
    if (PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, i), name) == 0) {
      return arguments[count + i];
    }
  }
  return nullptr;
}

// With a mask, a call neither reads all of its inputs nor writes all of its result.
bool HasMask(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  constexpr Py_ssize_t kMaskOfReduce = 6;
  if (count > kMaskOfReduce && arguments[kMaskOfReduce] != Py_True) return true;
  PyObject* mask = KeywordArgument(arguments, count, keywords, "where");
  return mask != nullptr && mask != Py_True;
}

// `ufunc` is null for a call that is none.
std::string NameOfCall(PyObject* ufunc, std::string_view method) {
  std::string op = "numpy";
  if (ufunc != nullptr) {
    const Object name(PyObject_GetAttrString(ufunc, "__name__"));
    const char* text = name ? PyUnicode_AsUTF8AndSize(name.get(), nullptr) : nullptr;
    PyErr_Clear();
    op += Text('.', text != nullptr ? text : "ufunc");
  }
  return method.empty() ? op : Text(op, '.', method);
}

void CheckNumpyRead(PyObject* input, Py_ssize_t index, PyObject* ufunc, std::string_view method) {
  ForEachArray(input, [&](const Elements& elements) {
    const std::optional<BadElements> bad = FindBadElements(elements);
    if (!bad) return;
    const bool is_scripts = ContentsOf(elements) == Contents::kUnwritten;
    if (bad->freed || ScriptIsCalling(is_scripts ? kNumpysFunctions : kThinWrappers)) {
      ReportBadRead(elements, *bad, Text("input ", index), NameOfCall(ufunc, method));
    }
  });
}

PyObject* WithContents(PyObject* result, Contents contents) {
  if (const std::optional<Elements> elements = ElementsOfArray(result)) {
    SetContents(*elements, contents, /*is_new=*/false);
  }
  return result;
}

// Of an array, or of one in a tuple.
std::optional<SelfOverlap> SelfOverlapOf(PyObject* written) {
  std::optional<SelfOverlap> found;
  ForEachArray(written, [&](const Elements& elements) {
    if (!found) found = SelfOverlap::Find(elements);
  });
  return found;
}

// NumPy computes on a copy of an output that overlaps itself, so a write that works element by
// element is right if each input is uniform. Null stands for an input that was not given.
void DropIfUniform(std::optional<SelfOverlap>& overlap, std::span<PyObject* const> inputs) {
  const auto is_uniform = [&](PyObject* input) {
    if (input == nullptr) return true;
    const std::optional<Elements> elements = ElementsOfArray(input);
    return elements ? overlap->IsUniformIn(*elements) : PySequence_Check(input) == 0;
  };
  if (overlap && std::ranges::all_of(inputs, is_uniform)) overlap.reset();
}

PyObject* CheckedUfunc(PyObject* ufunc, PyObject* const* arguments, size_t flagged_count,
                       PyObject* keywords) {
  if (Guard() == nullptr) return numpys_ufunc_call(ufunc, arguments, flagged_count, keywords);
  const auto count = static_cast<Py_ssize_t>(flagged_count & (SIZE_MAX >> 1));
  const Py_ssize_t inputs =
      std::min<Py_ssize_t>(count, reinterpret_cast<NumpyUfunc*>(ufunc)->inputs);
  const bool has_mask = HasMask(arguments, count, keywords);
  for (Py_ssize_t i = 0; !has_mask && i < inputs; ++i) CheckNumpyRead(arguments[i], i, ufunc, "");
  std::optional<SelfOverlap> overlap = SelfOverlapOf(
      inputs < count ? arguments[inputs] : KeywordArgument(arguments, count, keywords, "out"));
  if (overlap) {
    std::vector<PyObject*> all(arguments, arguments + inputs);
    all.push_back(KeywordArgument(arguments, count, keywords, "where"));
    DropIfUniform(overlap, all);
  }
  PyObject* result = numpys_ufunc_call(ufunc, arguments, flagged_count, keywords);
  if (overlap && result != nullptr) overlap->ReportIfChanged("the output", NameOfCall(ufunc, ""));
  return has_mask ? result : WithContents(result, Contents::kWritten);
}

// A copy of unwritten elements is unwritten too, whatever its type.
PyObject* CopiedFrom(PyObject* source, PyObject* result, bool converts = false) {
  const std::optional<Elements> to = ElementsOfArray(result);
  if (!to) return result;
  ForEachArray(source, [&](const Elements& from) {
    if (ContentsOf(from) != Contents::kUnwritten) return;
    if (converts && from.type().name != to->type().name) return CarryFill(from, *to);
    RaiseContents(*to, Contents::kUnwritten);
  });
  return result;
}

struct NumpyMethod {
  enum class Of : uint8_t { kUfunc, kArray, kModule };
  enum class Makes : uint8_t {
    kAnything,
    kEmpty,
    kCopy,        // Of input 0.
    kConversion,  // Likewise.
    kAssignment,  // To input 0, of the others, element by element.
    kChange,      // Any other to input 0.
  };

  Of of;
  const char* name;
  std::string_view reads;  // The numbers of the inputs, of which an array's self is the first.
  Makes makes = Makes::kAnything;
  PyCFunction own = nullptr;
  bool has_keywords = false;
};

constinit auto numpy_methods = [] {
  using enum NumpyMethod::Of;
  using enum NumpyMethod::Makes;
  return std::to_array<NumpyMethod>({
      {kUfunc, "accumulate", "0"},
      {kUfunc, "at", "12", kChange},
      {kUfunc, "outer", "01"},
      {kUfunc, "reduce", "0"},
      {kArray, "argmax", "0"},
      {kArray, "argmin", "0"},
      {kArray, "argpartition", "0"},
      {kArray, "argsort", "0"},
      {kArray, "astype", "", kConversion},
      {kArray, "copy", "", kCopy},
      {kArray, "dot", "01"},
      {kArray, "flatten", "", kCopy},
      {kArray, "nonzero", "0"},
      {kArray, "partition", "0", kChange},
      {kArray, "ravel", "", kCopy},
      {kArray, "repeat", "1", kCopy},
      {kArray, "reshape", "", kCopy},
      {kArray, "searchsorted", "01"},
      {kArray, "sort", "0", kChange},
      {kArray, "take", "1", kCopy},
      {kArray, "tolist", "0"},
      {kModule, "_unique_hash", "0"},
      {kModule, "array", "", kCopy},
      {kModule, "ascontiguousarray", "", kCopy},
      {kModule, "bincount", "01"},
      {kModule, "concatenate", "", kCopy},
      {kModule, "copyto", "", kAssignment},
      {kModule, "correlate", "01"},
      {kModule, "correlate2", "01"},
      {kModule, "count_nonzero", "0"},
      {kModule, "dot", "01"},
      {kModule, "empty", "", kEmpty},
      {kModule, "empty_like", "", kEmpty},
      {kModule, "inner", "01"},
      {kModule, "interp", "012"},
      {kModule, "lexsort", "0"},
      {kModule, "packbits", "0"},
      {kModule, "putmask", "1", kAssignment},
      {kModule, "vdot", "01"},
      {kModule, "where", "0"},
  });
}();

// `argument` gives each of those that have no keyword, and then null. `keyword` gives null for one
// that is missing.
PyObject* CallChecked(const NumpyMethod& method, PyObject* self,
                      absl::FunctionRef<PyObject*(Py_ssize_t)> argument,
                      absl::FunctionRef<PyObject*(const char*)> keyword,
                      absl::FunctionRef<PyObject*()> call) {
  if (Guard() == nullptr) return call();
  const bool of_ufunc = method.of == NumpyMethod::Of::kUfunc;
  const auto input = [&](Py_ssize_t index) {
    if (method.of != NumpyMethod::Of::kArray) return argument(index);
    return index == 0 ? self : argument(index - 1);
  };
  for (const char digit : method.reads) {
    CheckNumpyRead(input(digit - '0'), digit - '0', of_ufunc ? self : nullptr, method.name);
  }
  const bool assigns = method.makes == NumpyMethod::Makes::kAssignment;
  const bool changes = assigns || method.makes == NumpyMethod::Makes::kChange;
  std::optional<SelfOverlap> overlap = SelfOverlapOf(changes ? input(0) : keyword("out"));
  if (assigns) DropIfUniform(overlap, std::array{input(1), input(2), keyword("where")});
  PyObject* result = call();
  if (overlap && result != nullptr) {
    overlap->ReportIfChanged("the output", NameOfCall(of_ufunc ? self : nullptr, method.name));
  }
  if (changes) return result;
  switch (method.makes) {
    case NumpyMethod::Makes::kAnything:
      return of_ufunc ? WithContents(result, Contents::kWritten) : result;
    case NumpyMethod::Makes::kEmpty:
      return ScriptIsCalling("") ? WithContents(result, Contents::kUnwritten) : result;
    default:
      return CopiedFrom(input(0), result, method.makes == NumpyMethod::Makes::kConversion);
  }
}

// Without METH_KEYWORDS these two have no last argument: it is passed on, and never looked at.
template <size_t kIndex>
PyObject* CheckedFastMethod(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* keywords) {
  const NumpyMethod& method = numpy_methods[kIndex];
  const auto call = [&] {
    return AsFunction<FastMethod>(method.own)(self, arguments, count, keywords);
  };
  if (method.of == NumpyMethod::Of::kUfunc && HasMask(arguments, count, keywords)) return call();
  return CallChecked(
      method, self, [&](Py_ssize_t i) { return i < count ? arguments[i] : nullptr; },
      [&](const char* name) {
        return method.has_keywords ? KeywordArgument(arguments, count, keywords, name) : nullptr;
      },
      call);
}

template <size_t kIndex>
PyObject* CheckedTupleMethod(PyObject* self, PyObject* arguments, PyObject* keywords) {
  const NumpyMethod& method = numpy_methods[kIndex];
  const Py_ssize_t count = arguments == nullptr ? 0 : PyTuple_Size(arguments);
  return CallChecked(
      method, self,
      [&](Py_ssize_t i) { return i < count ? PyTuple_GetItem(arguments, i) : nullptr; },
      [&](const char* name) {
        return method.has_keywords && keywords != nullptr ? PyDict_GetItemString(keywords, name)
                                                          : nullptr;
      },
      [&] { return AsFunction<PyCFunctionWithKeywords>(method.own)(self, arguments, keywords); });
}

template <size_t... kIndices>
constexpr auto CheckedMethods(std::index_sequence<kIndices...> /*indices*/) {
  return std::array{std::pair(&CheckedFastMethod<kIndices>, &CheckedTupleMethod<kIndices>)...};
}

// A method that this NumPy calls in another way is left as it is.
void SwapMethods(NumpyMethod::Of of, PyMethodDef* table) {
  static constexpr auto kChecked = CheckedMethods(std::make_index_sequence<numpy_methods.size()>());
  for (; table != nullptr && table->ml_name != nullptr; ++table) {
    for (size_t i = 0; i < numpy_methods.size(); ++i) {
      NumpyMethod& method = numpy_methods[i];
      if (method.of != of || std::strcmp(method.name, table->ml_name) != 0) continue;
      const int way = table->ml_flags & ~METH_KEYWORDS;
      const bool has_keywords = way != table->ml_flags;
      // A ufunc's method must show its mask, if it can have one.
      if (of == NumpyMethod::Of::kUfunc && has_keywords != (way == METH_FASTCALL)) continue;
      method.has_keywords = has_keywords;
      if (way == METH_FASTCALL) {
        method.own = std::exchange(table->ml_meth, AsFunction<PyCFunction>(kChecked[i].first));
      } else if (way == METH_VARARGS || way == METH_NOARGS) {
        method.own = std::exchange(table->ml_meth, AsFunction<PyCFunction>(kChecked[i].second));
      }
    }
  }
}

// A single element leaves the array's memory for good, so to take it is to read it.
PyObject* TakenFrom(PyObject* array, PyObject* result) {
  if (result == nullptr || Guard() == nullptr) return result;
  if (Py_TYPE(result) != reinterpret_cast<const NumpyArray*>(array)->descriptor->scalar) {
    return CopiedFrom(array, result);
  }
  const std::optional<Elements> elements = ElementsOfArray(array);
  if (elements && IsFill(reinterpret_cast<const NumpyScalar*>(result)->value, elements->type())) {
    CheckNumpyRead(array, 0, nullptr, "ndarray.__getitem__");
  }
  return result;
}

PyObject* CheckedItem(PyObject* array, Py_ssize_t index) {
  return TakenFrom(array, numpys_item(array, index));
}

PyObject* CheckedSubscript(PyObject* array, PyObject* index) {
  CheckNumpyRead(index, 1, nullptr, "ndarray.__getitem__");
  return TakenFrom(array, numpys_subscript(array, index));
}

// What `array[index] = value` may get wrong. Indices that are listed name their elements one by
// one.
std::optional<SelfOverlap> SelfOverlapOfAssignment(PyObject* array, PyObject* index,
                                                   PyObject* value) {
  const std::optional<Elements> whole = ElementsOfArray(array);
  if (!whole || !whole->OverlapWithItself()) return std::nullopt;
  const std::optional<Elements> mask = ElementsOfArray(index);
  const bool by_mask = mask && mask->type().kind == ElementType::Kind::kBool &&
                       mask->axes().size() == whole->axes().size();
  const Object part(by_mask ? Py_NewRef(array) : numpys_subscript(array, index));
  PyErr_Clear();  // The assignment will raise it again.
  std::optional<SelfOverlap> overlap = SelfOverlapOf(part.get());
  DropIfUniform(overlap, std::array{value, by_mask ? index : nullptr});
  return overlap;
}

int CheckedAssignment(PyObject* array, PyObject* index, PyObject* value) {
  if (Guard() == nullptr) return numpys_assign(array, index, value);
  const std::optional<SelfOverlap> overlap = SelfOverlapOfAssignment(array, index, value);
  const int status = numpys_assign(array, index, value);
  if (overlap && status == 0) overlap->ReportIfChanged("the output", "numpy.ndarray.__setitem__");
  return status;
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
  const auto& array_type = *reinterpret_cast<const PythonType*>(ndarray_type);
  numpys_item = std::exchange(array_type.as_sequence->item, CheckedItem);
  numpys_subscript = std::exchange(array_type.as_mapping->subscript, CheckedSubscript);
  numpys_assign = std::exchange(array_type.as_mapping->assign, CheckedAssignment);
}

}  // namespace aliquot::python
