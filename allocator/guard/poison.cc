#include "allocator/guard/poison.h"

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define RUNNING_ON_VALGRIND 0
#define VALGRIND_MAKE_MEM_NOACCESS(data, bytes) 0
#define VALGRIND_MAKE_MEM_UNDEFINED(data, bytes) 0
#define VALGRIND_MAKE_MEM_DEFINED(data, bytes) 0
#endif

// Null unless the process has AddressSanitizer's runtime.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" [[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);
// NOLINTEND(bugprone-reserved-identifier)

namespace aliquot::internal {
namespace {

bool IsUnderValgrind() { return RUNNING_ON_VALGRIND != 0; }

}  // namespace

const bool kMemoryToolIsWatching = __asan_poison_memory_region != nullptr || IsUnderValgrind();

void TellMemoryTool(Access access, const void* data, size_t bytes) {
  if (__asan_poison_memory_region != nullptr) {
    (access == Access::kNone ? __asan_poison_memory_region : __asan_unpoison_memory_region)(data,
                                                                                            bytes);
    return;
  }
  switch (access) {
    case Access::kNone:
      return static_cast<void>(VALGRIND_MAKE_MEM_NOACCESS(data, bytes));
    case Access::kUninitialised:
      return static_cast<void>(VALGRIND_MAKE_MEM_UNDEFINED(data, bytes));
    case Access::kInitialised:
      return static_cast<void>(VALGRIND_MAKE_MEM_DEFINED(data, bytes));
  }
}

}  // namespace aliquot::internal
