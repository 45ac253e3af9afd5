// C++ objects that Python owns, and hands back to the functions that made them.
#pragma once

#include "bindings/python/interop.h"

namespace aliquot::python {

// `name` says what type it holds, and must live for ever.
template <typename T>
Object ToCapsule(T value, const char* name) {
  auto owned = std::make_unique<T>(std::move(value));
  Object capsule = Own(PyCapsule_New(owned.get(), name, [](PyObject* self) {
    delete static_cast<T*>(PyCapsule_GetPointer(self, PyCapsule_GetName(self)));
  }));
  std::ignore = owned.release();
  return capsule;
}

template <typename T>
T& FromCapsule(PyObject* capsule, const char* name) {
  auto* value = static_cast<T*>(PyCapsule_GetPointer(capsule, name));
  if (value == nullptr) throw Raised();
  return *value;
}

}  // namespace aliquot::python
