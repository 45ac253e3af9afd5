#include "runtime/formats/tensor_pool.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {
namespace {

constexpr size_t kLeastPooledBytes = size_t{64} << 10;
// Keeps the work linear in the file, however alike its tensors are.
constexpr size_t kMaxPoolCandidates = 4;
constexpr size_t kLeastTransposedBytes = size_t{4} << 20;
constexpr int64_t kElementsInFileBand = 1 << 20;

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

// The first row is compared alone, since an unrelated matrix differs there.
bool FileHoldsTranspose(const InputFile& file, uint64_t offset, const Tensor& matrix) {
  const int64_t rows = matrix.shape()[1], columns = matrix.shape()[0];  // In the file.
  const int64_t most_rows = std::max<int64_t>(kElementsInFileBand / columns, 1);
  const auto* const values = matrix.data<float>();
  std::vector<uint32_t> band;
  for (int64_t first = 0, count = 1; first < rows; first += count, count = most_rows) {
    count = std::min(count, rows - first);
    band.resize(count * columns);
    const uint64_t at = offset + first * columns * sizeof(float);
    if (!file.Read(at, as_writable_bytes(std::span(band))).ok()) return false;
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = 0; row < count; ++row) {
        const float value = values[column * rows + first + row];
        if (band[row * columns + column] != std::bit_cast<uint32_t>(value)) return false;
      }
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<Tensor> TensorPool::Read(const InputFile& file, uint64_t offset, DType dtype,
                                        const Shape& shape, bool* transposed) {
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
  const bool is_large_matrix =
      dtype == DType::kFloat32 && shape.rank() == 2 && bytes >= kLeastTransposedBytes;
  if (is_large_matrix && transposed != nullptr) {
    const auto twin = matrices_.find({shape[1], shape[0]});
    *transposed = twin != matrices_.end() && FileHoldsTranspose(file, offset, twin->second);
    if (*transposed) return twin->second;
  }
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, file.ReadTensor(offset, dtype, shape));
  if (is_large_matrix) matrices_.try_emplace({shape[0], shape[1]}, tensor);
  if (candidates.size() == kMaxPoolCandidates) candidates.erase(candidates.begin());
  candidates.push_back(tensor);
  return tensor;
}

}  // namespace aliquot::internal
