// Ops that compute each element from the elements at the same place in their inputs. They
// broadcast, work in place on any input, and take part in layouts and cuts.
//
//   RegisterElementwise<1>("Square", Numbers(), [](auto x) { return x * x; });
#pragma once

#include <array>
#include <functional>
#include <string>
#include <utility>

#include "ops/prepare/support.h"

namespace aliquot::ops {

// `count` elements of the output. An input's step is 1, or 0 if it is broadcast along the run.
struct ElementRun {
  static constexpr int kMaxInputs = 3;

  template <typename T>
  const T* input(size_t index) const {
    return reinterpret_cast<const T*>(inputs[index]);
  }

  std::array<const std::byte*, kMaxInputs> inputs;
  std::array<int64_t, kMaxInputs> steps;
  std::byte* output;  // May be one of the inputs.
  int64_t count;
};

struct ElementLoop {
  DType dtype;  // Of the output.
  std::function<void(const ElementRun&)> run;
};

// The loop that calls `function` on inputs of the types In. It may throw to fail the step.
template <typename... In, typename Function>
ElementLoop LoopOf(Function function) {
  using Out = decltype(function(In()...));
  return {DTypeOf<Out>(), [function](const ElementRun& run) {
            [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
              const ElementRun local = run;
              auto* output = reinterpret_cast<Out*>(local.output);
              for (int64_t i = 0; i < local.count; ++i) {
                output[i] = function(local.input<In>(kIndex)[i * local.steps[kIndex]]...);
              }
            }(std::index_sequence_for<In...>());
          }};
}

// The same for a node whose kArity inputs must have one type, which is among `types`.
template <int kArity, typename TypeList, typename Function>
absl::StatusOr<ElementLoop> LoopFor(const PrepareContext& node, TypeList types, Function function) {
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, node.input(0).dtype));
  return Dispatch(types, node.input(0).dtype, [&]<typename T>(T) {
    static_assert(kArity == 1 || kArity == 2);
    if constexpr (kArity == 1) {
      return LoopOf<T>(function);
    } else {
      return LoopOf<T, T>(function);
    }
  });
}

// Checks a node's types and attributes, and gives its loop.
using ChooseLoop = std::function<absl::StatusOr<ElementLoop>(const PrepareContext&)>;

// States the output of a node whose first `arity` inputs go through `loop`, and gives its kernel.
absl::StatusOr<Kernel> PrepareElementwise(PrepareContext& node, int arity, ElementLoop loop);

// As RegisterOp.
bool RegisterElementwise(std::string name, Arity inputs, Attributes attributes, ChooseLoop choose);

// The same for an op with no attributes, whose inputs have one type.
template <int kArity, typename TypeList, typename Function>
bool RegisterElementwise(const char* name, TypeList types, Function function) {
  return RegisterElementwise(name, {kArity}, {}, [=](const PrepareContext& node) {
    return LoopFor<kArity>(node, types, function);
  });
}

}  // namespace aliquot::ops
