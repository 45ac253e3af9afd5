#include "ops/elementwise/elementwise.h"

#include "ops/support/strided.h"

namespace aliquot::ops {
namespace {

struct ElementwiseKernel {
  absl::Status operator()(KernelContext& context) const {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    ElementRun whole{.output = output->raw(), .count = walk.elements()};
    for (int i = 0; i < arity; ++i) {
      whole.inputs[i] = context.input(i).raw();
      whole.steps[i] = walk.steps()[i];
    }
    constexpr int64_t kSmall = 1024;
    if (whole.count <= kSmall && whole.count == walk.run_length()) {
      loop.run(whole);
      return absl::OkStatus();
    }
    ParallelFor(whole.count, 1, [&](int64_t begin, int64_t end) {
      ElementRun run = whole;
      run.output += begin * output_bytes;
      walk.ForEachRun(begin, end, [&](const Walk::Offsets& at, int64_t count) {
        for (int i = 0; i < arity; ++i) run.inputs[i] = whole.inputs[i] + at[i] * input_bytes[i];
        run.count = count;
        loop.run(run);
        run.output += count * output_bytes;
      });
    });
    return absl::OkStatus();
  }

  int arity;
  int64_t output_bytes;  // Of an element.
  std::array<int64_t, ElementRun::kMaxInputs> input_bytes;
  ElementLoop loop;
  Walk walk;
};

}  // namespace

absl::StatusOr<Kernel> PrepareElementwise(PrepareContext& node, int arity, ElementLoop loop) {
  Shape shape;
  for (int i = 0; i < arity; ++i) {
    if (!node.has_input(i)) continue;
    ALIQUOT_ASSIGN_OR_RETURN(shape, BroadcastShapes(shape, node.input(i).shape));
  }
  std::array<Strides, ElementRun::kMaxInputs> strides;
  std::array<int64_t, ElementRun::kMaxInputs> input_bytes = {};
  for (int i = 0; i < arity; ++i) {
    strides[i] = BroadcastStrides(node.has_input(i) ? node.input(i).shape : Shape(), shape);
    if (node.has_input(i)) input_bytes[i] = static_cast<int64_t>(SizeOf(node.input(i).dtype));
  }
  node.SetOutput(0, loop.dtype, shape);
  const auto output_bytes = static_cast<int64_t>(SizeOf(loop.dtype));
  return ElementwiseKernel{arity, output_bytes, input_bytes, std::move(loop),
                           Walk(shape, std::span(strides).first(arity))};
}

bool RegisterElementwise(std::string name, Arity inputs, Attributes attributes, ChooseLoop choose) {
  return RegisterOp(
      {.name = std::move(name),
       .inputs = inputs,
       .attributes = std::move(attributes),
       .forwards = {{kAnyInput, 0}},
       .prepare = [choose = std::move(choose)](PrepareContext& node) -> absl::StatusOr<Kernel> {
         ALIQUOT_ASSIGN_OR_RETURN(ElementLoop loop, choose(node));
         return PrepareElementwise(node, node.num_inputs(), std::move(loop));
       },
       .coefficient_wise = true});
}

}  // namespace aliquot::ops
