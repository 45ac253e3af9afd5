// What outlives a step of a model, such as a decoder's cache, updated and grown in place.
//
//   State state = *State::Create(model);
//   StepResult first = *state.Run({{"input_ids", prompt}});
//   State branch = state.Clone();
//   StepResult second = *state.Run({{"input_ids", token}});
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "aliquot/runtime/model.h"

namespace aliquot {

namespace internal {
struct StateContents;
}

// For each output that is carried to the next step, the input that it becomes.
using StatePairs = std::map<std::string, std::string>;

// Belongs to one caller at a time. Any number of states may run one model at once. A call that
// fails leaves the state as it was.
class State {
 public:
  static constexpr int64_t kUnknownLength = -1;

  // With no pairs, each output goes with the input that it continues by the usual names, as
  // "present.0.key" does "past_key_values.0.key", or else with the one that it extends or updates.
  // A part starts empty, or as zeros if its size is fixed. The model must outlive the state.
  static absl::StatusOr<State> Create(const Model& model, const StatePairs& pairs = {});

  State(State&&) noexcept;
  State& operator=(State&&) noexcept;
  ~State();

  const StatePairs& pairs() const;
  const std::vector<std::string>& output_names() const;  // The model's others, which Run gives.
  // The positions so far, with those that a window has dropped. kUnknownLength if no part tells, as
  // when all are of fixed size, or are full windows that were set.
  int64_t length() const;
  size_t bytes() const;  // As if it shared none.

  // As Model::Run, with the state left out of the feeds, the outputs and `options.outputs`.
  absl::StatusOr<StepResult> Run(const Feeds& feeds, const RunOptions& options = {});

  // A copy of what an input holds, in the shape that the model declares.
  absl::StatusOr<Tensor> Get(std::string_view input) const;
  // Copies the value in. An input that is in no pair, such as an encoder's keys, keeps it.
  absl::Status Set(std::string_view input, const Tensor& value);

  // Goes back to the first `length` positions. Fails if a window has dropped any of them, or if a
  // part, such as a recurrent network's, is not a list of positions.
  absl::Status Truncate(int64_t length);
  // Makes sequence i of the batch what sequence `indices[i]` was, as a beam search does. The batch
  // may change its size. Caches that grow are not copied.
  absl::Status Reorder(std::span<const int64_t> indices);
  void Reset();

  // Shares the past, also once both have gone on.
  State Clone() const;

 private:
  friend struct internal::StateContents;
  explicit State(std::unique_ptr<internal::StateContents> contents);

  std::unique_ptr<internal::StateContents> contents_;
};

}  // namespace aliquot
