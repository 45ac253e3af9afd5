// A general allocator for tensors, as fast as one that keeps every page and nearly as small as the
// peak of live bytes.
//
//   Arena arena({.limit = size_t{1} << 30});
//   Tensor tensor = *Tensor::Allocate(DType::kFloat32, {1024, 1024}, arena);
#pragma once

#include <limits>
#include <memory>

#include "aliquot/allocator/allocator.h"

namespace aliquot {

namespace internal {
class ArenaCore;
}

struct ArenaOptions {
  // Caps `held_bytes`, which counts whole pages: of 2 MiB, or of 64 KiB under a limit below 64 MiB.
  size_t limit = std::numeric_limits<size_t>::max();

  // For programs whose habits are not known. Memory that has been idle for about two seconds goes
  // back to the system, on a thread that the arena starts; sooner if the rest of the process grows,
  // or forks. A large block takes memory only as it is written, unless others of its size were
  // written: the arena looks into its blocks to learn that. `held_bytes` counts the system's pages.
  bool frugal = false;
};

// Best fit over huge pages, which it keeps until Trim, unless it is frugal, and moves to where they
// are needed. Blocks are aligned to at least kAlignment. Any thread may free any block, and a
// forked child may go on using the arena. Destroying it frees every block.
class Arena final : public Allocator {
 public:
  explicit Arena(const ArenaOptions& options = {});
  ~Arena() override;

  void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override;

  // Changes the size of a block where it is, or returns false and leaves it alone.
  [[nodiscard]] bool Resize(void* block, size_t bytes, size_t new_bytes, size_t alignment);

  // With several threads, `peak_live_bytes` may be off by the small blocks that they cache.
  AllocatorStats Stats() const override;

  // Pages under the few small blocks that other running threads have cached are kept.
  size_t Trim() override;

  // Whether the address lies in the arena's pages, in a block or not.
  bool Owns(const void* address) const;

 private:
  std::shared_ptr<internal::ArenaCore> core_;
};

}  // namespace aliquot
