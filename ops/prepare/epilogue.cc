#include "ops/prepare/epilogue.h"

#include <cstring>

#include "ops/prepare/support.h"

namespace aliquot::ops {

absl::Status SetOutputWithEpilogue(PrepareContext& node, const Shape& output, int64_t channels) {
  if (node.input(0).dtype != DType::kFloat32) return UnsupportedType(node.input(0).dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32, kBiasInput, kResidualInput + 1));
  if (node.has_input(kBiasInput) && node.input(kBiasInput).shape.elements() != channels) {
    return Invalid("the bias has the shape ", node.input(kBiasInput).shape, ", for ", channels,
                   " channels");
  }
  if (node.has_input(kResidualInput) && node.input(kResidualInput).shape != output) {
    return Invalid("the residual has the shape ", node.input(kResidualInput).shape, ", not ",
                   output);
  }
  ALIQUOT_RETURN_IF_ERROR(ByteSize(DType::kFloat32, output).status());
  node.SetOutput(0, DType::kFloat32, output);
  return absl::OkStatus();
}

absl::StatusOr<float*> OutputWithResidual(KernelContext& context) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
  const Tensor& residual = context.input(kResidualInput);
  if (residual && residual.raw() != y->raw()) std::memcpy(y->raw(), residual.raw(), y->bytes());
  return y->data<float>();
}

}  // namespace aliquot::ops
