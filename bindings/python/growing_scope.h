// The functions of aliquot._core behind aliquot.GrowingScope.
#pragma once

#include "bindings/python/interop.h"

namespace aliquot::python {

void AddGrowingScopeFunctions(PyObject* module);

}  // namespace aliquot::python
