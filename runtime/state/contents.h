// The inside of a State: what the command line may look at too.
#pragma once

#include "aliquot/scoped/growing_scope.h"
#include "runtime/model/model_state.h"

namespace aliquot::internal {

// What an input holds, in its stored order. At most one of the two is there.
struct StatePart {
  const Tensor& tensor() const { return rows ? rows->joined() : whole; }

  std::optional<GrowingScope> rows;
  int64_t dropped = 0;  // The rows before those, which a window has let go of.
  Tensor whole;
};

// A step of the carrying graph that is ready to run.
struct StatePlan {
  std::vector<const Tensor*> Operands() const;  // As the executor takes them.

  std::vector<Tensor> inputs;  // In their stored order; null where none is needed.
  Planned planned;
  bool opens = false;  // Whether it is of CarryingModel::opening, and replaces every carried part.
};

struct StateContents {
  static StateContents& Of(const State& state) { return *state.contents_; }

  // Checks the feeds, with the parts and the first values of any that are unset.
  absl::StatusOr<StatePlan> Plan(const Feeds& feeds) const;
  absl::StatusOr<StepResult> Run(const Feeds& feeds, const RunOptions& options);

  // What a part that is unset holds in a step with these feeds, in its stored order.
  absl::StatusOr<Tensor> FirstValue(const Carry& carry, const Feeds& feeds) const;
  // What chooses the branch of a merged decoder. Unless it is given, whether there is a past.
  absl::StatusOr<Tensor> SwitchValue(const Feeds& feeds) const;
  size_t Bytes() const;
  int64_t Length() const;
  // Fails if a state and an arena of these sizes would take the model past its total limit.
  absl::Status CheckFits(size_t state_bytes, size_t arena_bytes = 0) const;

  ModelState& model;
  const CarryingModel& shared;
  std::vector<StatePart> parts;  // One for each input.
};

// The axis along which a part is a list of positions, in its stored order; -1 if it is none.
int PositionAxis(const Carry& carry, const Model::Input& input);

// Whether a value has an input's type and its fixed sizes.
bool FitsInput(const Model::Input& input, DType dtype, const Shape& shape);

// As in "float32[batch, 2, ?, 64]".
std::string DeclaredType(const Model::Input& input);

absl::Status CannotCarry(const std::string& output, const TensorType& type,
                         const Model::Input& input);

}  // namespace aliquot::internal
