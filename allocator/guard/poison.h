// Tells AddressSanitizer and Valgrind which bytes inside an allocator's own memory are in use.
//
// Both are found when the program starts, so a release build of the library works with either. With
// neither, each call costs one branch. AddressSanitizer works in units of 8 bytes, and errs towards
// allowing an access. Two threads must not mark bytes of one unit at once.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aliquot::internal {

enum class Access : uint8_t { kNone, kUninitialised, kInitialised };

extern const bool kMemoryToolIsWatching;
void TellMemoryTool(Access access, const void* data, size_t bytes);

inline void Mark(Access access, const void* data, size_t bytes) {
  if (kMemoryToolIsWatching) [[unlikely]] {
    TellMemoryTool(access, data, bytes);
  }
}

// Any access is now an error. Unpoison memory before it goes back upstream or to the system.
inline void Poison(const void* data, size_t bytes) { Mark(Access::kNone, data, bytes); }

// The bytes may be written, and then read.
inline void Unpoison(const void* data, size_t bytes) { Mark(Access::kUninitialised, data, bytes); }

// The bytes may be read as they are: they are known to be zero, or a checker wants to look.
inline void Reveal(const void* data, size_t bytes) { Mark(Access::kInitialised, data, bytes); }

}  // namespace aliquot::internal
