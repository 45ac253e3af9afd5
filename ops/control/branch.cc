// If. Its bodies are the branches for true and for false.
#include <array>

#include "ops/control/nested.h"
#include "runtime/execute/step.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops::control {
namespace {

using internal::PreparedNode;
using Branches = std::array<std::shared_ptr<const Program>, 2>;

int BranchFor(const Tensor& condition) { return *condition.data<bool>() ? 0 : 1; }

// With the types of the outputs, the branches share the scratch, and write the node's own outputs.
Kernel RunBranches(PrepareContext& node, Branches branches,
                   const std::optional<std::vector<TensorType>>& types) {
  const int count = node.num_outputs();
  if (!types) SetOpenOutputs(node, count);
  for (int i = 0; types && i < count; ++i) node.SetOutput(i, (*types)[i].dtype, (*types)[i].shape);
  if (types) {
    node.SetScratchBytes(std::max(branches[0]->arena_bytes, branches[1]->arena_bytes));
    PreparedNode::Of(node).bodies.assign(branches.begin(), branches.end());
  }
  return [branches = std::move(branches), count,
          planned = types.has_value()](KernelContext& context) -> absl::Status {
    const Program& branch = *branches[BranchFor(context.input(0))];
    std::vector<const Tensor*> feeds;
    for (int i = 1; i < context.num_inputs(); ++i) feeds.push_back(&context.input(i));
    std::vector<Tensor> outputs(count);
    if (!planned) {
      ALIQUOT_ASSIGN_OR_RETURN(outputs, RunUnplanned(context, branch, feeds));
      for (int i = 0; i < count; ++i) context.output(i) = std::move(outputs[i]);
      return absl::OkStatus();
    }
    for (int i = 0; i < count; ++i) {
      ALIQUOT_ASSIGN_OR_RETURN(const Tensor* output, context.AllocateOutput(i));
      outputs[i] = *output;
    }
    return internal::Step::RunNested(context, branch, feeds, std::move(outputs),
                                     /*in_scratch=*/true)
        .status();
  };
}

absl::StatusOr<Kernel> PrepareIf(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckOneElement(node.input(0), DType::kBool, "the condition"));
  const auto& bodies = PreparedNode::NodeOf(node).bodies;
  const std::vector<FeedForm> inputs = BodyInputs(node, 1);
  if (PreparedNode::KnownValue(node, 0) == nullptr) {
    const auto yes = PlanBody(node, {bodies[0], inputs});
    const auto no = PlanBody(node, {bodies[1], inputs});
    const auto types = yes.ok() && no.ok() ? OutputTypes(**yes) : std::nullopt;
    if (types && types == OutputTypes(**no)) return RunBranches(node, {*yes, *no}, types);
  }
  // Only the branch that is taken has to fit these shapes. A condition that is known before the
  // other inputs puts its branch in the node's place.
  for (int i = 0; i < node.num_inputs(); ++i)
    ALIQUOT_RETURN_IF_ERROR(node.RequireValue(i).status());
  const int taken = BranchFor(**node.RequireValue(0));
  const auto branch = PlanBody(node, {bodies[taken], inputs});
  ALIQUOT_RETURN_IF_ERROR(Annotate(branch.status(), taken == 0 ? "then_branch" : "else_branch"));
  return RunBranches(node, {*branch, *branch}, OutputTypes(**branch));
}

}  // namespace

void RegisterIf() {
  RegisterOp({.name = "If",
              .inputs = {1, kUnbounded},
              .outputs = {1, kUnbounded},
              .attributes = {{"captured", 0}},
              .prepare = PrepareIf,
              .chooses_body = true});
}

}  // namespace aliquot::ops::control
