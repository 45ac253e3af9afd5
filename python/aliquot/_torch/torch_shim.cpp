// Makes aliquot PyTorch's CPU allocator. That is a C++ interface with no stable ABI, so this file
// is compiled against the user's own PyTorch, on first use.
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "host_table.h"

namespace {

const aliquot::python::HostTable* table = nullptr;
c10::Allocator* previous = nullptr;

// oneDNN frees through the current allocator whatever an earlier one gave it.
void Free(void* block) {
  if (block == nullptr) return;
  c10::profiledCPUMemoryReporter().Delete(block);
  if (!table->free(block)) previous->raw_deallocate(block);
}

class AliquotAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* block = nullptr;
    if (bytes > 0) {
      if (!table->allocate(bytes, &block)) return previous->allocate(bytes);
      if (block == nullptr) c10::profiledCPUMemoryReporter().OutOfMemory(bytes);
      // Tools that retry with a smaller batch look for the first words.
      TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr,
                       "DefaultCPUAllocator: can't allocate memory: aliquot has no room for ",
                       bytes, " bytes");
      c10::profiledCPUMemoryReporter().New(block, bytes);
    }
    return {block, block, Free, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return Free; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Storages that Python makes, as for `copy.deepcopy` and `pickle`, name the default allocator and
// not the current one. Nothing sets that, but like ours it is a writable object with no state, only
// a pointer to its methods. So it becomes one of ours, and a copy serves in its place.
void ReplaceDefaultAllocator(const AliquotAllocator& ours) {
  static_assert(sizeof ours == sizeof(void*));
  static void* original = nullptr;
  void* const object = c10::GetDefaultCPUAllocator();
  std::memcpy(&original, object, sizeof original);
  if (previous == object) previous = reinterpret_cast<c10::Allocator*>(&original);
  std::memcpy(object, static_cast<const void*>(&ours), sizeof ours);
}

}  // namespace

// False if an allocator of higher priority is in place.
extern "C" bool aliquot_hook_torch(const aliquot::python::HostTable* host_table) {
  static auto* const allocator = new AliquotAllocator;
  const bool first = table == nullptr;
  if (first) {
    table = host_table;
    previous = c10::GetCPUAllocator();
  }
  c10::SetCPUAllocator(allocator);
  if (c10::GetCPUAllocator() != allocator) return false;
  if (first) ReplaceDefaultAllocator(*allocator);
  return true;
}
