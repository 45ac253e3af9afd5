#include "ops/control/nested.h"

#include "runtime/execute/step.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops::control {

std::vector<FeedForm> BodyInputs(const PrepareContext& node, int first) {
  constexpr int64_t kLongestShape = 8;
  std::vector<FeedForm> inputs;
  for (int i = first; i < node.num_inputs(); ++i) {
    const TensorType& type = node.input(i);
    const Tensor* value = internal::PreparedNode::KnownValue(node, i);
    const bool binds = value != nullptr &&
                       i >= node.num_inputs() - node.attribute<int64_t>("captured") &&
                       (type.dtype == DType::kInt64 || type.dtype == DType::kInt32) &&
                       type.shape.elements() <= kLongestShape;
    inputs.push_back({type, binds ? *value : Tensor()});
  }
  return inputs;
}

absl::StatusOr<std::shared_ptr<const Program>> PlanBody(const PrepareContext& node,
                                                        const internal::Body& body) {
  const internal::Context& context = internal::PreparedNode::ContextOf(node);
  return context.planner->PlanBody(body, context);
}

std::optional<std::vector<TensorType>> OutputTypes(const Program& body) {
  std::vector<TensorType> types;
  for (const ValueId output : body.graph.outputs) {
    const std::optional<TensorType>& type = body.graph.values[output].type;
    if (!type) return std::nullopt;
    types.push_back(*type);
  }
  return types;
}

void SetOpenOutputs(PrepareContext& node, int count) {
  // Not empty, or the kernel would not be called.
  for (int i = 0; i < count; ++i) node.SetBoundedOutput(i, DType::kUint8, {1});
}

absl::StatusOr<Tensor> CopyUnplanned(KernelContext& context, const Tensor& tensor) {
  ALIQUOT_ASSIGN_OR_RETURN(
      Tensor copy, internal::Step::AllocateUnplanned(context, tensor.dtype(), tensor.shape()));
  std::copy_n(tensor.raw(), tensor.bytes(), copy.raw());
  return copy;
}

absl::StatusOr<std::vector<Tensor>> RunUnplanned(KernelContext& context, const Program& body,
                                                 std::span<const Tensor* const> feeds) {
  std::vector<Tensor> buffers(body.outputs.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (const auto& type = body.graph.values[body.graph.outputs[i]].type) {
      ALIQUOT_ASSIGN_OR_RETURN(
          buffers[i], internal::Step::AllocateUnplanned(context, type->dtype, type->shape));
    }
  }
  ALIQUOT_ASSIGN_OR_RETURN(
      std::vector<Tensor> outputs,
      internal::Step::RunNested(context, body, feeds, buffers, /*in_scratch=*/false));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (buffers[i]) continue;
    ALIQUOT_ASSIGN_OR_RETURN(outputs[i], CopyUnplanned(context, outputs[i]));
  }
  return outputs;
}

absl::Status CheckOneElement(const TensorType& type, DType dtype, const char* what) {
  if (type.dtype == dtype && type.shape.elements() == 1) return absl::OkStatus();
  return Invalid(what, " is ", type, ", not one ", dtype);
}

}  // namespace aliquot::ops::control
