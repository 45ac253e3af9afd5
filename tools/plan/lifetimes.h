// Planning problems and plans as CSV: MiniMalloc's columns, and two more for groups.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "aliquot/allocator/plan/planner.h"

namespace aliquot::tools {

struct Lifetimes {
  std::vector<PlanBuffer> buffers;  // In the order of the rows. An `offset` is a pin.
  std::vector<int64_t> lines;       // For each buffer, where its row starts.
  std::vector<int64_t> hints;       // For each buffer; negative for none.
  std::vector<std::string> groups;  // The names of the groups.
  std::vector<std::string> notes;   // On what was in the file but is not here.
};

// Fails with the line and the cause.
absl::StatusOr<Lifetimes> ParseLifetimes(std::string text);

// The same rows, with these offsets.
std::string FormatLifetimes(const Lifetimes& lifetimes, const std::vector<int64_t>& offsets);

}  // namespace aliquot::tools
