// Writes a trace in the formats of other tools. Each function runs the replay, and fails as it
// does; the caller checks the stream.
#pragma once

#include <ostream>
#include <span>

#include "tools/trace/replay.h"

namespace aliquot::tools::trace {

// Chrome's trace-event JSON: counters, lifetimes, ops, steps, and instants for sharing.
absl::Status WritePerfetto(Replay& replay, std::ostream& out);

// The pickle that PyTorch's memory viewer reads. Its segments are those at the end of the range.
absl::Status WriteSnapshot(Replay& replay, std::ostream& out);

// A heap profile whose memory "in use" is that at the peak.
absl::Status WritePprof(Replay& replay, std::ostream& out);

// The CSV of `aliquot plan`. A forwarding chain is one row, and time counts events.
absl::Status WriteLifetimes(Replay& replay, std::ostream& out);

// One HTML page that needs no network, for one replay or more.
absl::Status WriteReport(std::span<Replay> replays, std::ostream& out);

}  // namespace aliquot::tools::trace
