#include "runtime/formats/tensor_pool.h"

#include <algorithm>
#include <cstring>

#include "aliquot/allocator/status.h"
#include "allocator/system/pages.h"
#include "runtime/formats/spill.h"

namespace aliquot::internal {
namespace {

constexpr size_t kLeastPooledBytes = size_t{64} << 10;
// Keeps the work linear in the file, however alike its tensors are.
constexpr size_t kMaxPoolCandidates = 4;
constexpr size_t kLeastTransposedBytes = size_t{4} << 20;
constexpr int64_t kElementsInFileBand = 1 << 20;
constexpr int64_t kElementsInFilePiece = 1 << 17;

// Each takes the bits of float32s to a narrower type, and says whether all of them were exact.
bool NarrowToBfloat16(std::span<const uint32_t> wide, uint16_t* narrow) {
  uint32_t all = 0;
#pragma omp simd reduction(| : all)
  for (size_t i = 0; i < wide.size(); ++i) {
    narrow[i] = wide[i] >> 16;
    all |= wide[i];
  }
  return (all & 0xffff) == 0;
}

bool NarrowToFloat16(std::span<const uint32_t> wide, uint16_t* narrow) {
  constexpr int kLeastExponent = 127 - 14, kMostExponent = 127 + 15;
  for (const uint32_t bits : wide) {
    const uint32_t magnitude = bits & 0x7fffffff;
    const auto exponent = static_cast<int>(magnitude >> 23);
    const int dropped = 13 + std::max(kLeastExponent - exponent, 0);
    // With its leading one, which adds 1 to the exponent of a normal number.
    const uint32_t digits = (magnitude & 0x7fffff) | 0x800000;
    *narrow = (bits >> 16) & 0x8000;
    if (magnitude != 0) {
      if (exponent > kMostExponent || dropped > 23 || digits % (1U << dropped) != 0) return false;
      *narrow |= (std::max(exponent - kLeastExponent, 0) << 10) + (digits >> dropped);
    }
    ++narrow;
  }
  return true;
}

// A tensor's elements in a file, as they are or narrowed.
class StoredElements {
 public:
  StoredElements(const InputFile& file, uint64_t offset, DType dtype, int64_t count)
      : file_(file), offset_(offset), count_(count), stored_(dtype), given_(dtype) {}

  DType dtype() const { return given_; }

  void NarrowIfExact() {
    for (const DType narrow : {DType::kBfloat16, DType::kFloat16}) {
      given_ = narrow;
      if (AllPieces([](size_t, std::span<const std::byte>) { return true; })) return;
    }
    given_ = stored_;
  }

  absl::Status Read(int64_t first, int64_t count, std::byte* to) {
    const uint64_t at = offset_ + first * SizeOf(stored_);
    if (given_ == stored_) return file_.Read(at, {to, count * SizeOf(stored_)});
    wide_.resize(count);
    ALIQUOT_RETURN_IF_ERROR(file_.Read(at, as_writable_bytes(std::span(wide_))));
    const auto narrow = given_ == DType::kBfloat16 ? NarrowToBfloat16 : NarrowToFloat16;
    if (narrow(wide_, reinterpret_cast<uint16_t*>(to))) return absl::OkStatus();
    return Invalid("it changed while it was being read");
  }

  absl::Status ReadAll(Tensor& tensor) {
    const size_t width = SizeOf(given_);
    for (int64_t first = 0; first < count_; first += kElementsInFilePiece) {
      const int64_t count = std::min(kElementsInFilePiece, count_ - first);
      ALIQUOT_RETURN_IF_ERROR(Read(first, count, tensor.raw() + first * width));
      Shed(tensor, first * width, count * width);
    }
    NormalizeBools(tensor);
    return absl::OkStatus();
  }

  bool AreThoseOf(const Tensor& tensor) {
    return tensor.dtype() == given_ && AllPieces([&](size_t at, std::span<const std::byte> piece) {
             const bool same = std::memcmp(piece.data(), tensor.raw() + at, piece.size()) == 0;
             Shed(tensor, at, piece.size());
             return same;
           });
  }

