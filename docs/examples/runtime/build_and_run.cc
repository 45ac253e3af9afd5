// Builds y = Relu(Concat(x + x, -x)), and runs it into a buffer of the caller's.
#include <aliquot/allocator/status.h>
#include <aliquot/runtime/model.h>

#include <iostream>

using namespace aliquot;

absl::Status BuildAndRun() {
  Graph graph;
  const ValueId x = graph.AddInput("x", DType::kFloat32, {kAnyDim});
  const std::vector<ValueId> parts = {graph.AddNode("Add", {x, x}), graph.AddNode("Neg", {x})};
  graph.outputs = {graph.AddNode("Relu", {graph.AddNode("Concat", parts, {{"axis", 0}})})};
  ALIQUOT_ASSIGN_OR_RETURN(const Model model, Model::Create(std::move(graph)));

  ALIQUOT_ASSIGN_OR_RETURN(const Tensor input, Tensor::FromValues<float>({2}, {1, -3}));
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor y, Tensor::Allocate(DType::kFloat32, {4}));
  ALIQUOT_ASSIGN_OR_RETURN(const StepResult result, model.Run({{"x", input}}, {.outputs = {y}}));

  // Add and Neg wrote straight into `y`, and Relu worked in place there.
  const StepStats& stats = result.stats;
  std::cout << stats.arena_bytes << " bytes of arena, " << stats.copied_bytes << " copied\n";
  const bool right = std::ranges::equal(y.values<float>(), std::vector<float>{2, 0, 0, 3});
  return right && stats.arena_bytes + stats.copied_bytes == 0 ? absl::OkStatus()
                                                              : Invalid("unexpected result");
}

int main() {
  const absl::Status status = BuildAndRun();
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
