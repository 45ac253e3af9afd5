// What the observers of PyTorch's ops, for --check and for --trace, have in common. Each is a
// library of its own: the checks hold an op's inputs, which may take the GIL, and a trace must not.
#pragma once

#include <ATen/record_function.h>

#include <initializer_list>
#include <utility>
#include <vector>

namespace aliquot::python {

// NumPy's name, if there is one.
inline const char* NameOf(c10::ScalarType type) {
  static constexpr const char* kNames[] = {
      "uint8",     "int8",      "int16",      "int32", "int64", "float16", "float32", "float64",
      "complex32", "complex64", "complex128", "bool",  "qint8", "quint8",  "qint32",  "bfloat16"};
  const auto index = static_cast<size_t>(type);
  return index < std::size(kNames) ? kNames[index] : c10::toString(type);
}

// Whether its elements lie in the CPU's memory, where its strides say.
inline bool IsPlain(const c10::TensorImpl& tensor) {
  using enum c10::DispatchKey;
  static const c10::DispatchKeySet kWrappers{Python,       Functionalize,    Conjugate,
                                             Negative,     ZeroTensor,       Batched,
                                             NestedTensor, FuncTorchBatched, FuncTorchGradWrapper};
  const c10::DispatchKeySet keys = tensor.key_set();
  return keys.has(CPU) && (keys.raw_repr() & kWrappers.raw_repr()) >> c10::num_backends == 0 &&
         tensor.has_storage();
}

// Replaces this library's callbacks, for all threads.
static void SetCallbacks(std::initializer_list<at::RecordFunctionCallback> callbacks) {
  static std::vector<at::CallbackHandle> handles;
  for (const at::CallbackHandle handle : std::exchange(handles, {})) at::removeCallback(handle);
  for (const auto& callback : callbacks) handles.push_back(at::addGlobalCallback(callback));
}

}  // namespace aliquot::python
