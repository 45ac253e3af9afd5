// Tells the tracer the types of NumPy's large arrays, and which are pinned by small views.
#pragma once

#include "bindings/python/interop.h"

namespace aliquot::python {

// `type` is `numpy.ndarray`. Needs the GIL, and a Tracer.
void WatchArrays(PyObject* type, bool active);

}  // namespace aliquot::python
