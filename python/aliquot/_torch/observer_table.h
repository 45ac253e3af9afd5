// What the observer of PyTorch's ops tells the extension. Each function is called on the thread
// that runs the op, with or without the GIL, and never takes it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace aliquot::python {

// A dense tensor on the CPU that an op has returned.
struct ObservedOutput {
  const void* block;  // Of its storage.
  size_t bytes;       // Of its own elements.
  const char* dtype;
  const int64_t* shape;
  size_t rank;
  bool is_contiguous;
  bool has_graph;
};

// Autograd numbers the nodes that each thread makes. `number` is negative if there is none.
struct NodeNumber {
  uint64_t thread;
  int64_t number;
};

struct ObserverTable {
  // These two say whether the op is the outermost. `name` lasts until its end.
  bool (*begin_op)(const char* name, NodeNumber next_node);
  bool (*end_op)(const char* name, const ObservedOutput* outputs, size_t count);
  void (*begin_node)(NodeNumber node);

  // A token for the user's current line, which stays valid.
  const void* (*current_line)();
  // Nothing holds the block but views of `viewed_bytes` in all, the first made at `line`.
  void (*pinned)(const void* block, size_t viewed_bytes, const void* line);
};

// A block counts as pinned if it has this many bytes, and its views cover at most half of it.
inline constexpr size_t kLeastPinnedBytes = size_t{64} << 10;
constexpr bool IsSmallView(size_t viewed_bytes, size_t block_bytes) {
  return block_bytes >= kLeastPinnedBytes && viewed_bytes <= block_bytes / 2;
}

}  // namespace aliquot::python
