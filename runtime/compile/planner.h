// What compiling needs of the layers above it: to run a node, and to have a body planned.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string_view>

#include "runtime/compile/feed_form.h"
#include "runtime/compile/program.h"
#include "runtime/graph/context.h"

namespace aliquot::internal {

inline constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

// What is left of the limits for a program.
struct Room {
  bool is_limited() const { return step != kUnlimited || total != kUnlimited; }
  size_t TensorBytesOf(const Program& program) const {
    return program.arena_bytes + (holds_outputs ? program.output_bytes : 0);
  }
  bool Holds(const Program& program) const {
    return TensorBytesOf(program) <= step && TensorBytesOf(program) + program.plan_bytes <= total;
  }

  size_t step = kUnlimited;    // For its tensors.
  size_t total = kUnlimited;   // For those and the plan.
  bool holds_outputs = false;  // Not if they are the caller's.
};

// A nested graph. Its node runs it as a step of its own, in its scratch if the plan allows, so the
// planner places a whole body as one block, and bodies that never run together overlay one another.
struct Body {
  const std::shared_ptr<const Graph>& graph;
  // Absent for a body that a pass made and has settled, which goes through no further pass.
  std::optional<std::span<const FeedForm>> inputs;
  Room room;
  // If `variant` is not empty, it names this edit of the graph, which comes before all else.
  std::string_view variant;
  std::function<void(Graph&)> edit;
};

// Thread-safe.
class Planner {
 public:
  virtual ~Planner() = default;

  // The outputs of a node whose inputs are all constant.
  virtual absl::StatusOr<std::vector<Tensor>> Evaluate(const Graph& graph, const Node& node,
                                                       const Context& context) = 0;
  // A program that does not change while it is held. The smallest, if the room holds none.
  virtual absl::StatusOr<std::shared_ptr<const Program>> PlanBody(const Body& body,
                                                                  const Context& context) = 0;
};

}  // namespace aliquot::internal
