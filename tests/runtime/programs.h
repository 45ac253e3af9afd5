// Looks at the plans of a model.
#pragma once

#include <absl/functional/function_ref.h>

#include "runtime/model/model_state.h"
#include "tests/test_util.h"

namespace aliquot {

// Shows `visit` the program of each stage that a step with these feeds would run.
inline void VisitPrograms(const Model& model, const Feeds& feeds,
                          absl::FunctionRef<void(const internal::Program&)> visit) {
  const auto show = [&](const internal::Program& program, auto, const internal::Context&) {
    visit(program);
    return absl::OkStatus();
  };
  const internal::StageVisitor visitor = show;
  Must(internal::ModelState::Of(model).Run(feeds, {}, &visitor));
}

}  // namespace aliquot
