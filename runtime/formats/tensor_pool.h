// Reads tensors from files, so that equal ones are never in memory twice.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/formats/file.h"

namespace aliquot::internal {

// It holds on to what it has read. Used by one thread.
class TensorPool {
 public:
  // As InputFile::ReadTensor, but a large tensor may share its bytes with one that was read before.
  // If `transposed` is not null, a large matrix may also be given as its transpose, where that was
  // read before; `*transposed` is then set.
  absl::StatusOr<Tensor> Read(const InputFile& file, uint64_t offset, DType dtype,
                              const Shape& shape, bool* transposed = nullptr);

 private:
  // By size, and by some bytes from the middle. The newest is last.
  std::map<std::pair<size_t, std::string>, std::vector<Tensor>> similar_;
  std::map<std::pair<int64_t, int64_t>, Tensor> matrices_;  // The first large one of each shape.
};

}  // namespace aliquot::internal
