// Shortens a journal. Each layer of a decoder works out the same shapes from the same sizes, and
// replaying one of them tells as much as replaying all.
#pragma once

#include "runtime/compile/journal.h"

namespace aliquot::internal {

// Drops each entry that does what an earlier one does, unless `planned` uses its outputs. Later
// entries then read the earlier one's, and the journal's last facts are that their inputs are
// alike. `source` is the graph before it was planned.
void DropRepeats(Journal& journal, const Graph& planned, const Graph& source);

}  // namespace aliquot::internal
