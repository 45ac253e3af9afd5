// Catches the misuse of any allocator's blocks, in an ordinary build.
//
//   GuardAllocator guard(DefaultAllocator());
//   Tensor t = *Tensor::Allocate(DType::kFloat32, {4}, guard);   // Four NaNs.
//   t.data<float>()[4] = 1;
//   t = {};   // "overrun: bytes [16, 20) of a block of 16 bytes at 0x... were written"
//
// Scopes and arenas whose allocator is the guard itself, and not an adaptor over it, are guarded
// inside as well: their padding and dead slices hold NaN, and writes to them are reported. A write
// into a live neighbour is beyond a guard; `aliquot check` finds those.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string>

#include "aliquot/allocator/allocator.h"

namespace aliquot {

namespace internal {
class GuardInspector;
class Storage;
}  // namespace internal

struct GuardFault {
  enum class Kind : uint8_t {
    kOverrun,
    kUnderrun,
    kWriteAfterFree,
    kWriteBetweenSlices,  // Into the padding or a dead slice of a scope or an arena.
    kDoubleFree,
    kForeignFree,  // Also a second free of a block that has left the quarantine.
    kWrongSize,    // Freed with another size or alignment than was asked for.
    kLeak,
    kDeviceMemory,  // A request was refused, since the host cannot touch the upstream's blocks.
  };

  Kind kind{};
  const void* block = nullptr;
  size_t bytes = 0;  // Of the block.
  // For writes, the range that changed, from the start of the block.
  ptrdiff_t begin = 0;
  ptrdiff_t end = 0;
  std::string origin;  // What GuardOptions::origin said when the block was allocated.
};

// One line, such as "overrun: bytes [16, 20) of a block of 16 bytes at 0x5000, allocated at
// net.py:12, were written".
std::ostream& operator<<(std::ostream& out, const GuardFault& fault);

struct GuardOptions {
  size_t red_zone_bytes = 256;  // At least this many on each side of a block; at most 1 GiB.
  // Released blocks are kept from reuse until they take more than this, red zones included.
  size_t quarantine_bytes = size_t{64} << 20;
  // Ends each block, as nearly as its alignment allows, at a page that cannot be touched, and bars
  // quarantined blocks likewise. A stray read or write then raises SIGSEGV where it happens. Past
  // the system's limit on mappings, blocks have red zones only.
  bool guard_pages = false;
  bool report_leaks = true;  // When the guard is destroyed.

  // Both are called on the thread that uses the guard, outside its lock. They must not make or drop
  // tensors.
  std::function<std::string()> origin;  // Says who is allocating, such as a file and a line.
  std::function<void(const GuardFault&)> on_fault;  // The default prints to standard error.

  // Unless it is zero, blocks too large for the quarantine are kept in one of their own: the last
  // that was released, whatever its size, and those before it up to this many bytes in all.
  size_t large_quarantine_bytes = 0;
};

// Fresh and released memory reads as NaN in every floating-point type. A write is found when its
// block is freed or leaves the quarantine, or by Verify. No fault aborts: a bad free is reported
// and ignored. Thread-safe, and survives `fork`. `upstream` must outlive the guard.
class GuardAllocator final : public Allocator {
 public:
  explicit GuardAllocator(Allocator& upstream, GuardOptions options = {});
  // Reports leaks, and gives every block back.
  ~GuardAllocator() override;

  [[nodiscard]] void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override;
  AllocatorStats Stats() const override;
  size_t Trim() override;  // Empties the quarantine first.
  DeviceAccess* device_access() const override;

  // Looks at every red zone and quarantined block now. Says how many new faults it reported.
  size_t Verify();

  // How many faults have been reported.
  size_t fault_count() const;

 private:
  friend class internal::GuardInspector;
  friend class internal::Storage;
  void ReportWriteBetweenSlices(const void* block, size_t begin, size_t end);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace aliquot