  // The first row is compared alone, since an unrelated matrix differs there.
  template <typename Bits>
  bool AreTransposeOf(const Tensor& matrix) {
    const int64_t rows = matrix.shape()[1], columns = matrix.shape()[0];  // In the file.
    const int64_t most_rows = std::max<int64_t>(kElementsInFileBand / columns, 1);
    const int64_t columns_in_slab = std::max<int64_t>(kHugePageBytes / (rows * sizeof(Bits)), 1);
    std::vector<Bits> band;
    for (int64_t first = 0, count = 1; first < rows; first += count, count = most_rows) {
      count = std::min(count, rows - first);
      band.resize(count * columns);
      auto* const bytes = reinterpret_cast<std::byte*>(band.data());
      if (!Read(first * columns, count * columns, bytes).ok()) return false;
      for (int64_t column = 0; column < columns; ++column) {
        if (column % columns_in_slab == 0) Shed(matrix, 0, matrix.bytes());
        const std::byte* held = matrix.raw() + (column * rows + first) * sizeof(Bits);
        for (int64_t row = 0; row < count; ++row, held += sizeof(Bits)) {
          if (std::memcmp(&band[row * columns + column], held, sizeof(Bits)) != 0) return false;
        }
      }
    }
    return true;
  }

 private:
  // Whether each piece can be read, and passes `test` with its offset in bytes. They start small,
  // since most tests fail at once.
  template <typename Test>
  bool AllPieces(const Test& test) {
    std::vector<std::byte> piece;
    for (int64_t first = 0, count = 256; first < count_;
         first += count, count = kElementsInFilePiece) {
      count = std::min(count, count_ - first);
      piece.resize(count * SizeOf(given_));
      if (!Read(first, count, piece.data()).ok() || !test(first * SizeOf(given_), piece)) {
        return false;
      }
    }
    return true;
  }

  const InputFile& file_;
  const uint64_t offset_;
  const int64_t count_;
  const DType stored_;
  DType given_;
  std::vector<uint32_t> wide_;
};

}  // namespace

absl::StatusOr<Tensor> TensorPool::Read(const InputFile& file, uint64_t offset, DType dtype,
                                        const Shape& shape, Leeway leeway) {
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  ALIQUOT_RETURN_IF_ERROR(file.CheckRange(offset, bytes));
  StoredElements elements(file, offset, dtype, shape.elements());
  if (leeway.narrow && dtype == DType::kFloat32) elements.NarrowIfExact();

  std::vector<Tensor>* candidates = nullptr;
  if (bytes >= kLeastPooledBytes) {
    std::string sample(128, '\0');
    ALIQUOT_RETURN_IF_ERROR(file.Read(offset + bytes / 2, as_writable_bytes(std::span(sample))));
    candidates = &similar_[{bytes, std::move(sample)}];
    for (const Tensor& candidate : *candidates) {
      if (elements.AreThoseOf(candidate)) return candidate.Reshape(shape);
    }
  }
  const bool is_large_matrix =
      dtype == DType::kFloat32 && shape.rank() == 2 && bytes >= kLeastTransposedBytes;
  if (is_large_matrix && leeway.transposed != nullptr) {
    const auto twin = matrices_.find({elements.dtype(), shape[1], shape[0]});
    *leeway.transposed =
        twin != matrices_.end() &&
        (elements.dtype() == dtype ? elements.AreTransposeOf<uint32_t>(twin->second)
                                   : elements.AreTransposeOf<uint16_t>(twin->second));
    if (*leeway.transposed) return twin->second;
  }
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(elements.dtype(), shape, allocator_));
  ALIQUOT_RETURN_IF_ERROR(elements.ReadAll(tensor));
  if (is_large_matrix) matrices_.try_emplace({tensor.dtype(), shape[0], shape[1]}, tensor);
  if (candidates != nullptr) {
    if (candidates->size() == kMaxPoolCandidates) candidates->erase(candidates->begin());
    candidates->push_back(tensor);
  }
  return tensor;
}

}  // namespace aliquot::internal
