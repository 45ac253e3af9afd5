#include <cstdlib>

#include "aliquot/allocator/allocator.h"

namespace aliquot {
namespace {

class MallocAllocator final : public Allocator {
 public:
  void* Allocate(size_t bytes, size_t alignment) override {
    return std::aligned_alloc(alignment, RoundUp(bytes + (bytes == 0 ? 1 : 0), alignment));
  }
  void Deallocate(void* block, size_t /*bytes*/, size_t /*alignment*/) override { std::free(block); }
};

}  // namespace

Allocator& DefaultAllocator() {
  static auto* const allocator = new MallocAllocator;
  return *allocator;
}

}  // namespace aliquot
