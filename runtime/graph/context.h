// What passes, `prepare`, planning and steps are told of the call that they serve.
#pragma once

#include <set>
#include <stop_token>
#include <string>

#include "aliquot/runtime/model.h"

namespace aliquot::internal {

class CarriedState;
class Draws;
class Planner;
class WeightWindow;

using PassNames = std::set<std::string>;

// Made for one load or one step, and copied to change a field. It owns nothing that it points to.
struct Context {
  // With the default options. It serves to prepare a node that has no body, and nothing else.
  static const Context& Bare() {
    static const auto* const bare = new Context{new ModelOptions};
    return *bare;
  }

  absl::Status CheckStop() const {
    return stop.stop_requested() ? absl::CancelledError("stopped on request") : absl::OkStatus();
  }

  const ModelOptions* options = nullptr;
  Planner* planner = nullptr;
  std::stop_token stop;
  const PassNames* only_passes = nullptr;   // If not null, all others are skipped, in bodies too.
  Allocator* folded = &DefaultAllocator();  // Gives the constants that folding makes.
  bool plans_least = false;                 // Plans are the smallest, whatever went before.
  CarriedState* state = nullptr;            // Null unless the step has one.
  Draws* draws = nullptr;
  WeightWindow* window = nullptr;  // Null if all the weights may be resident.
};

}  // namespace aliquot::internal
