#include "runtime/formats/tensor_pool.h"

#include <cstring>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {
namespace {

constexpr size_t kLeastPooledBytes = size_t{64} << 10;
// Keeps the work linear in the file, however alike its tensors are.
constexpr size_t kMaxPoolCandidates = 4;

bool FileHolds(const InputFile& file, uint64_t offset, const Tensor& tensor) {
  std::vector<std::byte> piece(kLeastPooledBytes);
  for (size_t done = 0; done < tensor.bytes(); done += piece.size()) {
    piece.resize(std::min(piece.size(), tensor.bytes() - done));
    if (!file.Read(offset + done, piece).ok() ||
        std::memcmp(piece.data(), tensor.raw() + done, piece.size()) != 0) {
      return false;
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<Tensor> TensorPool::Read(const InputFile& file, uint64_t offset, DType dtype,
                                        const Shape& shape) {
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  std::string sample(128, '\0');
  if (bytes < kLeastPooledBytes ||
      !file.Read(offset + bytes / 2, as_writable_bytes(std::span(sample))).ok()) {
    return file.ReadTensor(offset, dtype, shape);
  }
  std::vector<Tensor>& candidates = similar_[{bytes, std::move(sample)}];
  for (const Tensor& candidate : candidates) {
    if (candidate.dtype() == dtype && FileHolds(file, offset, candidate)) {
      return candidate.Reshape(shape);
    }
  }
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, file.ReadTensor(offset, dtype, shape));
  if (candidates.size() == kMaxPoolCandidates) candidates.erase(candidates.begin());
  candidates.push_back(tensor);
  return tensor;
}

}  // namespace aliquot::internal
