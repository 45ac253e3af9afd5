// A wide image that is first summed up and then read again, as in a squeeze-and-excite block, must
// be whole in between. If it is cheap to make, it can be made twice instead.
#pragma once

#include <optional>

#include "aliquot/runtime/graph.h"

namespace aliquot::ops::cut {

// Makes each such image near the peak once more, piece by piece, for its summary alone. That adds
// an estimated `overhead` times the graph's time at most. The result is yet to be settled, and is
// absent if there is no such image.
std::optional<Graph> AddSecondPasses(const Graph& graph, int64_t peak_bytes, double overhead);

}  // namespace aliquot::ops::cut
