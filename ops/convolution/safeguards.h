// What stands between a kernel and oneDNN, where oneDNN alone would give a wrong value or crash.
#pragma once

#include <memory>

#include <absl/functional/function_ref.h>

#include "ops/convolution/onednn.h"
#include "runtime/graph/code_cache.h"

namespace aliquot::ops::dnn {

class GeneratedPrimitive : public Primitive, public internal::GeneratedCode {};

// Bytes from the heap, aligned as a tensor's are. It throws std::bad_alloc.
class AlignedBytes {
 public:
  explicit AlignedBytes(size_t bytes);
  std::byte* data() const { return const_cast<std::byte*>(tensor_.raw()); }

 private:
  Tensor tensor_;
};

// oneDNN writes its code through a null pointer if it gets no memory for it. This throws
// std::bad_alloc if the process's limits leave too little to be sure.
void CheckRoomForCode();

// A primitive whose activation treats NaN and infinity as the op of its own does, and that may run
// on another number of threads than it was made for. `make` gives oneDNN's own for a problem.
std::shared_ptr<const GeneratedPrimitive> WithSafeguards(
    const Problem& problem,
    absl::FunctionRef<std::unique_ptr<GeneratedPrimitive>(const Problem&)> make);

}  // namespace aliquot::ops::dnn
