// What one thread of a PyTorch program is doing: its modules, its op and its autograd node.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include "allocator/trace/entry.h"
#include "python/aliquot/_torch/observer_table.h"

namespace aliquot::python {

// It tells the latest Tracer what it learns, so there must be one.
class Activity {
 public:
  static Activity& OfThisThread();

  // For PyTorch's observer.
  static const ObserverTable& Table();

  // `path` must stay valid for good. True if this begins a forward pass.
  bool EnterModule(std::string_view path);
  void LeaveModule();
  void SetOptimizing(bool optimizing) { optimizing_ = optimizing; }

  internal::trace::Pass pass() const;

  // The entry for a block that is made now, valid until the next call.
  internal::trace::Entry NewEntry();
  void Allocated(const void* block, size_t bytes);
  void Released(const void* block) { fresh_.erase(block); }

 private:
  // Where the forward pass made an autograd node.
  struct Cause {
    std::string_view module;
    const StackFrame* line = nullptr;
  };
  struct Node {
    std::string_view name;
    Cause cause;
  };
  // A block that the running op has made, and has not yet released.
  struct Fresh {
    size_t bytes = 0;
    const char* dtype = "";
    absl::InlinedVector<int64_t, 6> shape;
    bool is_copy = false;
  };
  class Causes;

  bool BeginOp(std::string_view name, NodeNumber next_node);
  bool EndOp(std::string_view name, std::span<const ObservedOutput> outputs);
  void BeginNode(NodeNumber node);
  void NoteResult(std::string_view op, const ObservedOutput& output);
  void DescribeSurvivors(std::span<const ObservedOutput> outputs);
  const void*& LastStridedLike(const ObservedOutput& output);

  std::vector<std::string_view> modules_;
  std::vector<Node> nodes_;  // A checkpoint runs one backward pass inside another.
  bool optimizing_ = false;
  int op_depth_ = 0;
  std::string_view op_;  // The outermost, which is the one that the user called.
  std::optional<const StackFrame*> op_line_;
  absl::flat_hash_map<const void*, Fresh> fresh_;
  std::array<const void*, 251> last_strided_{};  // Blocks, by the hash of a shape.
  std::vector<StackFrame> stack_;
};

}  // namespace aliquot::python
