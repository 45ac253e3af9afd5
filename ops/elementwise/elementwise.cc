#include "ops/elementwise/elementwise.h"

#include <algorithm>
#include <cstring>

#include "ops/prepare/strided.h"

namespace aliquot::ops {
namespace {

// Inputs that repeat a short last axis, as a value for each channel of a blocked image does. They
// would make each run that short, so the walk passes them over, and they are written out instead.
struct Repetition {
  static constexpr int64_t kLongestPeriod = 32;
  static constexpr int64_t kWrittenOut = 256;

  // Takes the last axis out of the strides of those that it finds.
  static Repetition Find(const Shape& shape, std::span<Strides> strides) {
    int outer = shape.rank() - 2;
    while (outer >= 0 && shape[outer] == 1) --outer;
    if (outer < 0 || shape.back() < 2 || shape.back() > kLongestPeriod) return {};
    Repetition found{shape.back()};
    for (size_t i = 0; i < strides.size(); ++i) {
      found.inputs[i] = strides[i][outer] == 0 && strides[i].back() == 1;
      if (!found.inputs[i] && strides[i][outer] != strides[i].back() * found.period) return {};
    }
    for (size_t i = 0; i < strides.size(); ++i) {
      if (found.inputs[i]) strides[i].back() = 0;
    }
    return std::ranges::count(found.inputs, true) > 0 ? found : Repetition();
  }

  int64_t period = 1;
  std::array<bool, ElementRun::kMaxInputs> inputs = {};
};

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
      Run(whole);
      return absl::OkStatus();
    }
    const int64_t period = repetition.period;
    ParallelFor(whole.count / period, period, [&](int64_t begin, int64_t end) {
      ElementRun run = whole;
      run.output += begin * period * output_bytes;
      walk.ForEachRun(begin * period, end * period, [&](const Walk::Offsets& at, int64_t count) {
        for (int i = 0; i < arity; ++i) run.inputs[i] = whole.inputs[i] + at[i] * input_bytes[i];
        run.count = count;
        Run(run);
        run.output += count * output_bytes;
      });
    });
    return absl::OkStatus();
  }

  void Run(const ElementRun& run) const {
    repetition.period == 1 ? loop.run(run) : RunRepeating(run);
  }

  void RunRepeating(ElementRun run) const {
    const int64_t period = repetition.period;
    const int64_t most = std::min(run.count, Repetition::kWrittenOut / period * period);
    alignas(kAlignment)
        std::byte written[ElementRun::kMaxInputs][Repetition::kWrittenOut * sizeof(double)];
    for (int i = 0; i < arity; ++i) {
      if (!repetition.inputs[i]) continue;
      std::memcpy(written[i], run.inputs[i], period * input_bytes[i]);
      for (int64_t done = period; done < most; done *= 2) {
        std::memcpy(written[i] + done * input_bytes[i], written[i],
                    std::min(done, most - done) * input_bytes[i]);
      }
      run.inputs[i] = written[i];
      run.steps[i] = 1;
    }
    for (int64_t left = run.count; left > 0; left -= run.count) {
      run.count = std::min(left, most);
      loop.run(run);
      run.output += run.count * output_bytes;
      for (int i = 0; i < arity; ++i) {
        if (!repetition.inputs[i]) run.inputs[i] += run.count * run.steps[i] * input_bytes[i];
      }
    }
  }

  int arity;
  int64_t output_bytes;  // Of an element.
  std::array<int64_t, ElementRun::kMaxInputs> input_bytes;
  ElementLoop loop;
  Repetition repetition;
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
  const Repetition repetition = Repetition::Find(shape, std::span(strides).first(arity));
  return ElementwiseKernel{arity,       output_bytes,
                           input_bytes, std::move(loop),
                           repetition,  Walk(shape, std::span(strides).first(arity))};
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
