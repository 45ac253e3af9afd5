#include "runtime/execute/arena_pool.h"

#include <algorithm>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {

absl::StatusOr<StoragePin> ArenaPool::Take(size_t bytes) {
  if (bytes == 0) return StoragePin();
  StoragePin idle;
  {
    const Lock lock(mutex_);
    largest_bytes_ = std::max<size_t>(largest_bytes_, bytes);
    if (!idle_.empty()) {
      idle = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (idle && idle->bytes() >= bytes) return idle;
  if (idle) {
    // One that was outgrown will be again. The room to spare costs nothing until it is written, and
    // the old arena is of a size that nobody will ask for, so the allocator should not keep it.
    const size_t roomy = idle->bytes() + idle->bytes() / 2;
    idle.reset();
    options_.allocator->Trim();
    absl::StatusOr<StoragePin> arena =
        Storage::Allocate(std::max(bytes, std::min(roomy, options_.memory_limit.value_or(roomy))),
                          *options_.allocator);
    if (arena.ok()) return arena;
  }
  absl::StatusOr<StoragePin> arena = Storage::Allocate(bytes, *options_.allocator);
  if (arena.ok()) return arena;
  largest_bytes_ = 0;
  return Annotate(arena.status(), "the arena");
}

void ArenaPool::GiveBack(StoragePin arena) {
  if (!arena) return;
  const Lock lock(mutex_);
  idle_.push_back(std::move(arena));
}

size_t ArenaPool::Trim() {
  std::vector<StoragePin> freed;
  {
    const Lock lock(mutex_);
    freed.swap(idle_);
    largest_bytes_ = 0;
  }
  size_t bytes = 0;
  for (const StoragePin& arena : freed) bytes += arena->bytes();
  return bytes;
}

}  // namespace aliquot::internal
