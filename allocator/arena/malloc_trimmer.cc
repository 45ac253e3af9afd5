#include "allocator/arena/malloc_trimmer.h"

#include <malloc.h>

#include <algorithm>

#include "allocator/system/pages.h"

namespace aliquot::internal {

void MallocTrimmer::NoteGrowth(size_t bytes) {
  if (unchecked_bytes_.fetch_add(bytes) + bytes < kHugePageBytes) return;
  unchecked_bytes_ = 0;
  const size_t resident = ProcessResidentBytes();
  // A vast block may never be written, and must not put the next trim out of reach.
  const size_t expected = resident + std::min(bytes, resident);
  if (const size_t last = trimmed_at_; expected <= last + last / 16) return;
  trimmed_at_ = expected;
  malloc_trim(0);
  const auto heap = mallinfo2();
  has_small_holes_ = heap.fordblks > std::max(resident / 32, 4 * kHugePageBytes) &&
                     heap.fordblks < heap.ordblks * kSmallHoleBytes;
}

}  // namespace aliquot::internal
