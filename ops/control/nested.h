// What If, Loop and Scan have in common. The last inputs of such a node, as many as its attribute
// "captured" says, are the values of outer graphs that its bodies use, and are their last inputs
// too.
#pragma once

#include <optional>
#include <vector>

#include "runtime/compile/planner.h"

namespace aliquot::ops::control {

using internal::FeedForm;
using internal::Program;

// The inputs from `first` on. Captured lists of integers keep their values, if those are known,
// since the body may make shapes of them.
std::vector<FeedForm> BodyInputs(const PrepareContext& node, int first);

// A body as a part of the plan that its node is being prepared for.
absl::StatusOr<std::shared_ptr<const Program>> PlanBody(const PrepareContext& node,
                                                        const internal::Body& body);

// Absent if one depends on values.
std::optional<std::vector<TensorType>> OutputTypes(const Program& body);

// States that only running the node tells its outputs' types. The kernel assigns them.
void SetOpenOutputs(PrepareContext& node, int count);

// Runs a body that is not in the plan. Its arena and outputs count as unplanned.
absl::StatusOr<std::vector<Tensor>> RunUnplanned(KernelContext& context, const Program& body,
                                                 std::span<const Tensor* const> feeds);
absl::StatusOr<Tensor> CopyUnplanned(KernelContext& context, const Tensor& tensor);

// Fails unless the type is that of one element of `dtype`. `what` names it.
absl::Status CheckOneElement(const TensorType& type, DType dtype, const char* what);

}  // namespace aliquot::ops::control
