// Convolutions and products, whose inputs are a source and weights, and optionally a bias and a
// residual that is added in place.
#pragma once

#include "aliquot/runtime/kernel.h"

namespace aliquot::ops {

inline constexpr int kBiasInput = 2;
inline constexpr int kResidualInput = 3;

// Checks the source's type, the bias and the residual, and states a float32 output.
absl::Status SetOutputWithEpilogue(PrepareContext& node, const Shape& output, int64_t channels);

// The output, holding the residual if there is one.
absl::StatusOr<float*> OutputWithResidual(KernelContext& context);

}  // namespace aliquot::ops
