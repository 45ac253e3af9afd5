// The little that the hooks use of NumPy's and ONNX Runtime's C interfaces, so that building them
// needs neither. Both only ever append to their tables; host_abi_test.py checks this file against
// their headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aliquot::python {

// `PyDataMem_Handler` of NEP 49, version 1.
struct NumpyHandler {
  char name[127];
  uint8_t version;
  void* context;
  void* (*malloc)(void* context, size_t bytes);
  void* (*calloc)(void* context, size_t count, size_t size);
  void* (*realloc)(void* context, void* block, size_t bytes);
  void (*free)(void* context, void* block, size_t bytes);
};

// The place of `PyDataMem_DefaultHandler` in `PyArray_API`.
inline constexpr int kNumpyDefaultHandler = 306;

// Places in `OrtApi`.
inline constexpr int kOrtCreateEnv = 3;
inline constexpr int kOrtCreateCpuMemoryInfo = 69;
inline constexpr int kOrtReleaseEnv = 92;
inline constexpr int kOrtRegisterAllocator = 176;

// Values of `OrtLoggingLevel`, `OrtAllocatorType` and `OrtMemType`.
inline constexpr int kOrtLogWarnings = 2;
inline constexpr int kOrtDeviceAllocator = 0;
inline constexpr int kOrtDefaultMemory = 0;

}  // namespace aliquot::python
