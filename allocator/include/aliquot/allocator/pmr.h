// Adaptors between Allocator and std::pmr.
//
//   Arena arena;
//   MemoryResource resource(arena);
//   std::pmr::vector<float> values(1000, &resource);
#pragma once

#include <memory_resource>
#include <mutex>
#include <new>
#include <stdexcept>

#include "aliquot/allocator/allocator.h"

namespace aliquot {

// Lets standard containers use an allocator, which must outlive them. Throws std::bad_alloc when
// the allocator refuses, and std::invalid_argument at once if its memory is a device's.
class MemoryResource final : public std::pmr::memory_resource {
 public:
  explicit MemoryResource(Allocator& allocator) : allocator_(allocator) {
    if (allocator.device_access() != nullptr) {
      throw std::invalid_argument("containers cannot live in a device's memory");
    }
  }

 private:
  void* do_allocate(size_t bytes, size_t alignment) override {
    void* block = allocator_.Allocate(bytes, alignment);
    if (block == nullptr) throw std::bad_alloc();
    return block;
  }
  void do_deallocate(void* block, size_t bytes, size_t alignment) override {
    allocator_.Deallocate(block, bytes, alignment);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override {
    const auto* resource = dynamic_cast<const MemoryResource*>(&other);
    return resource != nullptr && &resource->allocator_ == &allocator_;
  }

  Allocator& allocator_;
};

// Lets tensors, scopes and models use a resource, which must outlive them. Calls take turns, so the
// resource need not be thread-safe. It keeps no count; a LimitAllocator over it does.
class ResourceAllocator final : public Allocator {
 public:
  explicit ResourceAllocator(std::pmr::memory_resource& resource) : resource_(resource) {}

  void* Allocate(size_t bytes, size_t alignment) override {
    const std::lock_guard lock(mutex_);
    try {
      return resource_.allocate(bytes, alignment);
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }
  void Deallocate(void* block, size_t bytes, size_t alignment) override {
    const std::lock_guard lock(mutex_);
    resource_.deallocate(block, bytes, alignment);
  }

 private:
  std::pmr::memory_resource& resource_;
  std::mutex mutex_;  // Guards the calls to `resource_`.
};

}  // namespace aliquot
