// The checks of what NumPy and PyTorch run. They do nothing while there is no guard.
#pragma once

#include "bindings/python/interop.h"
#include "python/aliquot/_torch/check_table.h"

namespace aliquot::python {

// For the shim in torch_check.cpp.
const CheckTable& TheCheckTable();

// Checks what `ufuncs` read, and the functions, methods and indexing of NumPy's `_multiarray_umath`
// module, for good. Needs the GIL.
void CheckNumpy(PyObject* module, PyObject* ufuncs);

// Gives `_core` the functions that `_check.py` calls.
void AddCheckFunctions(PyObject* module);

}  // namespace aliquot::python
