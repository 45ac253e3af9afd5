// Reads tensors from files, so that none is ever in memory twice, or wider than it need be.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/formats/file.h"

namespace aliquot::internal {

// The other forms in which a reader can take a large float32 tensor.
struct Leeway {
  // If not null: as its transpose, where that was read before. `*transposed` then says so.
  bool* transposed = nullptr;
  // As bfloat16, or else float16, if every element is exact in that.
  bool narrow = false;
};

// It holds on to what it has read. Used by one thread.
class TensorPool {
 public:
  explicit TensorPool(Allocator& allocator) : allocator_(allocator) {}

  // As InputFile::ReadTensor, but a large tensor may share its bytes with one that was read before.
  absl::StatusOr<Tensor> Read(const InputFile& file, uint64_t offset, DType dtype,
                              const Shape& shape, Leeway leeway);

 private:
  Allocator& allocator_;
  // By size, and by some bytes from the middle. The newest is last.
  std::map<std::pair<size_t, std::string>, std::vector<Tensor>> similar_;
  // The first large matrix of each type and shape.
  std::map<std::tuple<DType, int64_t, int64_t>, Tensor> matrices_;
};

}  // namespace aliquot::internal
