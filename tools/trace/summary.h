// `aliquot trace summary` and `aliquot trace diff`.
#pragma once

#include <ostream>

#include "tools/trace/profile.h"

namespace aliquot::tools::trace {

struct SummaryOptions {
  GroupBy group_by = GroupBy::kNode;
  size_t top = 10;  // Rows in each table.
  bool json = false;
};

// These run the replays, and fail as they do.
absl::Status Summarize(Replay& replay, const SummaryOptions& options, std::ostream& out);
absl::Status Diff(Replay& before, Replay& after, const SummaryOptions& options, std::ostream& out);

}  // namespace aliquot::tools::trace
