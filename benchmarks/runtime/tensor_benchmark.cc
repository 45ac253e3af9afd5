// The small costs: tensors, scopes, and the executor's share of a node.
#include <cstring>

#include <benchmark/benchmark.h>

#include "aliquot/runtime/model.h"
#include "aliquot/scoped/scoped_allocator.h"

namespace aliquot {
namespace {

constexpr DType kFloat = DType::kFloat32;
constexpr int64_t kParts = 4;

void MakeTensor(benchmark::State& state) {
  while (state.KeepRunning()) benchmark::DoNotOptimize(Tensor::Allocate(kFloat, {10, 20}));
}

void MakeAndCopyTensor(benchmark::State& state) {
  while (state.KeepRunning()) {
    const Tensor tensor = *Tensor::Allocate(kFloat, {10, 20});
    benchmark::DoNotOptimize(Tensor(tensor));
  }
}

void MakeAndMoveTensor(benchmark::State& state) {
  while (state.KeepRunning()) {
    Tensor tensor = *Tensor::Allocate(kFloat, {10, 20});
    benchmark::DoNotOptimize(Tensor(std::move(tensor)));
  }
}

void SliceTensor(benchmark::State& state) {
  const Tensor tensor = *Tensor::Allocate(kFloat, {10, 20});
  while (state.KeepRunning()) benchmark::DoNotOptimize(tensor.Slice(2, 5));
}

ScopeLayout Quarters(int64_t bytes) {
  return *ScopeLayout::Unpadded(kFloat, std::vector(kParts, Shape{bytes / kParts / 4}));
}

std::vector<Tensor> AllocateFields(ScopedAllocatorContainer& step, const ScopeLayout& layout) {
  step.AddScope(0, layout).IgnoreError();
  std::vector<Tensor> fields;
  fields.reserve(kParts);
  for (int64_t id = 1; id <= kParts; ++id) fields.push_back(*step.AllocateField(id));
  return fields;
}

void ScopeLife(benchmark::State& state) {
  const ScopeLayout layout = Quarters(1024);
  ScopedAllocatorMgr manager;
  while (state.KeepRunning()) {
    benchmark::DoNotOptimize(AllocateFields(*manager.GetContainer(1), layout));
    manager.Cleanup(1);
  }
}

void ScopedConcatAndSplit(benchmark::State& state) {
  ScopedAllocatorContainer step;
  const std::vector<Tensor> fields = AllocateFields(step, Quarters(state.range(0)));
  while (state.KeepRunning()) benchmark::DoNotOptimize(step.Split(0, *step.Concat(0, fields)));
}

// Between buffers that are already there, so that it pays for no page fault.
void CopyingConcatAndSplit(benchmark::State& state) {
  const int64_t part = state.range(0) / kParts;
  std::vector<std::vector<char>> parts(kParts, std::vector<char>(part));
  std::vector<char> whole(state.range(0));
  while (state.KeepRunning()) {
    for (int64_t i = 0; i < kParts; ++i) std::memcpy(&whole[i * part], parts[i].data(), part);
    benchmark::ClobberMemory();
    for (int64_t i = 0; i < kParts; ++i) std::memcpy(parts[i].data(), &whole[i * part], part);
    benchmark::ClobberMemory();
  }
}

void ForwardedChain(benchmark::State& state) {
  constexpr int kNodes = 1000;
  Graph graph;
  ValueId x = graph.AddInput("x", kFloat, {4});
  for (int i = 0; i < kNodes; ++i) x = graph.AddNode("Neg", {x});
  graph.outputs = {x};
  const Model model = *Model::Create(std::move(graph));
  const Feeds feeds = {{"x", *Tensor::FromValues<float>({4}, {1, 2, 3, 4})}};
  while (state.KeepRunningBatch(kNodes)) benchmark::DoNotOptimize(model.Run(feeds));
}

BENCHMARK(MakeTensor);
BENCHMARK(MakeAndCopyTensor);
BENCHMARK(MakeAndMoveTensor);
BENCHMARK(SliceTensor);
BENCHMARK(ScopeLife);
BENCHMARK(ScopedConcatAndSplit)->RangeMultiplier(16)->Range(1 << 10, 64 << 20);
BENCHMARK(CopyingConcatAndSplit)->RangeMultiplier(16)->Range(1 << 10, 64 << 20);
BENCHMARK(ForwardedChain);  // The time is for one node.

}  // namespace
}  // namespace aliquot

BENCHMARK_MAIN();
