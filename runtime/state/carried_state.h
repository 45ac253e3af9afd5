// What the kernels of a step see of its State.
#pragma once

#include <vector>

#include "aliquot/runtime/kernel.h"
#include "runtime/state/past.h"

namespace aliquot::internal {

// The op that gives a past as one tensor. Its input has no elements, and stands for the past: its
// shape is 0 and then the past's. The attribute says which input of the model that is.
inline constexpr char kReadPastOp[] = "_ReadPast";
inline constexpr char kPartAttribute[] = "part";

// Used by the step's thread. Everything that it is given must outlive it.
class CarriedState {
 public:
  // One for each input of the model; null for those that do not grow.
  explicit CarriedState(std::vector<const Past*> pasts) : pasts_(std::move(pasts)) {}

  // Fails unless the step has such a part, for which `stand_in` stands.
  static absl::StatusOr<const Past*> PastOf(const KernelContext& kernel, int64_t part,
                                            const Tensor& stand_in);

  // A kernel of an op that `updates_in_place` calls this before each write, so that a step that
  // fails can leave the state as it was. It does nothing for bytes that are not watched.
  static void BeforeWriting(const KernelContext& kernel, std::byte* data, size_t bytes);
  void Watch(Tensor tensor) { watched_.push_back(std::move(tensor)); }
  void RollBack();

 private:
  const std::vector<const Past*> pasts_;
  std::vector<Tensor> watched_;
  std::vector<std::span<std::byte>> writes_;
  std::vector<std::byte> old_bytes_;
};

}  // namespace aliquot::internal
