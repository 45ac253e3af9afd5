#include "runtime/execute/resident.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

namespace aliquot::internal {
namespace {

// 0 without /proc.
size_t ReadHighWaterMark() {
  const int descriptor = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return 0;
  char text[4096] = {};
  const ssize_t got = read(descriptor, text, sizeof text - 1);
  close(descriptor);
  constexpr char kKey[] = "\nVmHWM:";
  const char* line = got > 0 ? std::strstr(text, kKey) : nullptr;
  return line != nullptr ? std::strtoull(line + sizeof kKey - 1, nullptr, 10) << 10 : 0;
}

}  // namespace

// getrusage has a peak too, but it is that of the parent if that was larger before `exec`. Reading
// /proc takes as long as a small step, so it waits for a page fault, without which nothing grows.
size_t PeakResidentBytes() {
  thread_local long faults = -1;
  thread_local size_t peak = 0;
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  if (usage.ru_minflt + usage.ru_majflt != faults) {
    faults = usage.ru_minflt + usage.ru_majflt;
    peak = ReadHighWaterMark();
  }
  return peak > 0 ? peak : static_cast<size_t>(usage.ru_maxrss) << 10;
}

}  // namespace aliquot::internal
