// The CollectiveReduce op, with TensorFlow's attributes.
#include <algorithm>
#include <array>
#include <cstring>

#include "aliquot/runtime/kernel.h"
#include "ops/collective/peers.h"

namespace aliquot::internal {
namespace {

absl::StatusOr<Reduction> ReadReduction(const PrepareContext& node) {
  constexpr std::array<std::string_view, 4> kMergeOps = {"Add", "Mul", "Min", "Max"};
  const auto& merge_op = node.attribute<std::string>("merge_op");
  const auto& final_op = node.attribute<std::string>("final_op");
  const auto* merge = std::ranges::find(kMergeOps, merge_op);
  if (merge == kMergeOps.end()) {
    return Invalid("merge_op is '", merge_op, "', not Add, Mul, Min or Max");
  }
  if (final_op != "Id" && final_op != "Div") {
    return Invalid("final_op is '", final_op, "', not Id or Div");
  }
  // The low half is the instance key, so that a message shows it.
  const auto group = static_cast<uint64_t>(node.attribute<int64_t>("group_key"));
  const auto instance = static_cast<uint64_t>(node.attribute<int64_t>("instance_key"));
  return Reduction{.merge = static_cast<MergeOp>(merge - kMergeOps.begin()),
                   .average = final_op == "Div",
                   .key = (group << 32) ^ instance};
}

absl::StatusOr<Kernel> PrepareCollectiveReduce(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const Reduction reduction, ReadReduction(node));
  const TensorType& type = node.input(0);
  constexpr std::array kTypes = {DType::kFloat32, DType::kFloat64, DType::kInt32, DType::kInt64};
  if (std::ranges::count(kTypes, type.dtype) == 0) return Unsupported("cannot reduce ", type.dtype);
  const int64_t declared = node.attribute<int64_t>("T");
  if (declared != 0 && declared != static_cast<int64_t>(type.dtype)) {
    return Invalid("T is ", static_cast<DType>(declared), ", but the input is ", type.dtype);
  }
  const int64_t group_size = node.attribute<int64_t>("group_size");
  if (group_size < 1) return Invalid("group_size is ", group_size, ", not 1 or more");
  node.SetOutput(0, type.dtype, type.shape);

  return Kernel([=](KernelContext& context) -> absl::Status {
    Job* job = CurrentJob();
    const int ranks = job != nullptr ? job->size() : 1;
    if (group_size != 1 && group_size != ranks) {
      return Invalid("group_size is ", group_size, ", but the job has ", ranks,
                     ranks == 1 ? " rank" : " ranks", "; start it with mpirun -n ", group_size);
    }
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * total, context.ForwardInputOrAllocateOutput(0));
    const Tensor& own = context.input(0);
    if (own.bytes() > 0 && total->raw() != own.raw()) {
      std::memcpy(total->raw(), own.raw(), own.bytes());
    }
    return group_size == 1 ? absl::OkStatus() : job->AllReduce(*total, reduction);
  });
}

const bool kCollectiveReduceRegistered = RegisterOp({
    .name = "CollectiveReduce",
    .attributes = {{"T", 0},
                   {"group_size", 1},
                   {"group_key", 0},
                   {"instance_key", 0},
                   {"merge_op", "Add"},
                   {"final_op", "Id"},
                   // Hints for TensorFlow's own transports, which change no value.
                   {"subdiv_offsets", Ints{}},
                   {"wait_for", Ints{}},
                   {"communication_hint", "auto"},
                   {"timeout_seconds", 0.0F}},
    .required_attributes = {"group_size"},
    .forwards = {{0, 0}},
    .has_side_effects = true,
    .prepare = PrepareCollectiveReduce,
});

}  // namespace
}  // namespace aliquot::internal
