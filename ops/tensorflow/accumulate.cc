// Sums of many tensors, always from the first to the last.
#include <algorithm>

#include "aliquot/runtime/pass.h"
#include "ops/tensorflow/checks.h"

namespace aliquot::ops {
namespace {

// Every term's block is read before the sum's is written, so any term may be the sum.
template <typename T>
absl::Status AddN(KernelContext& context) {
  using Sum = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                          std::type_identity<T>>::type;
  constexpr int64_t kBlock = 1024;
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
  const int terms = context.num_inputs();
  ParallelFor(output->elements(), terms, [&](int64_t begin, int64_t end) {
    Sum sums[kBlock];
    for (int64_t at = begin; at < end; at += kBlock) {
      const int64_t count = std::min(kBlock, end - at);
      std::copy_n(context.input(0).data<T>() + at, count, sums);
      for (int term = 1; term < terms; ++term) {
        const T* values = context.input(term).data<T>() + at;
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) sums[i] += values[i];
      }
      std::copy_n(sums, count, output->data<T>() + at);
    }
  });
  return absl::OkStatus();
}

absl::StatusOr<Kernel> PrepareAddN(PrepareContext& node) {
  const TensorType& type = node.input(0);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, type.dtype));
  for (int i = 1; i < node.num_inputs(); ++i) {
    ALIQUOT_RETURN_IF_ERROR(CheckShape(node, i, type.shape));
  }
  const auto fits = [](int64_t stated, int64_t size) { return stated < 0 || stated == size; };
  for (const Shape& stated : node.attribute<Shapes>("shape")) {
    if (!std::ranges::equal(stated, type.shape, fits)) {
      return Invalid("its shape is ", stated, ", but its inputs have ", type.shape);
    }
  }
  node.SetOutput(0, type.dtype, type.shape);
  return Dispatch(Numbers(), type.dtype, []<typename T>(T) { return Kernel(AddN<T>); });
}

}  // namespace

// AddN needs all its terms at once. A chain of sums of two adds each term into the running sum, in
// place, and lets it go. The last link keeps the node's name and output.
absl::Status ChainAccumulations(Graph& graph, const ModelOptions& /*options*/) {
  for (size_t index = 0, count = graph.nodes.size(); index < count; ++index) {
    if (graph.nodes[index].op != "AccumulateNV2") continue;
    Node node = std::move(graph.nodes[index]);
    const std::vector<ValueId> terms = node.inputs;
    node.op = "AddN";
    for (size_t i = 1; i + 1 < terms.size(); ++i) {
      const ValueId sum =
          graph.AddNode("AddN", {node.inputs[0], terms[i]}, {}, Text(node.name, "/sum_", i));
      graph.nodes.back().after = std::exchange(node.after, {});
      node.inputs = {sum, terms.back()};
    }
    graph.nodes[index] = std::move(node);
  }
  return absl::OkStatus();
}

void RegisterAccumulation() {
  RegisterOp({.name = "AddN",
              .inputs = {1, kUnbounded},
              .attributes = {{"shape", Shapes{}}},
              .forwards = {{kAnyInput, 0}},
              .prepare = PrepareAddN});
}

}  // namespace aliquot::ops
