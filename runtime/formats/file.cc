#include "runtime/formats/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <utility>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {

static_assert(std::endian::native == std::endian::little, "tensor files are little-endian");

constexpr size_t kDigestBlockBytes = size_t{64} << 10;

uint64_t HashBytes(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

uint64_t HashText(std::string_view text, uint64_t seed) {
  return HashBytes(std::as_bytes(std::span(text)), seed);
}

absl::StatusOr<InputFile> InputFile::Open(const std::string& path, std::stop_token stop) {
  InputFile file({}, std::move(stop));
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  file.descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat about = {};
  if (file.descriptor_ < 0 || fstat(file.descriptor_, &about) != 0) {
    return absl::NotFoundError(Text("cannot open it: ", std::strerror(errno)));
  }
  if (!S_ISREG(about.st_mode)) return Invalid("it is not a regular file");
  file.size_ = about.st_size;
  return file;
}

InputFile::InputFile(InputFile&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)),
      memory_(other.memory_),
      size_(other.size_),
      stop_(std::move(other.stop_)),
      expected_(std::move(other.expected_)) {}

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
  if (expected_ == nullptr) return ReadUnchecked(offset, bytes);
  std::vector<std::byte> whole;  // For the blocks of which only a part is wanted.
  while (!bytes.empty()) {
    const uint64_t index = offset / kDigestBlockBytes, skipped = offset % kDigestBlockBytes;
    const size_t length = std::min<uint64_t>(kDigestBlockBytes, size_ - (offset - skipped));
    const size_t wanted = std::min<size_t>(bytes.size(), length - skipped);
    if (wanted < length) whole.resize(length);
    const std::span<std::byte> block = wanted < length ? std::span(whole) : bytes.first(length);
    ALIQUOT_RETURN_IF_ERROR(ReadUnchecked(offset - skipped, block));
    if (index >= expected_->size() || HashBytes(block) != (*expected_)[index]) {
      return Invalid("it changed while it was being read");
    }
    if (wanted < length) std::memcpy(bytes.data(), whole.data() + skipped, wanted);
    bytes = bytes.subspan(wanted);
    offset += wanted;
  }
  return absl::OkStatus();
}

absl::Status InputFile::ReadUnchecked(uint64_t offset, std::span<std::byte> bytes) const {
  ALIQUOT_RETURN_IF_ERROR(CheckLoadGoesOn(stop_));
  if (descriptor_ < 0) {
    std::copy_n(memory_ + offset, bytes.size(), bytes.data());
    return absl::OkStatus();
  }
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

absl::StatusOr<InputFile::Digest> InputFile::TakeDigest(uint64_t offset) const {
  const auto hashes = std::make_shared<std::vector<uint64_t>>();
  for (std::vector<std::byte> block(kDigestBlockBytes); offset < size_; offset += block.size()) {
    block.resize(std::min<uint64_t>(block.size(), size_ - offset));
    ALIQUOT_RETURN_IF_ERROR(ReadUnchecked(offset, block));
    hashes->push_back(HashBytes(block));
  }
  return Digest(hashes);
}

absl::Status LastSystemError() { return absl::UnavailableError(std::strerror(errno)); }

absl::Status ReserveInFile(int descriptor, uint64_t offset, uint64_t bytes) {
  // Past this limit the process would be sent SIGXFSZ.
  rlimit limit = {};
  errno = getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur ? EFBIG : EINTR;
  while (errno == EINTR) {
    errno = posix_fallocate(descriptor, static_cast<off_t>(offset), static_cast<off_t>(bytes));
  }
  return errno == 0 ? absl::OkStatus() : LastSystemError();
}

absl::Status CheckLoadGoesOn(const std::stop_token& stop) {
  return stop.stop_requested() ? absl::CancelledError("the load was stopped") : absl::OkStatus();
}

void NormalizeBools(Tensor& tensor) {
  if (tensor.dtype() != DType::kBool) return;
  for (std::byte& byte : std::span(tensor.raw(), tensor.bytes())) {
    if (byte != std::byte{0}) byte = std::byte{1};
  }
}

}  // namespace aliquot::internal
