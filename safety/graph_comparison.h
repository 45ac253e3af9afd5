// Compares two forms of one graph by running them on the same feeds.
#pragma once

#include <map>
#include <optional>

#include "aliquot/safety/check.h"
#include "safety/interpreter.h"

namespace aliquot::internal {

// What a run comes to.
struct GraphResults {
  static absl::StatusOr<GraphResults> Of(Interpreter run);

  // Within rounding.
  bool AgreeWith(const GraphResults& other) const;

  std::vector<Tensor> outputs;
  // By name, the floats from which labels, indices and masks are made, which hide most errors.
  std::multimap<std::string, Tensor> scores;
  DType precision = DType::kFloat64;  // The coarsest type of float that any node made.
};

// The first tensor of `before` that `after` makes otherwise from the same operands. Those that they
// have in common are made equal as they go, so that no error is amplified on its way, as it is by
// ArgMax or by quantising. `change` is what came between them, such as "after the pass 'cut'".
absl::StatusOr<std::optional<Finding>> FindFirstParting(Interpreter before, Interpreter after,
                                                        DType precision, std::string_view change);

}  // namespace aliquot::internal
