// Memory for a load that must not hold all of its weights. What does not fit goes to a nameless
// file, which is mapped. Those pages can leave the process at any time and lose nothing, so passes
// and kernels need not know. They leave at each allocation, and where code that goes through a
// large tensor calls Shed.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "aliquot/scoped/tensor.h"
#include "allocator/system/fork_safe_mutex.h"

namespace aliquot::internal {

class Spill final : public Allocator {
 public:
  // Its blocks may outlive this, also in forked children.
  using Handle = std::unique_ptr<Spill, void (*)(Spill*)>;

  // Gives `memory_bytes` from DefaultAllocator, and the rest from a file in `folder`. If that is
  // empty or cannot be written, the file is in $TMPDIR, or else in /var/tmp.
  static Handle Make(size_t memory_bytes, std::string folder);

  void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override;

  // Why the file could not take a block, if it could not.
  absl::Status failure() const;

  bool IsInFile(const void* address) const;
  void Shed(const std::byte* start, size_t bytes) const;

 private:
  Spill(size_t memory_bytes, std::string folder)
      : memory_limit_(memory_bytes), folder_(std::move(folder)) {}
  ~Spill() override;

  absl::StatusOr<void*> AllocateInFile(size_t bytes) ALIQUOT_REQUIRES(mutex_);
  const std::span<std::byte>* MappingOf(const void* address) const ALIQUOT_REQUIRES(mutex_);
  void Release(bool by_handle);

  const size_t memory_limit_;
  mutable ForkSafeMutex mutex_;
  std::string folder_ ALIQUOT_GUARDED_BY(mutex_);
  size_t memory_bytes_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  size_t blocks_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  bool has_handle_ ALIQUOT_GUARDED_BY(mutex_) = true;
  absl::Status failure_ ALIQUOT_GUARDED_BY(mutex_);
  int descriptor_ ALIQUOT_GUARDED_BY(mutex_) = -1;
  // They lie end to end in the file. No address is given twice, so a new block holds zeros.
  std::vector<std::span<std::byte>> mappings_ ALIQUOT_GUARDED_BY(mutex_);
  size_t mapped_bytes_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  size_t unused_bytes_ ALIQUOT_GUARDED_BY(mutex_) = 0;  // At the end of the last.
};

// Whether the tensor lies in the file of a Spill.
bool IsSpilled(const Tensor& tensor);
// If it does, lets the pages at these of its bytes leave the process.
void Shed(const Tensor& tensor, size_t offset, size_t bytes);

// Shows `visit` the bytes of any tensor, up to one huge page at a time, and sheds each slab
// afterwards. Stops, and returns false, if `visit` does.
bool ForEachSlab(const Tensor& tensor, absl::FunctionRef<bool(size_t offset, size_t bytes)> visit);

}  // namespace aliquot::internal
