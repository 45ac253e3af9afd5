// Functions of one value, as ops of their own and as the tail of another op.
#pragma once

#include <optional>

#include "aliquot/runtime/kernel.h"
#include "kernels/simd.h"

namespace aliquot::ops {

class Rewriter;

// The function that the node applies to its first input, if that is all that it does.
std::optional<Activation> ActivationOf(const Rewriter& at, const Node& node);

// An op that can end in an activation declares these attributes besides its own.
Attributes WithActivationAttributes(Attributes attributes);
void SetFusedActivation(Node& node, Activation activation);
bool HasFusedActivation(const Node& node);
Activation FusedActivation(const PrepareContext& node);

}  // namespace aliquot::ops
