// Sizes in bytes, as people read and type them.
#pragma once

#include <cstddef>
#include <string>

#include <absl/status/statusor.h>

namespace aliquot::internal {

// "1.50 MiB".
std::string FormatBytes(double bytes);

// Reads "1024", "64K", "5.5MiB" or "2 GB". Every unit is a power of 1024.
absl::StatusOr<size_t> ParseBytes(const std::string& text);

}  // namespace aliquot::internal
