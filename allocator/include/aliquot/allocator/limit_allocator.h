// A cap on what may be taken from another allocator.
#pragma once

#include <memory>

#include "aliquot/allocator/allocator.h"

namespace aliquot {

namespace internal {
class Counters;
}

// Refuses a block that would take the live bytes past `limit`. It counts bytes as they were asked
// for, without the upstream's rounding or idle memory. `upstream` must outlive it.
class LimitAllocator final : public Allocator {
 public:
  LimitAllocator(Allocator& upstream, size_t limit);
  ~LimitAllocator() override;

  void* Allocate(size_t bytes, size_t alignment) override;
  void Deallocate(void* block, size_t bytes, size_t alignment) override;
  AllocatorStats Stats() const override;
  size_t Trim() override { return upstream_.Trim(); }
  DeviceAccess* device_access() const override { return upstream_.device_access(); }

 private:
  Allocator& upstream_;
  size_t limit_;
  std::unique_ptr<internal::Counters> counters_;
};

}  // namespace aliquot
