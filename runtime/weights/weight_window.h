// Keeps only the weights that were read last resident, of those that are mapped from the cache.
#pragma once

#include <span>
#include <vector>

#include "aliquot/runtime/graph.h"
#include "allocator/system/fork_safe_mutex.h"

namespace aliquot::internal {

// Thread-safe. Bytes that have left the window can still be read, and the system then fetches them
// again. Bytes outside the mapping are ignored.
class WeightWindow {
 public:
  using Bytes = std::span<const std::byte>;

  // The smallest window that holds what any one node of the graph reads at a time.
  static size_t LeastBytes(const Graph& graph);

  // The mapping must outlive it.
  WeightWindow(Bytes mapping, size_t bytes);

  // How much a kernel that can read its weights in parts should read at a time.
  size_t part_bytes() const;

  // Makes room for bytes that are about to be read.
  void Admit(Bytes bytes) { Enter(bytes, /*fetches=*/false); }
  // The same, if all will be read. It maps them at once, and has the disk start on the next.
  void Fetch(Bytes bytes) { Enter(bytes, /*fetches=*/true); }
  // Releases all, also what was read without being admitted.
  void Clear();

 private:
  void Enter(Bytes bytes, bool fetches);
  void Advise(uintptr_t begin, uintptr_t end, int advice) const;

  const uintptr_t begin_, end_;
  const size_t capacity_;  // In huge pages, since the system may map that much at one fault.
  ForkSafeMutex mutex_;
  std::vector<uintptr_t> resident_ ALIQUOT_GUARDED_BY(mutex_);  // Their starts; the newest is last.
};

}  // namespace aliquot::internal
