// The functions of aliquot._core through which `_tracing.py` tells the tracer what it sees.
#pragma once

#include "bindings/python/interop.h"

namespace aliquot::python {

void AddTracingFunctions(PyObject* module);

}  // namespace aliquot::python
