#include "aliquot/allocator/limit_allocator.h"

#include "allocator/adaptors/counters.h"

namespace aliquot {

LimitAllocator::LimitAllocator(Allocator& upstream, size_t limit)
    : upstream_(upstream), limit_(limit), counters_(std::make_unique<internal::Counters>()) {}

LimitAllocator::~LimitAllocator() = default;

void* LimitAllocator::Allocate(size_t bytes, size_t alignment) {
  return counters_->Allocate(bytes, limit_, [&] { return upstream_.Allocate(bytes, alignment); });
}

void LimitAllocator::Deallocate(void* block, size_t bytes, size_t alignment) {
  upstream_.Deallocate(block, bytes, alignment);
  counters_->Release(bytes);
}

AllocatorStats LimitAllocator::Stats() const { return counters_->Stats(); }

}  // namespace aliquot
