// Checks of inputs that TensorFlow's ops have in common.
#pragma once

#include "ops/prepare/support.h"

namespace aliquot::ops {

inline absl::Status CheckShape(const PrepareContext& node, int input, const Shape& shape) {
  if (node.input(input).shape == shape) return absl::OkStatus();
  return Invalid("input ", input, " has the shape ", node.input(input).shape, ", not ", shape);
}

inline absl::Status CheckRank(const PrepareContext& node, int input, Arity rank) {
  const Shape& shape = node.input(input).shape;
  if (shape.rank() >= rank.min && shape.rank() <= rank.max) return absl::OkStatus();
  return Invalid("input ", input, " has the shape ", shape, ", but needs ",
                 rank.min == rank.max ? "" : "at least ", rank.min, " axes");
}

}  // namespace aliquot::ops
