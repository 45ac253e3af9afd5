// An allocator of one's own, under the scope manager and the executor.
#include <aliquot/allocator/status.h>
#include <aliquot/runtime/model.h>
#include <aliquot/scoped/scoped_allocator.h>

#include <atomic>
#include <iostream>
#include <new>

using namespace aliquot;

namespace {

class CountingAllocator final : public Allocator {
 public:
  void* Allocate(size_t bytes, size_t alignment) override {
    ++blocks;
    return operator new(bytes, std::align_val_t{alignment}, std::nothrow);
  }
  void Deallocate(void* block, size_t /*bytes*/, size_t alignment) override {
    operator delete(block, std::align_val_t{alignment});
  }

  std::atomic<int> blocks = 0;
};

absl::Status UseScope(Allocator& allocator) {
  ScopedAllocatorMgr manager(allocator);
  const auto step = manager.GetContainer(/*step_id=*/1);
  ALIQUOT_ASSIGN_OR_RETURN(const auto layout, ScopeLayout::Unpadded(DType::kFloat32, {{3}, {4}}));
  ALIQUOT_RETURN_IF_ERROR(step->AddScope(10, layout));
  ALIQUOT_RETURN_IF_ERROR(step->AllocateField(11).status());
  return step->AllocateField(12).status();
}

absl::Status RunModel(Allocator& allocator) {
  Graph graph;
  graph.outputs = {graph.AddNode("Relu", {graph.AddInput("x", DType::kFloat32, {2})})};
  ALIQUOT_ASSIGN_OR_RETURN(const Model model,
                           Model::Create(std::move(graph), {.allocator = &allocator}));
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor x, Tensor::FromValues<float>({2}, {-1, 1}));
  return model.Run({{"x", x}}).status();
}

}  // namespace

int main() {
  for (const auto use : {UseScope, RunModel}) {
    CountingAllocator allocator;
    const absl::Status status = use(allocator);
    std::cout << status << ", blocks: " << allocator.blocks << '\n';
    if (!status.ok() || allocator.blocks == 0) return 1;
  }
}
