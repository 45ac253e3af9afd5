// `aliquot trace summary` and `aliquot trace diff`.
#pragma once

#include <map>
#include <ostream>
#include <span>

#include "tools/trace/profile.h"

namespace aliquot::tools::trace {

struct SummaryOptions {
  GroupBy group_by = GroupBy::kDefault;
  size_t top = 10;  // Rows in each table.
  bool json = false;
};

// By the names that `--by` takes.
const std::map<std::string, GroupBy>& Groupings();

// These run the replays, and fail as they do, or if no block has what they are to be grouped by.
// A summary takes one replay or more: a job's processes, or the devices of a snapshot.
absl::Status Summarize(std::span<Replay> replays, const SummaryOptions& options, std::ostream& out);
absl::Status Diff(Replay& before, Replay& after, const SummaryOptions& options, std::ostream& out);

// The summary without its plan, from a replay at which `other` also looks on.
absl::StatusOr<std::string> SummaryAsJson(Replay& replay, Visitor& other);

}  // namespace aliquot::tools::trace
