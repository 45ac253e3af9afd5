// How loading, planning, running and checking grow with very deep and very wide graphs.
#include <benchmark/benchmark.h>

#include "aliquot/safety/check.h"

namespace aliquot {
namespace {

constexpr int64_t kElements = 4;

// Each of these adds about `count` nodes or parts after `x`.
using Builder = ValueId (*)(Graph& graph, ValueId x, int count);

ValueId Chain(Graph& graph, ValueId x, int count) {
  for (int i = 0; i < count; ++i) x = graph.AddNode("Neg", {x});
  return x;
}

ValueId WideConcat(Graph& graph, ValueId x, int count) {
  std::vector<ValueId> parts(count);
  for (ValueId& part : parts) part = x = graph.AddNode("Neg", {x});
  return graph.AddNode("Concat", parts, {{"axis", 0}});
}

ValueId WideSplit(Graph& graph, ValueId x, int count) {
  const ValueId whole = graph.AddNode("Concat", std::vector(count, x), {{"axis", 0}});
  std::vector<ValueId> parts = graph.AddNodeWithOutputs(count, "Split", {whole});
  for (ValueId& part : parts) part = graph.AddNode("Neg", {part});
  return graph.AddNode("Concat", parts, {{"axis", 0}});
}

// Every tensor is live at once, and none is joined.
ValueId ThereAndBack(Graph& graph, ValueId x, int count) {
  std::vector<ValueId> kept(count / 2);
  for (ValueId& value : kept) value = x = graph.AddNode("Neg", {x});
  for (; !kept.empty(); kept.pop_back()) x = graph.AddNode("Add", {x, kept.back()});
  return x;
}

Graph Build(Builder builder, const benchmark::State& state) {
  Graph graph;
  const ValueId x = graph.AddInput("x", DType::kFloat32, {kElements});
  const ValueId last = builder(graph, x, static_cast<int>(state.range(0)));
  graph.outputs = {graph.AddNode("ReduceSum", {last})};
  return graph;
}

Feeds Ones() { return {{"x", *Tensor::FromValues({kElements}, std::vector(kElements, 1.0F))}}; }

void Require(benchmark::State& state, const absl::Status& status) {
  if (!status.ok()) state.SkipWithError(status.ToString().c_str());
}

void LoadAndPlan(benchmark::State& state, Builder builder) {
  const Graph graph = Build(builder, state);
  while (state.KeepRunning()) Require(state, Model::Create(graph).status());
}

void Run(benchmark::State& state, Builder builder) {
  const Model model = *Model::Create(Build(builder, state));
  while (state.KeepRunning()) Require(state, model.Run(Ones()).status());
}

void Check(benchmark::State& state, Builder builder) {
  const Model model = *Model::Create(Build(builder, state));
  while (state.KeepRunning()) Require(state, CheckSharing(model, Ones()).status());
}

}  // namespace
}  // namespace aliquot

int main(int argc, char** argv) {
  using namespace aliquot;
  const std::pair<std::string, Builder> graphs[] = {{"chain", Chain},
                                                    {"wide_concat", WideConcat},
                                                    {"wide_split", WideSplit},
                                                    {"there_and_back", ThereAndBack}};
  for (const auto& [name, builder] : graphs) {
    for (const auto& [stage, measure] :
         {std::pair("/load", &LoadAndPlan), {"/run", Run}, {"/check", Check}}) {
      benchmark::RegisterBenchmark((name + stage).c_str(), measure, builder)
          ->Arg(10'000)
          ->Arg(100'000)
          ->Iterations(1)
          ->Unit(benchmark::kMillisecond);
    }
  }
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
