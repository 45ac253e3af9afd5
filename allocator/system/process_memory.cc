#include "allocator/system/process_memory.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

namespace aliquot::internal {

// The file has no bound, since it lists the user's groups, so only the start of each line is kept.
std::optional<ProcessMemory> MeasureProcess() {
  const int file = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
  if (file < 0) return std::nullopt;
  ProcessMemory memory;
  std::optional<uint64_t> resident;
  char line[64];
  size_t length = 0;
  const auto take = [&](std::string_view key, std::optional<uint64_t>& bytes) {
    if (!std::string_view(line, length).starts_with(key)) return;
    bytes = std::strtoull(line + key.size(), nullptr, 10) << 10;
  };
  char piece[4096];
  for (ssize_t got = 0; (got = read(file, piece, sizeof piece)) > 0;) {
    for (const char each : std::string_view(piece, got)) {
      if (each != '\n') {
        if (length < sizeof line - 1) line[length++] = each;
        continue;
      }
      line[length] = '\0';
      take("VmRSS:", resident);
      take("VmHWM:", memory.peak_resident);
      take("RssFile:", memory.files);
      take("RssShmem:", memory.shared);
      length = 0;
    }
  }
  close(file);
  if (!resident) return std::nullopt;
  memory.resident = *resident;
  return memory;
}

}  // namespace aliquot::internal
