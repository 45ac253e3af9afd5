// Graph rewrites, run in ordered phases.
#pragma once

#include <functional>
#include <string>

#include "aliquot/runtime/graph.h"
#include "aliquot/runtime/model.h"

namespace aliquot {

enum class Phase : uint8_t {
  // Once, when a model is made. Only constants have types.
  kLower,     // Before constants are folded: expand ops into others.
  kSimplify,  // After: merge and pack weights.
  // For each set of input shapes. Values have types, unless they depend on other values.
  kFuse,
  kLayout,
  kCut,
};

// Before each pass the nodes are checked, have their default attributes, are in an order in which
// they can run, and all lead to an output. A pass need keep none of that: it may append nodes, and
// replace one by overwriting it with another that has the same outputs. What is left unread is
// pruned. A value keeps its type, so a tensor of another type needs a new value.
struct Pass {
  std::string name;
  Phase phase = Phase::kLower;
  int order = 0;  // Within the phase; ties go by name.
  std::function<absl::Status(Graph&, const ModelOptions&)> run;
  // For the phases that see shapes: its rewrite is right for any sizes that are equal where these
  // are equal, and 0 or 1 where these are, since it builds no size into an attribute or a constant.
  // Unless every such pass says so, each new shape is planned from scratch.
  bool holds_for_other_sizes = false;
};

// Adds a pass to every model made from now on; false if the name is taken. Thread-safe.
bool RegisterPass(Pass pass);

}  // namespace aliquot
