// The two halves of CheckSharing. `feeds` has a tensor for each input that the program reads.
#pragma once

#include <span>

#include "aliquot/safety/check.h"
#include "runtime/compile/program.h"

namespace aliquot::internal {

inline constexpr const char* kTheCaller = "the caller";

// Follows every byte range through the schedule, and runs nothing. It knows the ops' declarations
// and what the executor does with an instruction, and nothing of how the passes decide.
CheckReport VerifyProgram(const Program& program, std::span<const Tensor* const> feeds,
                          int threads);

// Runs a verified program, and its graph with no sharing, and adds to `report`.
absl::Status CompareRuns(const Program& program, const ModelOptions& options,
                         std::span<const Tensor* const> feeds, CheckReport& report);

// The first, and if it finds nothing, the second.
absl::StatusOr<CheckReport> CheckProgram(const Program& program, const ModelOptions& options,
                                         std::span<const Tensor* const> feeds);

}  // namespace aliquot::internal
