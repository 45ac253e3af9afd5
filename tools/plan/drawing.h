// A plan as a picture.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "aliquot/allocator/plan/planner.h"

namespace aliquot::tools {

// An SVG with time across and offsets upwards. Members of a group share a colour, and overlaps show
// darker, so the plan need not be valid.
std::string DrawPlan(const std::vector<PlanBuffer>& buffers, const std::vector<int64_t>& offsets,
                     std::optional<int64_t> capacity);

}  // namespace aliquot::tools
