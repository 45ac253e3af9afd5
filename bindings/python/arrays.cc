#include "bindings/python/arrays.h"

#include "bindings/python/keywords.h"
#include "bindings/python/tensor_object.h"

namespace aliquot::python {
namespace {

Object Attribute(PyObject* object, const char* name) {
  return Own(PyObject_GetAttr(object, Interned(name)));
}

struct Numpy {
  PyObject* ndarray;
  PyObject* asarray;
  PyObject* known_types;  // From each `numpy.dtype` so far to its DType. Its name is slow to get.
};

// No static's guard is held during the import, which lets other threads run.
const Numpy& TheNumpy() {
  static Numpy numpy;
  if (numpy.ndarray == nullptr) {
    const Object module = Own(PyImport_ImportModule("numpy"));
    numpy = {Attribute(module.get(), "ndarray").release(),
             Attribute(module.get(), "asarray").release(), Own(PyDict_New()).release()};
  }
  return numpy;
}

Object AsArray(PyObject* values) {
  return Own(PyObject_CallFunctionObjArgs(TheNumpy().asarray, values, nullptr));
}

DType TypeOfArray(PyObject* array) {
  const Object dtype = Attribute(array, "dtype");
  if (PyObject* known = PyDict_GetItem(TheNumpy().known_types, dtype.get())) {
    return static_cast<DType>(ToInt(known));
  }
  const bool is_native = ToBool(Attribute(dtype.get(), "isnative").get());
  const DType type =
      ToDType(ToName(Attribute(dtype.get(), is_native ? "name" : "str").get()).c_str());
  const Object number = FromInt(static_cast<int64_t>(type));
  if (PyDict_SetItem(TheNumpy().known_types, dtype.get(), number.get()) != 0) throw Raised();
  return type;
}

Tensor TensorOver(DType dtype, const Py_buffer& view) {
  return ValueOrRaise(Tensor::Borrow(dtype, Shape(view.shape, view.shape + view.ndim), view.buf));
}

}  // namespace

bool IsArray(PyObject* object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == TheNumpy().ndarray;
}

Object ToArray(Tensor tensor) {
  return AsArray(Own(PyMemoryView_FromObject(FromTensor(std::move(tensor)).get())).get());
}

const Py_buffer& Loans::Borrow(PyObject* array, int flags) {
  Py_buffer& view = views_.emplace_front();
  if (PyObject_GetBuffer(array, &view, flags) != 0) throw Raised();
  return view;
}

Tensor Loans::Read(PyObject* values) {
  const Object array = IsArray(values) ? Object(Py_NewRef(values)) : AsArray(values);
  const DType dtype = TypeOfArray(array.get());
  const Py_buffer& view = Borrow(array.get(), PyBUF_STRIDES);
  if (PyBuffer_IsContiguous(&view, 'C') != 0 &&
      reinterpret_cast<uintptr_t>(view.buf) % SizeOf(dtype) == 0) {
    return TensorOver(dtype, view);
  }
  const Object copy = Own(PyObject_CallMethod(array.get(), "copy", nullptr));
  return TensorOver(dtype, Borrow(copy.get(), PyBUF_C_CONTIGUOUS));
}

Tensor Loans::Write(PyObject* array) {
  if (array == Py_None) return {};
  const DType dtype = TypeOfArray(array);
  return TensorOver(dtype, Borrow(array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE));
}

}  // namespace aliquot::python
