// Standard containers in an arena, and tensors in a standard resource.
#include <aliquot/allocator/arena.h>
#include <aliquot/allocator/pmr.h>
#include <aliquot/scoped/tensor.h>

#include <iostream>
#include <vector>

int main() {
  aliquot::Arena arena({.limit = 1 << 20});
  aliquot::MemoryResource resource(arena);
  std::pmr::vector<float> values(1000, &resource);
  try {
    values.resize(1 << 20);
    return 1;
  } catch (const std::bad_alloc&) {
    std::cout << "refused, with " << arena.Stats().live_bytes << " bytes still live\n";
  }

  std::pmr::monotonic_buffer_resource scratch;
  aliquot::ResourceAllocator allocator(scratch);
  return aliquot::Tensor::Allocate(aliquot::DType::kFloat32, {4, 8}, allocator).ok() ? 0 : 1;
}
