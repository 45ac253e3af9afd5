// What a step has overwritten of a State, so that a step that fails can leave it as it was.
#pragma once

#include <vector>

#include "aliquot/scoped/tensor.h"

namespace aliquot::internal {

// Watches the steps that its thread runs while it lives.
class UndoLog {
 public:
  UndoLog();
  ~UndoLog();
  UndoLog(const UndoLog&) = delete;
  UndoLog& operator=(const UndoLog&) = delete;

  void Watch(Tensor tensor) { watched_.push_back(std::move(tensor)); }
  void RollBack();

  // A kernel that may be given one tensor as its feed and its output calls this before each write,
  // on the step's thread. It does nothing for bytes that nobody watches.
  static void BeforeWriting(std::byte* data, size_t bytes);

 private:
  UndoLog* const outer_;
  std::vector<Tensor> watched_;
  std::vector<std::span<std::byte>> writes_;
  std::vector<std::byte> old_bytes_;
};

}  // namespace aliquot::internal
