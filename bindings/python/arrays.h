// NumPy's arrays as the runtime's tensors, and the reverse. The first call imports NumPy.
#pragma once

#include <forward_list>

#include "bindings/python/interop.h"

namespace aliquot::python {

bool IsArray(PyObject* object);

// An array that shares the tensor's bytes.
Object ToArray(Tensor tensor);

// Keeps arrays from being resized or freed while a step borrows them.
class Loans {
 public:
  Loans() = default;
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  // Of anything that `numpy.asarray` takes. It is copied only if it is not dense and aligned.
  Tensor Read(PyObject* values);

  // Of a writable array that is dense and aligned. None gives a null tensor.
  Tensor Write(PyObject* array);

 private:
  const Py_buffer& Borrow(PyObject* array, int flags);

  std::forward_list<Py_buffer> views_;
};

}  // namespace aliquot::python
