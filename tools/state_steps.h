// What `--state` adds to `run`, `explain` and `check`.
#pragma once

#include <absl/functional/function_ref.h>

#include "aliquot/safety/check.h"
#include "runtime/compile/program.h"
#include "tools/model_options.h"

namespace aliquot::tools {

// Gives the session a state, and moves the feeds that it carries into that.
absl::Status StartState(Session& session);

// Makes a decoder's mask and positions, if they were made up, fit the next step of the state.
absl::Status AdvanceFeeds(const State& state, Session& session);

// Shows `visit` each program of the session's next step, with or without a state. All ranks must
// call it, since it runs the stages before the last.
absl::Status VisitNextPrograms(Session& session,
                               absl::FunctionRef<void(const internal::Program&)> visit);

// One line for each way in which such a program carries parts of the state.
std::vector<std::string> DescribeState(const Session& session, const internal::Program& program);

// Checks the sharing of each step, on a clone of the state. The outputs of a step, and the state
// after it, must equal those of the same step on copies.
absl::StatusOr<CheckReport> CheckStateSteps(Session& session);

}  // namespace aliquot::tools
