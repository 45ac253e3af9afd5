#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "aliquot/allocator/allocator.h"
#include "allocator/guard/poison.h"
#include "allocator/system/pages.h"

namespace aliquot {
namespace {

// Blocks of this size and more are mappings of their own, so freeing one frees its memory.
constexpr size_t kMappedBytes = size_t{128} << 10;

// aligned_alloc bypasses glibc's thread cache and takes several times as long as this, which keeps
// malloc's own pointer just before the block.
void* AllocateSmall(size_t bytes, size_t alignment) {
  alignment = std::max(alignment, sizeof(void*));
  void* whole = std::malloc(bytes + alignment);
  if (whole == nullptr) return nullptr;
  auto** block =
      reinterpret_cast<void**>((reinterpret_cast<uintptr_t>(whole) + alignment) & -alignment);
  block[-1] = whole;
  return static_cast<void*>(block);
}

// The last few mappings to be freed, so that a loop that makes and drops a tensor does not fault
// its pages in each time. It takes no lock, and so survives fork.
class RecentMappings {
 public:
  void* Take(size_t bytes) {
    for (std::atomic<uintptr_t>& slot : slots_) {
      uintptr_t entry = slot.load(std::memory_order_relaxed);
      if (BytesOf(entry) == bytes && slot.compare_exchange_strong(entry, 0)) return PagesOf(entry);
    }
    return nullptr;
  }

  void Put(void* pages, size_t bytes) {
    if (bytes > kLargest) return internal::UnmapPages(pages, bytes);
    uintptr_t entry = reinterpret_cast<uintptr_t>(pages) + bytes / kUnit;
    for (std::atomic<uintptr_t>& slot : slots_) {
      if (entry != 0) entry = slot.exchange(entry);
    }
    Unmap(entry);
  }

  size_t Clear() {
    size_t bytes = 0;
    for (std::atomic<uintptr_t>& slot : slots_) bytes += Unmap(slot.exchange(0));
    return bytes;
  }

 private:
  // An entry is an address with the size, in units, in its low bits.
  static constexpr size_t kUnit = 4096;
  static constexpr size_t kLargest = size_t{2} << 20;

  static void* PagesOf(uintptr_t entry) { return reinterpret_cast<void*>(entry - entry % kUnit); }
  static size_t BytesOf(uintptr_t entry) { return entry % kUnit * kUnit; }
  static size_t Unmap(uintptr_t entry) {
    internal::UnmapPages(PagesOf(entry), BytesOf(entry));
    return BytesOf(entry);
  }

  std::array<std::atomic<uintptr_t>, 4> slots_{};
};

class SystemAllocator final : public Allocator {
 public:
  void* Allocate(size_t bytes, size_t alignment) override {
    if (bytes > internal::kMaxBlockBytes) return nullptr;
    if (UsesAlignedMalloc(bytes, alignment)) {
      void* block = nullptr;
      return posix_memalign(&block, std::max(alignment, sizeof block), bytes) == 0 ? block
                                                                                   : nullptr;
    }
    if (bytes < kMappedBytes) return AllocateSmall(bytes, alignment);
    bytes = RoundUp(bytes, internal::SystemPageBytes());
    void* pages = alignment <= internal::SystemPageBytes() ? recent_.Take(bytes) : nullptr;
    return pages != nullptr ? pages : internal::MapPages(bytes, alignment);
  }

  void Deallocate(void* block, size_t bytes, size_t alignment) override {
    if (UsesAlignedMalloc(bytes, alignment)) return std::free(block);
    if (bytes < kMappedBytes) return std::free(static_cast<void**>(block)[-1]);
    recent_.Put(block, RoundUp(bytes, internal::SystemPageBytes()));
  }

  size_t Trim() override { return recent_.Clear(); }

 private:
  static bool UsesAlignedMalloc(size_t bytes, size_t alignment) {
    // AddressSanitizer and Valgrind see all misuse only in blocks that come straight from malloc.
    if (internal::kMemoryToolIsWatching)
      return bytes < (size_t{1} << 30) && alignment <= internal::kHugePageBytes;
    return bytes < kMappedBytes && alignment > kAlignment;
  }

  RecentMappings recent_;
};

}  // namespace

Allocator& DefaultAllocator() {
  static auto* const allocator = new SystemAllocator;
  return *allocator;
}

}  // namespace aliquot
