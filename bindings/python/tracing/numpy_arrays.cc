// NumPy has no observers, and its arrays are hidden from the garbage collector. So this stands in
// the slots by which the type makes and frees its objects. The GIL guards everything here.
#include "bindings/python/tracing/numpy_arrays.h"

#include <absl/container/flat_hash_map.h>

#include "bindings/python/stacks.h"
#include "bindings/python/tracing/tracer.h"
#include "python/aliquot/_torch/observer_table.h"

namespace aliquot::python {
namespace {

// The start of NumPy's `PyArrayObject_fields` and `PyArray_Descr`, which versions 1 and 2 share.
struct ArrayFields {
  struct Type {
    PyObject object;
    PyObject* scalar_type;
    char kind;
  };

  PyObject object;
  const char* data;
  int rank;
  const int64_t* shape;
  const int64_t* strides;
  PyObject* base;
  const Type* type;
};

const ArrayFields& FieldsOf(PyObject* array) { return *reinterpret_cast<ArrayFields*>(array); }

size_t BytesOfArray(PyObject* array) {
  static PyObject* const name = PyUnicode_InternFromString("nbytes");
  const Object bytes(PyObject_GetAttr(array, name));
  return bytes != nullptr ? PyLong_AsSize_t(bytes.get()) : 0;
}

void DescribeArray(const ArrayFields& array, size_t bytes) {
  const std::span shape(array.shape, array.rank);
  size_t bits = 8 * bytes;
  for (const int64_t extent : shape) bits /= extent;
  constexpr std::array kKinds = {"int", "uint", "float", "complex"};
  const size_t kind = std::string_view("iufc").find(array.type->kind);
  const std::string dtype = kind < kKinds.size()      ? kKinds[kind] + std::to_string(bits)
                            : array.type->kind == 'b' ? "bool"
                                                      : array.type->kind + std::to_string(bits / 8);
  Tracer::Latest()->Record({.tag = internal::trace::Tag::kDescribe,
                            .event = {.dtype = dtype, .shape = shape, .address = array.data}});
}

class ArrayWatcher {
 public:
  // An array is not filled in when it is made, so it is looked at when the next one is.
  void Made(PyObject* array) {
    Look();
    newest_ = array;
    newest_line_ = CurrentLine();
  }

  void Freed(PyObject* array) {
    if (array == newest_) newest_ = nullptr;
    const auto view = views_.find(array);
    if (view == views_.end()) return;
    const auto base = bases_.find(view->second.base);
    base->second.viewed_bytes -= view->second.bytes;
    if (--base->second.views == 0) bases_.erase(base);
    views_.erase(view);
  }

  void Look() {
    PyObject* const array = std::exchange(newest_, nullptr);
    if (array != nullptr && Py_REFCNT(array) > 0 && PyErr_Occurred() == nullptr) Classify(array);
    if (++looks_ * kBasesPerLook < bases_.size()) return;
    looks_ = 0;
    // Every view refers straight to the array that owns the bytes.
    for (auto& [owner, base] : bases_) {
      if (base.is_pinned || Py_REFCNT(owner) != base.views) continue;
      base.is_pinned = IsSmallView(base.viewed_bytes, base.bytes);
      if (base.is_pinned) Tracer::Latest()->Pin(FieldsOf(owner).data, base.viewed_bytes, base.line);
    }
  }

 private:
  static constexpr size_t kBasesPerLook = 32;

  struct View {
    PyObject* base = nullptr;
    size_t bytes = 0;
  };
  struct Base {
    size_t bytes = 0;
    const StackFrame* line = nullptr;
    Py_ssize_t views = 0;
    size_t viewed_bytes = 0;
    bool is_pinned = false;
  };

  void Classify(PyObject* array) {
    PyObject* const owner = FieldsOf(array).base != nullptr ? FieldsOf(array).base : array;
    if (Py_TYPE(owner) != Py_TYPE(array) || FieldsOf(owner).base != nullptr) return;
    const size_t bytes = BytesOfArray(owner);
    if (bytes < kLeastPinnedBytes) return;
    if (owner == array) return DescribeArray(FieldsOf(array), bytes);
    const View view{owner, BytesOfArray(array)};
    if (!IsSmallView(view.bytes, bytes)) return;
    views_[array] = view;
    Base& base = bases_[owner];
    base.bytes = bytes;
    base.line = newest_line_;
    ++base.views;
    base.viewed_bytes += view.bytes;
  }

  PyObject* newest_ = nullptr;
  const StackFrame* newest_line_ = nullptr;
  absl::flat_hash_map<PyObject*, View> views_;
  absl::flat_hash_map<PyObject*, Base> bases_;
  size_t looks_ = 0;
};

ArrayWatcher* array_watcher = nullptr;  // Null while not watching.
allocfunc numpy_make_array = nullptr;
freefunc numpy_free_array = nullptr;

PyObject* MakeWatchedArray(PyTypeObject* type, Py_ssize_t items) {
  PyObject* const array = numpy_make_array(type, items);
  if (array != nullptr && array_watcher != nullptr) array_watcher->Made(array);
  return array;
}

void FreeWatchedArray(void* array) {
  if (array_watcher != nullptr) array_watcher->Freed(static_cast<PyObject*>(array));
  numpy_free_array(array);
}

}  // namespace

void WatchArrays(PyObject* type, bool active) {
  if (numpy_make_array == nullptr) {
    // The limited API can read a type's slots but not set them. These are their places.
    constexpr int kAllocWord = 38;
    constexpr int kFreeWord = 40;
    auto* const words = reinterpret_cast<void**>(type);
    auto* const ndarray = reinterpret_cast<PyTypeObject*>(type);
    if (PyType_Check(type) == 0 || words[kAllocWord] != PyType_GetSlot(ndarray, Py_tp_alloc) ||
        words[kFreeWord] != PyType_GetSlot(ndarray, Py_tp_free)) {
      Raise(PyExc_RuntimeError, "this Python lays out its types in an unknown way");
    }
    numpy_make_array = reinterpret_cast<allocfunc>(
        std::exchange(words[kAllocWord], reinterpret_cast<void*>(MakeWatchedArray)));
    numpy_free_array = reinterpret_cast<freefunc>(
        std::exchange(words[kFreeWord], reinterpret_cast<void*>(FreeWatchedArray)));
  }
  if (array_watcher != nullptr) array_watcher->Look();
  delete std::exchange(array_watcher, active ? new ArrayWatcher : nullptr);
}

}  // namespace aliquot::python
