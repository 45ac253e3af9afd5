// The parts that several lowerings share.
#pragma once

#include "ops/rewrite/lowering.h"

namespace aliquot::ops {

// Reorders axes by their labels, as Einsum does. A dot stands for any number of them.
ValueId Arrange(Expansion& to, ValueId value, const std::string& from, const std::string& into);

// x / sqrt(mean(x * x) + epsilon) * scale, over the axes from `axis` on.
ValueId NormalizeByRms(Expansion& to, ValueId x, ValueId scale, int64_t axis, float epsilon);

}  // namespace aliquot::ops
