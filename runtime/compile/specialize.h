// From a loaded graph to a program for some inputs.
#pragma once

#include <memory>
#include <span>

#include "runtime/compile/resizer.h"

namespace aliquot::internal {

struct Specialization {
  std::unique_ptr<Program> program;
  std::unique_ptr<Resizer> resizer;  // Null if the program is for these inputs alone.
  bool sought_cuts = false;          // Not if it was within the allowance without them.
  size_t bytes = 0;  // That all this keeps, but for bodies and the constants of the source.
};

// Gives the inputs of a graph their types, and makes constants of those whose contents are given.
absl::Status ApplyForms(Graph& graph, std::span<const FeedForm> forms);

// `source` is past the passes that need no shapes. Without an allowance, it is cut as the options
// say. It gets a resizer if it `may_vary` and the passes allow.
absl::StatusOr<Specialization> Specialize(const Graph& source, std::span<const FeedForm> forms,
                                          const Context& context, const Allowance& allowance,
                                          bool may_vary);
// For a graph that is past all passes.
absl::StatusOr<Specialization> CompileAsItIs(const Graph& source, const Context& context);

// Sets the fields of a program that sum it up, once it is made or resized.
void SumUp(Specialization& plan);

}  // namespace aliquot::internal
