#include "runtime/weights/stamp.h"

#include <sys/stat.h>

#include <string_view>
#include <thread>
#include <vector>

#include "aliquot/allocator/status.h"

namespace aliquot::internal {
namespace {

constexpr int64_t kNanosecondsInSecond = 1'000'000'000;

std::array<int64_t, 3> IdentityOf(const InputFile& file) {
  struct stat about = {};
  fstat(file.descriptor(), &about);
  // Unsigned, since a file can be given any time of modification.
  const auto count = [](const timespec& time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * kNanosecondsInSecond +
                                time.tv_nsec);
  };
  return {static_cast<int64_t>(about.st_ino), count(about.st_mtim), count(about.st_ctim)};
}

}  // namespace

uint64_t HashBytes(std::span<const std::byte> bytes, uint64_t seed) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return seed * 0x9e3779b97f4a7c15 + std::hash<std::string_view>()(text);
}

absl::StatusOr<uint64_t> HashFile(const InputFile& file, uint64_t offset) {
  std::vector<std::byte> buffer(size_t{64} << 10);
  uint64_t hash = 0;
  for (; offset < file.size(); offset += buffer.size()) {
    buffer.resize(std::min<uint64_t>(buffer.size(), file.size() - offset));
    ALIQUOT_RETURN_IF_ERROR(file.Read(offset, buffer));
    hash = HashBytes(buffer, hash);
  }
  return hash;
}

std::chrono::system_clock::time_point WaitForFileClock() {
  const auto now = std::chrono::system_clock::now();
  // Files take their times from the kernel's tick, which is at most 10 ms long.
  std::this_thread::sleep_for(std::chrono::milliseconds(15));
  return now;
}

absl::StatusOr<FileStamp> FileStamp::Of(const std::string& path,
                                        std::chrono::system_clock::time_point since) {
  ALIQUOT_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  ALIQUOT_ASSIGN_OR_RETURN(const uint64_t hash, HashFile(file));
  FileStamp stamp{file.size(), hash, IdentityOf(file)};
  const int64_t changed = stamp.identity.back();
  const int64_t age = std::chrono::nanoseconds(since.time_since_epoch()).count() - changed;
  if (age < 0) return Invalid("it changed while the model was loading");
  // Some file systems count whole seconds, or pairs of them, and would not show the next change.
  if (changed % kNanosecondsInSecond == 0 && age < 2 * kNanosecondsInSecond) stamp.identity = {};
  return stamp;
}

bool FileStamp::Matches(const std::string& path) const {
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  if (!file.ok() || file->size() != bytes) return false;
  if (IdentityOf(*file) == identity) return true;
  const absl::StatusOr<uint64_t> now = HashFile(*file);
  return now.ok() && *now == hash;
}

}  // namespace aliquot::internal
