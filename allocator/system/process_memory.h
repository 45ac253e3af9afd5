// The memory of the whole process, as the system counts it.
#pragma once

#include <cstdint>
#include <optional>

namespace aliquot::internal {

// Some sandboxes give only the first.
struct ProcessMemory {
  uint64_t resident = 0;
  std::optional<uint64_t> peak_resident;
  std::optional<uint64_t> files;   // Of `resident`: unmodified pages of files,
  std::optional<uint64_t> shared;  // and shared memory.
};

// Takes a few microseconds, and allocates nothing. Empty without /proc.
std::optional<ProcessMemory> MeasureProcess();

}  // namespace aliquot::internal
