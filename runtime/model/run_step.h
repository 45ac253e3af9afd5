// The one path of every step, with or without stages, limits or a state.
#pragma once

#include <span>
#include <vector>

#include <absl/functional/function_ref.h>

#include "runtime/model/stages.h"

namespace aliquot::internal {

struct ModelState;

// Says where the outputs of the graph go. It is shown the program of the last stage.
class OutputPlacer {
 public:
  virtual ~OutputPlacer() = default;
  // The bytes that Place will take for a state.
  virtual size_t StateGrowth(const Program& /*program*/) const { return 0; }
  // As RunOptions::outputs. `is_whole` says that the program is the only stage.
  virtual absl::StatusOr<std::vector<Tensor>> Place(const Program& program, bool is_whole) = 0;
};

// Is shown the program of each stage, its feeds, and the context that it was planned in.
using StageVisitor =
    absl::FunctionRef<absl::Status(const Program&, std::span<const Tensor* const>, const Context&)>;

struct StepRequest {
  Stages& stages;                        // Of the graph to run.
  std::span<const Tensor* const> feeds;  // Checked. Null where nothing reads an input.
  const RunOptions& run;                 // But for `outputs`, which is the placer's matter.
  OutputPlacer& placer;
  CarriedState* state = nullptr;
  // If not null, the last stage is only visited, and the result is empty.
  const StageVisitor* visit = nullptr;
};

// Thread-safe.
absl::StatusOr<StepResult> RunStep(ModelState& model, const StepRequest& request);

}  // namespace aliquot::internal
