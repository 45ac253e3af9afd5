// The inside of a State: what the command line may look at too.
#pragma once

#include "runtime/model/model_state.h"
#include "runtime/state/past.h"

namespace aliquot::internal {

// What an input holds, in its stored order. At most one of the two is there.
struct StatePart {
  bool is_set() const { return past || whole; }
  DType dtype() const { return past ? past->dtype() : whole.dtype(); }
  const Shape& shape() const { return past ? past->shape() : whole.shape(); }
  size_t bytes() const { return past ? past->bytes() : whole.bytes(); }

  std::optional<Past> past;
  Tensor whole;
  // The axis whose size is the number of positions so far, with those that a past has dropped. -1
  // if the part does not tell that.
  int length_axis = -1;
};

struct StateContents {
  static StateContents& Of(const State& state) { return *state.contents_; }

  // With `visit`, as StepRequest says, and the state stays as it is.
  absl::StatusOr<StepResult> Run(const Feeds& feeds, const RunOptions& options,
                                 const StageVisitor* visit = nullptr);

  // The parts for a step with these feeds. Those that are unset, or all carried ones if the step
  // `opens` a merged decoder, get their first values.
  absl::StatusOr<std::vector<StatePart>> Start(const Feeds& feeds, bool opens) const;
  // Fails if a feed gives a named dimension another size than a part has.
  absl::Status CheckFit(const Feeds& feeds) const;
  // What chooses the branch of a merged decoder. Unless it is given, whether there is a past.
  absl::StatusOr<Tensor> SwitchValue(const Feeds& feeds) const;
  // For memory that the state takes outside a step. Fails if that would pass the total limit.
  absl::Status MakeRoom(size_t bytes) const;
  size_t Bytes() const;

  ModelState& model;
  const CarryingModel& shared;
  const std::shared_ptr<Allocator> allocator;
  std::vector<StatePart> parts;  // One for each input.
  bool has_run = false;          // With these parts, so that Start has nothing to add.
  int64_t batch = 0;             // The first size of the last step's first feed, or as reordered.
};

// A part as the carrying graph is fed it.
Tensor FeedOf(const StatePart& part);

// The first size of the first feed that has one; otherwise 1.
int64_t BatchOf(const std::vector<Model::Input>& inputs, const Feeds& feeds);

// Whether a value has an input's type and its fixed sizes.
bool FitsInput(const Model::Input& input, DType dtype, const Shape& shape);

// As in "float32[batch, 2, ?, 64]".
std::string DeclaredType(const Model::Input& input);

absl::Status CannotCarry(const std::string& output, const TensorType& type,
                         const Model::Input& input);

}  // namespace aliquot::internal
