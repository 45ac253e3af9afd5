// The parts of CheckSharing. `feeds` has a tensor for each input that the program reads.
#pragma once

#include <span>

#include "aliquot/safety/check.h"
#include "runtime/compile/program.h"
#include "runtime/model/run_step.h"

namespace aliquot::internal {

inline constexpr const char* kTheCaller = "the caller";

// Follows every byte range through the schedule, and runs nothing. It knows the ops' declarations
// and what the executor does with an instruction, and nothing of how the passes decide.
CheckReport VerifyProgram(const Program& program, std::span<const Tensor* const> feeds,
                          const Context& context);

// Runs a verified program, and its graph with no sharing, and adds to `report`.
absl::Status CompareRuns(const Program& program, const Context& context,
                         std::span<const Tensor* const> feeds, CheckReport& report);

// Compares the graph of a sound program with its source, and adds to `report`. Like
// CompareLoadPasses, it does nothing if an op other than a collective has side effects.
absl::Status ComparePlanPasses(const Program& program, const Context& context,
                               std::span<const Tensor* const> feeds, CheckReport& report);

// Those three in turn, until one finds something.
absl::StatusOr<CheckReport> CheckProgram(const Program& program, const Context& context,
                                         std::span<const Tensor* const> feeds);

// Checks each program that `run` shows to the visitor, until one has a fault, and adds to `all`.
absl::Status CheckStages(CheckReport& all,
                         absl::FunctionRef<absl::Status(const StageVisitor&)> run);

// Adds the report on one more program to those on sound ones.
void AddUp(CheckReport part, CheckReport& all);

// Compares the graph that was loaded with the one `written`, unless `report` has faults other than
// wrong passes, and adds to it.
absl::Status CompareLoadPasses(Graph written, const Model& model, const Feeds& feeds,
                               CheckReport& report);

}  // namespace aliquot::internal
