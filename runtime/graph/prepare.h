// Runs an op's `prepare` on one node, and checks what it states.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "aliquot/runtime/kernel.h"
#include "runtime/graph/context.h"

namespace aliquot::internal {

struct Program;

struct PreparedOutput {
  std::optional<TensorType>
      type;  // Absent if the node leaves it out and the kernel has no use for it.
  bool bounded = false;
  Tensor constant;
  int view_of = -1;  // An input.
  size_t view_offset = 0;
};

struct PreparedNode {
  // `values[i]` is null where only the type is known. Errors name the node.
  static absl::StatusOr<PreparedNode> Make(const Node& node,
                                           std::span<const TensorType* const> types,
                                           std::span<const Tensor* const> values,
                                           const Context& context);
  // From what the graph knows of the node's inputs.
  static absl::StatusOr<PreparedNode> Make(const Graph& graph, const Node& node,
                                           const Context& context);

  // What the built-in ops with bodies need of their context, beyond its public methods.
  static PreparedNode& Of(PrepareContext& context) { return context.result_; }
  static const Node& NodeOf(const PrepareContext& context) { return context.node_; }
  static const Context& ContextOf(const PrepareContext& context) { return context.context_; }
  static const Tensor* KnownValue(const PrepareContext& context, int input) {
    return context.values_[input];
  }

  // The inputs that `output` may be written over, as declared and in order of preference.
  std::vector<int> ForwardCandidates(const Node& node, int output) const;

  const OpDef* op = nullptr;
  // A shape depends on values, so the node is prepared in each step. Nothing below is set.
  bool deferred = false;
  Kernel kernel;
  std::vector<PreparedOutput> outputs;
  std::optional<std::vector<size_t>> join_offsets;
  std::vector<Forward> forbidden;
  size_t scratch_bytes = 0;
  std::vector<std::shared_ptr<const Program>> bodies;
  int awaited = -1;  // Set only if deferred: the input whose value it lacks, if all have types.
};

// Why a tensor of one type cannot be overwritten with one of the other; kNone if it can.
Reason WhyTypesCannotForward(const TensorType& input, const TensorType& output);

// `status` with the node's name and op in front.
absl::Status AtNode(const absl::Status& status, const Node& node);

// Calls code that may throw, as users' kernels may, and gives its error as a status.
template <typename Call>
auto Catching(Call&& call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace aliquot::internal
