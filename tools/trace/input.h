// Opens whatever `aliquot trace` reads.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "allocator/trace/reader.h"

namespace aliquot::tools::trace {

using Readers = std::vector<std::unique_ptr<internal::trace::Reader>>;

// A trace, PyTorch's memory snapshot or its profiler's JSON, gzipped or not, told apart by their
// contents. There is a reader for each device, and at least one. If standard error is a terminal
// and reading takes long, it shows its progress.
absl::StatusOr<Readers> OpenRecording(const std::string& path);

// The files of a folder that are traces.
absl::StatusOr<std::vector<std::string>> TracesInFolder(const std::string& folder);

// The traces that the other processes of a job left beside this one: `run.*.trace` for `run.trace`,
// if they are not from an earlier run.
std::vector<std::string> TracesOfWorkers(const internal::trace::Origin& origin);

}  // namespace aliquot::tools::trace
