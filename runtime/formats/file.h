// A file that tensors are read from.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include <absl/status/statusor.h>

#include "aliquot/scoped/tensor.h"

namespace aliquot::internal {

// An open regular file. Errors do not name it: the caller knows what to call it.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::string& path);
  InputFile(InputFile&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)), size_(other.size_) {}
  ~InputFile();

  int descriptor() const { return descriptor_; }
  uint64_t size() const { return size_; }

  // Both fail if the file ends too soon, the second before it allocates.
  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) const;
  absl::StatusOr<Tensor> ReadTensor(uint64_t offset, DType dtype, const Shape& shape) const;

 private:
  explicit InputFile(int descriptor) : descriptor_(descriptor) {}
  absl::Status CheckRange(uint64_t offset, size_t bytes) const;

  int descriptor_;
  uint64_t size_ = 0;
};

// Makes each element of a bool tensor 0 or 1. A file may hold any byte there.
void NormalizeBools(Tensor& tensor);

}  // namespace aliquot::internal
