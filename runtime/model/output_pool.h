// Storage for the outputs that callers feed back, such as a decoder's cache. They are a little
// larger at each step, so an allocator would give fresh pages each time, and each would fault.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "allocator/system/fork_safe_mutex.h"
#include "runtime/compile/program.h"

namespace aliquot::internal {

struct ModelState;

// For each such output it keeps the block that a caller dropped last, but only while some caller
// holds another: a loop takes turns between two blocks, and both go when it ends. Thread-safe.
class OutputPool {
 public:
  // The caller's buffers, and one for each other output that a State would carry and that is large.
  std::vector<Tensor> Fill(const ModelState& model, const Program& program,
                           std::vector<Tensor> buffers);

  // Lets go of the idle blocks, and says how many bytes they had.
  size_t Trim();

 private:
  class Spare;
  struct Output {
    Tensor Take(const TensorType& type, Allocator& allocator);

    size_t index;
    std::weak_ptr<Spare> spare;  // The blocks that are in use own it.
  };

  ForkSafeMutex mutex_;
  std::optional<std::vector<Output>> outputs_ ALIQUOT_GUARDED_BY(mutex_);  // From the first step.
};

}  // namespace aliquot::internal
