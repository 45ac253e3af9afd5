// Names and arrays as the runtime takes them from Python.
#pragma once

#include <forward_list>
#include <string>

#include "bindings/python/interop.h"

namespace aliquot::python {

inline std::string ToName(PyObject* name) {
  const Object bytes = Own(PyUnicode_AsEncodedString(name, "utf-8", "surrogateescape"));
  return {PyBytes_AsString(bytes.get()), static_cast<size_t>(PyBytes_Size(bytes.get()))};
}

// Keeps arrays from being resized or freed while a step borrows them.
class Loans {
 public:
  ~Loans() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  // `typed_array` is a pair of a type's name and an array, or None for a null tensor.
  Tensor Borrow(PyObject* typed_array, int flags) {
    if (typed_array == Py_None) return {};
    const char* dtype = nullptr;
    PyObject* array = nullptr;
    Parse(typed_array, "sO", &dtype, &array);
    const DType type = ToDType(dtype);
    Py_buffer& view = views_.emplace_front();
    if (PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | flags) != 0) throw Raised();
    return ValueOrRaise(Tensor::Borrow(type, Shape(view.shape, view.shape + view.ndim), view.buf));
  }

 private:
  std::forward_list<Py_buffer> views_;
};

}  // namespace aliquot::python
