#include "bindings/python/hooks.h"

#include <cstring>

#include "bindings/ort_allocator.h"
#include "bindings/python/host_abi.h"
#include "bindings/python/host_memory.h"

namespace aliquot::python {
namespace {

HostMemory& memory = HostMemory::Get();

bool Allocate(size_t bytes, void** block) {
  return memory.Allocate(bytes, kAlignment, internal::Wish::kNone, block);
}

bool Free(void* block) { return memory.Free(block); }

const NumpyHandler* numpy_own = nullptr;

// False if NumPy's own allocator is to give the block.
inline bool AllocateForNumpy(size_t bytes, internal::Wish wish, void** block) {
  return !memory.LeavesToMalloc(bytes) &&
         memory.Allocate(bytes, internal::kTinyAlignment, wish, block);
}

void* NumpyMalloc(void* /*context*/, size_t bytes) {
  // NumPy's own allocator asks for huge pages from this size on.
  const auto wish = bytes >= size_t{4} << 20 ? internal::Wish::kHugePages : internal::Wish::kNone;
  void* block = nullptr;
  if (AllocateForNumpy(bytes, wish, &block)) return block;
  return numpy_own->malloc(numpy_own->context, bytes);
}

void* NumpyCalloc(void* /*context*/, size_t count, size_t size) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, size, &bytes)) return nullptr;
  void* block = nullptr;
  if (AllocateForNumpy(bytes, internal::Wish::kZeros, &block)) return block;
  return numpy_own->calloc(numpy_own->context, count, size);
}

void* NumpyRealloc(void* context, void* block, size_t bytes) {
  if (block == nullptr) return NumpyMalloc(context, bytes);
  if (memory.Owns(block)) return memory.Reallocate(block, bytes);
  return numpy_own->realloc(numpy_own->context, block, bytes);
}

void NumpyFree(void* /*context*/, void* block, size_t bytes) {
  if (!Free(block)) numpy_own->free(numpy_own->context, block, bytes);
}

// Calls a function of ONNX Runtime's `OrtApi`.
template <typename... Arguments>
void* CallOrt(void* const* api, int index, Arguments... arguments) {
  return reinterpret_cast<void* (*)(Arguments...)>(api[index])(arguments...);
}

void* RegisterWithOrt(void* const* api) {
  OrtMemoryInfo* info = nullptr;
  if (void* error =
          CallOrt(api, kOrtCreateCpuMemoryInfo, kOrtDeviceAllocator, kOrtDefaultMemory, &info)) {
    return error;
  }
  static auto* const adaptor = new internal::OrtAdaptor(
      info, [](size_t bytes) { return memory.AllocateEvenIfUninstalled(bytes); }, Free);
  // This is another reference to the one environment, which the Python module keeps alive.
  void* env = nullptr;
  if (void* error = CallOrt(api, kOrtCreateEnv, kOrtLogWarnings, "aliquot", &env)) return error;
  void* error = CallOrt(api, kOrtRegisterAllocator, env, adaptor);
  reinterpret_cast<void (*)(void*)>(api[kOrtReleaseEnv])(env);
  return error;
}

}  // namespace

// A handler set by PyDataMem_SetHandler holds for one context alone, which leaves out other threads
// and tasks. All of them start from the default handler's capsule, so that is what changes.
void HookNumpy(PyObject* api, bool active) {
  static NumpyHandler handler = {"", 1, nullptr, NumpyMalloc, NumpyCalloc, NumpyRealloc, NumpyFree};
  if (numpy_own == nullptr) {
    auto* const* table = static_cast<PyObject***>(PyCapsule_GetPointer(api, nullptr));
    if (table == nullptr) throw Raised();
    PyObject* capsule = *table[kNumpyDefaultHandler];
    numpy_own = static_cast<NumpyHandler*>(PyCapsule_GetPointer(capsule, "mem_handler"));
    if (numpy_own == nullptr || PyCapsule_SetPointer(capsule, &handler) != 0) throw Raised();
  }
  std::strncpy(handler.name, active ? "aliquot" : numpy_own->name, sizeof handler.name);
}

const HostTable& TheHostTable() {
  static constexpr HostTable kTable = {Allocate, Free};
  return kTable;
}

}  // namespace aliquot::python

// ONNX Runtime calls this in a library given to `register_custom_ops_library`, which is the only
// way to its C interface from Python. `base` is an `OrtApiBase`, and the result an `OrtStatus`.
extern "C" [[gnu::visibility("default")]] void* RegisterCustomOps(
    void* /*options*/, void* const* (*const* base)(uint32_t version)) {
  constexpr uint32_t kVersionWithRegisterAllocator = 9;
  return aliquot::python::RegisterWithOrt((*base)(kVersionWithRegisterAllocator));
}
