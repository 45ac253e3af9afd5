#include "tools/backing_allocator.h"

#ifdef ALIQUOT_JEMALLOC
#include "aliquot/allocator/jemalloc/jemalloc_allocator.h"
#endif

namespace aliquot::tools {

absl::StatusOr<std::unique_ptr<Allocator>> MakeBackingAllocator() {
#ifdef ALIQUOT_JEMALLOC
  return MakeJemallocAllocator();
#else
  return nullptr;
#endif
}

}  // namespace aliquot::tools
