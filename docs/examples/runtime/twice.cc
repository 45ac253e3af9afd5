// The coefficient-wise op of docs/writing-a-kernel.md: y = 2 x. Linking this file adds it.
#include <aliquot/runtime/kernel.h>

namespace {

using namespace aliquot;

absl::StatusOr<Kernel> PrepareTwice(PrepareContext& node) {
  if (node.input(0).dtype != DType::kFloat32) return Unsupported("it needs float32");
  node.SetOutput(0, DType::kFloat32, node.input(0).shape);
  return [](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
    const float* x = context.input(0).data<float>();
    for (int64_t i = 0; i < y->elements(); ++i) y->data<float>()[i] = 2 * x[i];
    return absl::OkStatus();
  };
}

const bool kTwice = RegisterOp({.name = "Twice",
                                .forwards = {{.input = 0, .output = 0}},
                                .prepare = PrepareTwice,
                                .coefficient_wise = true});

}  // namespace
