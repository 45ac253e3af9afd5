#include "runtime/model/resident.h"

#include <malloc.h>
#include <sys/resource.h>

#include "aliquot/allocator/allocator.h"
#include "allocator/system/process_memory.h"

namespace aliquot::internal {

// getrusage has a peak too, but it is that of the parent if that was larger before `exec`. Reading
// /proc takes as long as a small step, so it waits for a page fault, without which nothing grows.
size_t PeakResidentBytes() {
  thread_local long faults = -1;
  thread_local size_t peak = 0;
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  if (usage.ru_minflt + usage.ru_majflt != faults) {
    faults = usage.ru_minflt + usage.ru_majflt;
    peak = MeasureProcess().value_or(ProcessMemory()).peak_resident.value_or(0);
  }
  return peak > 0 ? peak : static_cast<size_t>(usage.ru_maxrss) << 10;
}

void ReleaseHoles() {
  DefaultAllocator().Trim();
  malloc_trim(0);
}

}  // namespace aliquot::internal
