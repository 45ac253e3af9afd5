#include "allocator/system/process_memory.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

namespace aliquot::internal {

std::optional<ProcessMemory> MeasureProcess() {
  const int file = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
  if (file < 0) return std::nullopt;
  char status[4096];
  const ssize_t length = read(file, status, sizeof status - 1);
  close(file);
  if (length <= 0) return std::nullopt;
  status[length] = '\0';
  const auto bytes_after = [&](const char* key) -> std::optional<uint64_t> {
    const char* found = std::strstr(status, key);
    if (found == nullptr) return std::nullopt;
    return std::strtoull(found + std::strlen(key), nullptr, 10) << 10;
  };
  const std::optional<uint64_t> resident = bytes_after("\nVmRSS:");
  if (!resident) return std::nullopt;
  return ProcessMemory{*resident, bytes_after("\nVmHWM:"), bytes_after("\nRssFile:"),
                       bytes_after("\nRssShmem:")};
}

}  // namespace aliquot::internal
