#include "runtime/formats/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstring>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {

static_assert(std::endian::native == std::endian::little, "tensor files are little-endian");

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  InputFile file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat about = {};
  if (file.descriptor_ < 0 || fstat(file.descriptor_, &about) != 0) {
    return absl::NotFoundError(Text("cannot open it: ", std::strerror(errno)));
  }
  if (!S_ISREG(about.st_mode)) return Invalid("it is not a regular file");
  file.size_ = about.st_size;
  return file;
}

InputFile::~InputFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status InputFile::CheckRange(uint64_t offset, size_t bytes) const {
  if (offset <= size_ && bytes <= size_ - offset) return absl::OkStatus();
  return Invalid("the file is truncated: it has ", size_, " bytes, and ", bytes,
                 " are needed from offset ", offset);
}

absl::Status InputFile::Read(uint64_t offset, std::span<std::byte> bytes) const {
  ALIQUOT_RETURN_IF_ERROR(CheckRange(offset, bytes.size()));
  while (!bytes.empty()) {
    const ssize_t got = pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return Invalid("cannot read it: ", got < 0 ? std::strerror(errno) : "it shrank");
    bytes = bytes.subspan(got);
    offset += got;
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> InputFile::ReadTensor(uint64_t offset, DType dtype,
                                             const Shape& shape) const {
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  ALIQUOT_RETURN_IF_ERROR(CheckRange(offset, bytes));
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, shape));
  ALIQUOT_RETURN_IF_ERROR(Read(offset, {tensor.raw(), bytes}));
  NormalizeBools(tensor);
  return tensor;
}

void NormalizeBools(Tensor& tensor) {
  if (tensor.dtype() != DType::kBool) return;
  for (std::byte& byte : std::span(tensor.raw(), tensor.bytes())) {
    if (byte != std::byte{0}) byte = std::byte{1};
  }
}

}  // namespace aliquot::internal
