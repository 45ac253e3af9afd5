#include "safety/interpreter.h"

#include "runtime/execute/step.h"
#include "runtime/graph/normalize.h"

namespace aliquot::internal {

absl::StatusOr<Interpreter> Interpreter::Start(Graph graph, PassNames passes,
                                               std::span<const Tensor* const> feeds,
                                               const Context& context) {
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
  AddDefaultAttributes(graph);
  ALIQUOT_RETURN_IF_ERROR(CheckNodes(graph));
  Interpreter run(std::move(graph), std::move(passes), context);
  for (size_t i = 0; i < run.graph_.inputs.size(); ++i) {
    const ValueId value = run.graph_.inputs[i].value;
    if (run.pending_reads_[value] == 0) continue;
    if (i >= feeds.size() || feeds[i] == nullptr) {
      return Invalid("the input '", run.graph_.values[value].name, "' was not given");
    }
    run.Define(value, *feeds[i], Layout::kPlain);
  }
  return run;
}

Interpreter::Interpreter(Graph graph, PassNames passes, Context context)
    : graph_(std::move(graph)),
      passes_(std::move(passes)),
      context_(std::move(context)),
      pending_reads_(graph_.values.size()) {
  for (const Node& node : graph_.nodes) {
    for (const ValueId value : node.inputs) {
      if (value != kNoValue) ++pending_reads_[value];
    }
  }
  for (const ValueId value : graph_.outputs) ++pending_reads_[value];
}

absl::StatusOr<const Node*> Interpreter::RunNode() {
  if (next_ > 0) Retire(graph_.nodes[next_ - 1]);
  const Node& node = graph_.nodes[next_++];
  std::vector<Tensor> made;
  if (node.op == kCollectiveOp) {
    made = {tensor(node.inputs[0])};
  } else {
    context_.only_passes = &passes_;
    context_.draws = draws_.get();
    ALIQUOT_ASSIGN_OR_RETURN(made, Step::Evaluate(graph_, node, context_));
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i] != kNoValue) Define(node.outputs[i], std::move(made[i]), node.layout);
  }
  return &node;
}

void Interpreter::Define(ValueId value, Tensor tensor, Layout layout) {
  graph_.values[value].type = TensorType{tensor.dtype(), tensor.shape(), layout};
  graph_.values[value].constant = std::move(tensor);
}

void Interpreter::Retire(const Node& node) {
  for (const ValueId value : node.inputs) {
    if (value != kNoValue && --pending_reads_[value] == 0) tensor(value).Reset();
  }
  for (const ValueId value : node.outputs) {
    if (value != kNoValue && pending_reads_[value] == 0) tensor(value).Reset();
  }
}

}  // namespace aliquot::internal
