// An allocator in the form that ONNX Runtime's C interface takes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <new>
#include <utility>

struct OrtMemoryInfo;

namespace aliquot::internal {

// Starts with the members of `OrtAllocator` up to version 17, which ONNX Runtime keeps stable, so
// building it needs none of ONNX Runtime's headers.
class OrtAdaptor {
 public:
  // `allocate` returns null when there is no memory. `info` must outlive the adaptor.
  OrtAdaptor(const OrtMemoryInfo* info, std::function<void*(size_t)> allocate,
             std::function<void(void*)> free)
      : info_(info), allocate_(std::move(allocate)), free_(std::move(free)) {}

 private:
  // ONNX Runtime's own allocator throws too, and not all of its callers check for null.
  static void* Allocate(OrtAdaptor* self, size_t bytes) {
    void* block = self->allocate_(bytes);
    if (block == nullptr) throw std::bad_alloc();
    return block;
  }
  static void Free(OrtAdaptor* self, void* block) { self->free_(block); }
  static const OrtMemoryInfo* Info(const OrtAdaptor* self) { return self->info_; }

  [[maybe_unused]] struct {
    uint32_t version = 17;
    decltype(&Allocate) allocate = Allocate;
    decltype(&Free) free = Free;
    decltype(&Info) info = Info;
  } table_;
  const OrtMemoryInfo* info_;
  std::function<void*(size_t)> allocate_;
  std::function<void(void*)> free_;
};

}  // namespace aliquot::internal
