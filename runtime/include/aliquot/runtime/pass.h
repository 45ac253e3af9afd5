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
//
// A pass that sees shapes may have built any of them into what it changes. So if it changes the
// graph, the plan serves those shapes alone.
struct Pass {
  std::string name;
  Phase phase = Phase::kLower;
  int order = 0;  // Within the phase; ties go by name.
  std::function<absl::Status(Graph&, const ModelOptions&)> run;
};

// Adds a pass to every model made from now on; false if the name is taken. Thread-safe.
bool RegisterPass(Pass pass);

}  // namespace aliquot
