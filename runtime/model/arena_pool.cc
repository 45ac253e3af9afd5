#include "runtime/model/arena_pool.h"

#include <algorithm>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {

absl::StatusOr<StoragePin> ArenaPool::Take(size_t bytes, size_t at_most) {
  if (bytes == 0) return StoragePin();
  StoragePin idle;
  {
    const Lock lock(mutex_);
    largest_bytes_ = std::max<size_t>(largest_bytes_, bytes);
    if (!idle_.empty()) {
      idle = std::move(idle_.back());
      idle_.pop_back();
      idle_bytes_ -= idle->bytes();
    }
  }
  at_most = std::max(at_most, bytes);
  if (idle && idle->bytes() >= bytes && idle->bytes() <= at_most) return idle;
  size_t roomy = bytes;
  if (idle) {
    // One that was outgrown will be again. The room to spare costs nothing until it is written, and
    // the old arena is of a size that nobody will ask for, so the allocator should not keep it.
    if (idle->bytes() < bytes)
      roomy = std::clamp(idle->bytes() + idle->bytes() / 2, bytes, at_most);
    idle.reset();
    allocator().Trim();
  }
  absl::StatusOr<StoragePin> arena = Storage::Allocate(roomy, allocator());
  if (!arena.ok() && roomy > bytes) arena = Storage::Allocate(bytes, allocator());
  if (!arena.ok()) {
    largest_bytes_ = 0;
    return Annotate(arena.status(), "the arena");
  }
  return arena;
}

void ArenaPool::GiveBack(StoragePin arena) {
  if (!arena || !options_.keep_arenas) return;
  const Lock lock(mutex_);
  idle_bytes_ += arena->bytes();
  idle_.push_back(std::move(arena));
}

size_t ArenaPool::Trim() {
  std::vector<StoragePin> freed;  // After the lock.
  const Lock lock(mutex_);
  freed.swap(idle_);
  largest_bytes_ = 0;
  return idle_bytes_.exchange(0);
}

}  // namespace aliquot::internal
