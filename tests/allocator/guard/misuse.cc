// Misuses memory on purpose, for a memory tool to catch: `misuse NAME`. Any other name does the
// same work within bounds.
#include <string_view>

#include "aliquot/allocator/arena.h"
#include "scoped/planned_scopes.h"

namespace aliquot {
namespace {

volatile float sink;

volatile float* Floats(Tensor& tensor) { return tensor.data<float>(); }

void UseScopes(std::string_view misuse) {
  ScopedAllocatorContainer step;
  step.AddScope(0, *ScopeLayout::Padded(DType::kFloat32, {{3}, {16}, {4}})).IgnoreError();
  Tensor a = *step.AllocateField(1);
  Tensor b = *step.AllocateField(2);
  Tensor c = *step.AllocateField(3);
  Floats(a)[misuse == "overrun-into-padding" ? 3 : 2] = 1;
  Floats(b)[16] = 1;  // A live neighbour is beyond these tools.
  sink = step.Concat(0, {a, b, c})->data<float>()[3];
  if (misuse == "overrun-into-padding-after-join") Floats(a)[3] = 1;

  volatile float* stale = Floats(c);
  c = {};
  Floats(b)[misuse == "overrun-into-dead-neighbour" ? 16 : 15] = 1;
  if (misuse == "read-of-dead-slice") sink = *stale;
}

void UseSlices(std::string_view misuse) {
  Tensor whole = *Tensor::FromValues<float>({8}, std::vector<float>(8));
  Tensor half = *whole.Slice(0, 4);
  whole = {};
  sink = Floats(half)[misuse == "read-past-surviving-slice" ? 4 : 3];
}

void UsePlannedArena(std::string_view misuse) {
  const internal::StoragePin arena = *internal::Storage::Allocate(4096, DefaultAllocator());
  Tensor tensor = arena->Claim(64, DType::kFloat32, {4});
  Floats(tensor)[misuse == "overrun-in-planned-arena" ? 4 : 3] = 1;
}

void UseGeneralArena(std::string_view misuse) {
  Arena arena;
  for (const size_t count : {10, 100'000}) {
    auto* block = static_cast<float*>(arena.Allocate(count * sizeof(float), kAlignment));
    volatile float* floats = block;
    floats[misuse == "overrun-in-general-arena" ? count : count - 1] = 1;
    arena.Deallocate(block, count * sizeof(float), kAlignment);
    if (misuse == "read-after-free-in-general-arena") sink = floats[count - 1];
  }
}

}  // namespace
}  // namespace aliquot

int main(int argc, char** argv) {
  const std::string_view misuse = argc > 1 ? argv[1] : "";
  aliquot::UseScopes(misuse);
  aliquot::UseSlices(misuse);
  aliquot::UsePlannedArena(misuse);
  aliquot::UseGeneralArena(misuse);
}
