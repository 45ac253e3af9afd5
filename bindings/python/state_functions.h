// The functions of aliquot._runtime behind aliquot.State.
#pragma once

#include "bindings/python/interop.h"

namespace aliquot::python {

inline constexpr char kModelCapsule[] = "aliquot.Model";
inline constexpr char kStateCapsule[] = "aliquot.State";

void AddStateFunctions(PyObject* module);

}  // namespace aliquot::python
