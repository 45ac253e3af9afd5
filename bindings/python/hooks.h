// The entry points through which hosts reach HostMemory. A hook stays in place for good, because
// its blocks may be freed at any time; while aliquot is not installed it passes requests on.
#pragma once

#include "bindings/python/interop.h"
#include "python/aliquot/_torch/host_table.h"

namespace aliquot::python {

// `api` is NumPy's `_ARRAY_API` capsule, from version 1.22 on. `active` sets the name that NumPy
// reports for the handler.
void HookNumpy(PyObject* api, bool active);

// For the PyTorch shim.
const HostTable& TheHostTable();

}  // namespace aliquot::python
