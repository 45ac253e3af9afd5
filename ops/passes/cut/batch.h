// Runs a batch by groups of samples, as a loop.
#pragma once

#include <absl/functional/function_ref.h>

#include "ops/passes/cut/apply.h"

namespace aliquot::ops::cut {

// The same result as Apply's, for a cut along axis 0. Nodes outside the cut may lie between those
// in it, and there is then a loop on either side. `finish` settles each body, and may cut it
// further. The result is yet to be settled.
absl::StatusOr<Graph> LoopOverSamples(const Graph& graph, const Cut& cut,
                                      absl::FunctionRef<absl::Status(Graph&)> finish);

}  // namespace aliquot::ops::cut
