// The interface through which aliquot gets and gives memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aliquot {

// The alignment of every tensor that is not a slice: a cache line, and the widest vector.
inline constexpr size_t kAlignment = 64;

// The least multiple of `alignment` that is at least `value`.
template <typename T>
constexpr T RoundUp(T value, T alignment) {
  return (value + alignment - 1) / alignment * alignment;
}

struct AllocatorStats {
  size_t live_bytes = 0;  // Asked for and not yet given back.
  size_t held_bytes = 0;  // Taken from the system or upstream: live, rounding and idle memory.
  size_t peak_live_bytes = 0;
  size_t peak_held_bytes = 0;
  uint64_t allocations = 0;  // `allocations - releases` blocks are live.
  uint64_t releases = 0;
  uint64_t failures = 0;
};

// How to move bytes that the host cannot touch, such as a GPU's. Both methods may be called from
// any thread. They may return before the work is done if it is ordered with all other work on the
// blocks, as it is on one stream: aliquot never waits, and reuses bytes once their handles are
// gone.
class DeviceAccess {
 public:
  virtual ~DeviceAccess() = default;
  // The ranges do not overlap. Either may be the host's memory, which must be done with on return.
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;
  virtual void Fill(void* to, uint8_t value, size_t bytes) = 0;
};

// A source of bytes. Every method may be called from any thread. An allocator must outlive the
// blocks and tensors that came from it.
class Allocator {
 public:
  Allocator() = default;
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  virtual ~Allocator() = default;

  // An uninitialised block, or null if there is no memory or a limit is reached. `alignment` is a
  // power of two. A request for no bytes gives a block like any other.
  [[nodiscard]] virtual void* Allocate(size_t bytes, size_t alignment) = 0;

  // Gives back a block, with the size and alignment that were asked for.
  virtual void Deallocate(void* block, size_t bytes, size_t alignment) = 0;

  // All zero for an allocator that keeps no count.
  virtual AllocatorStats Stats() const { return {}; }

  // Returns idle memory to the system, and says how many bytes that was.
  virtual size_t Trim() { return 0; }

  // Null if the host can read and write the blocks. Otherwise they are touched only through this,
  // which lives as long as the allocator.
  virtual DeviceAccess* device_access() const { return nullptr; }
};

// The allocator used where none is given: the process's malloc for small blocks, and pages from the
// system, huge where they pay, for large ones. It is never destroyed.
Allocator& DefaultAllocator();

}  // namespace aliquot
