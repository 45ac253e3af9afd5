// A file that tensors are read from.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/scoped/tensor.h"

namespace aliquot::internal {

// The same in every process. `seed` chains it to an earlier hash.
uint64_t HashBytes(std::span<const std::byte> bytes, uint64_t seed = 0);
uint64_t HashText(std::string_view text, uint64_t seed = 0);

// An open regular file, or bytes in memory that stand for one. Errors do not name it: the caller
// knows what to call it.
class InputFile {
 public:
  // What a file holds: a hash of each block.
  using Digest = std::shared_ptr<const std::vector<uint64_t>>;

  // Once `stop` is requested, reading fails with kCancelled.
  static absl::StatusOr<InputFile> Open(const std::string& path, std::stop_token stop = {});
  // The bytes must outlive it.
  explicit InputFile(std::span<const std::byte> bytes, std::stop_token stop = {})
      : memory_(bytes.data()), size_(bytes.size()), stop_(std::move(stop)) {}
  InputFile(InputFile&& other) noexcept;
  ~InputFile();

  int descriptor() const { return descriptor_; }
  uint64_t size() const { return size_; }

  // All three fail if the file ends too soon, the last before it allocates.
  absl::Status CheckRange(uint64_t offset, size_t bytes) const;
  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) const;
  absl::StatusOr<Tensor> ReadTensor(uint64_t offset, DType dtype, const Shape& shape) const;

  // Reads it from `offset` to the end.
  absl::StatusOr<Digest> TakeDigest(uint64_t offset = 0) const;
  // From now on, reading fails where the file is not as it was when it gave that of the whole.
  void Expect(Digest digest) { expected_ = std::move(digest); }

 private:
  absl::Status ReadUnchecked(uint64_t offset, std::span<std::byte> bytes) const;

  int descriptor_ = -1;
  const std::byte* memory_;  // Unless there is a descriptor.
  uint64_t size_;
  std::stop_token stop_;
  Digest expected_;
};

inline uint64_t HashOf(const InputFile::Digest& digest, uint64_t seed = 0) {
  return HashBytes(std::as_bytes(std::span(*digest)), seed);
}

// What errno says, as kUnavailable.
absl::Status LastSystemError();
// Takes the disk's space for a range of a file that is open for writing.
absl::Status ReserveInFile(int descriptor, uint64_t offset, uint64_t bytes);

// kCancelled if a stop was requested.
absl::Status CheckLoadGoesOn(const std::stop_token& stop);

// Makes each element of a bool tensor 0 or 1. A file may hold any byte there.
void NormalizeBools(Tensor& tensor);

}  // namespace aliquot::internal
