// From a loaded graph to a program for some inputs.
#pragma once

#include <memory>
#include <span>

#include "runtime/compile/open_ends.h"
#include "runtime/compile/resizer.h"

namespace aliquot::internal {

struct Specialization {
  std::unique_ptr<Program> program;
  // Null if the program is for these inputs alone: it is cut, or a pass does not allow otherwise.
  std::unique_ptr<Resizer> resizer;
  OpenEnds open_ends;
  bool sought_cuts = false;  // Not if it was within the allowance without them.
  size_t bytes = 0;  // That all this keeps, but for generated code and the constants of the source.
};

// Gives the inputs of a graph their types, and makes constants of those whose contents are given.
absl::Status ApplyForms(Graph& graph, std::span<const FeedForm> forms);

// `source` is past the passes that need no shapes. Without an allowance, it is cut as the options
// say. A plan with open ends may be past the limit, which is left to whoever runs it.
absl::StatusOr<Specialization> Specialize(const Graph& source, std::span<const FeedForm> forms,
                                          const ModelOptions& options, const Allowance& allowance);

}  // namespace aliquot::internal
