// Tells whether a file still holds what it held, mostly without reading it.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <string>

#include <absl/status/statusor.h>

#include "runtime/formats/file.h"

namespace aliquot::internal {

// The same in every process of one build. `seed` chains it to an earlier hash.
uint64_t HashBytes(std::span<const std::byte> bytes, uint64_t seed = 0);
// Of a file from `offset` on.
absl::StatusOr<uint64_t> HashFile(const InputFile& file, uint64_t offset = 0);

// The present, once the file systems' clock has passed it: a file that is written later than this
// call has a later time than its result.
std::chrono::system_clock::time_point WaitForFileClock();

struct FileStamp {
  // Fails if the file was changed after `since`, which came from WaitForFileClock.
  static absl::StatusOr<FileStamp> Of(const std::string& path,
                                      std::chrono::system_clock::time_point since);

  // A file that was touched or copied, as into a container, is read and known by its hash.
  bool Matches(const std::string& path) const;

  uint64_t bytes = 0;
  uint64_t hash = 0;
  std::array<int64_t, 3> identity = {};  // The inode, and when it was modified and changed.
};

}  // namespace aliquot::internal
