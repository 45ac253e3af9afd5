// A Tensor as a Python object, which others read and write by the buffer protocol or DLPack.
#pragma once

#include "bindings/python/interop.h"

namespace aliquot::python {

// Makes the type, and adds it to the module as `Tensor`. Call it before FromTensor.
void AddTensorType(PyObject* module);

Object FromTensor(Tensor tensor);

}  // namespace aliquot::python
