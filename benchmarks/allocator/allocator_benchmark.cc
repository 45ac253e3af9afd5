// The arena beside the process's malloc, which LD_PRELOAD chooses: see compare_mallocs.py.
//
//   allocator_benchmark [--benchmark_...] [LIFETIMES.csv]...
#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>
#include <tuple>
#include <vector>

#include <benchmark/benchmark.h>

#include "aliquot/allocator/arena.h"

namespace aliquot {
namespace {

// What PyTorch calls.
struct FromMalloc {
  void* Allocate(size_t bytes) {
    void* block = nullptr;
    return posix_memalign(&block, kAlignment, bytes) == 0 ? block : nullptr;
  }
  void Free(void* block, size_t /*bytes*/) { std::free(block); }
};

struct FromAllocator {
  void* Allocate(size_t bytes) { return allocator.Allocate(bytes, kAlignment); }
  void Free(void* block, size_t bytes) { allocator.Deallocate(block, bytes, kAlignment); }
  Allocator& allocator;
};

void Touch(void* block, size_t bytes) {
  for (size_t i = 0; i < bytes; i += 4096) static_cast<volatile char*>(block)[i] = 1;
}

struct Action {
  int64_t time;
  bool allocates;
  size_t buffer;
  size_t bytes;
  auto operator<=>(const Action&) const = default;
};

// Reads rows of id, lower, upper and size.
std::vector<Action> ReadActions(const std::string& path) {
  std::ifstream file(path);
  std::string id;
  std::getline(file, id);
  std::vector<Action> actions;
  int64_t lower = 0, upper = 0;
  size_t bytes = 0;
  char comma = 0;
  while (std::getline(file, id, ',') >> lower >> comma >> upper >> comma >> bytes) {
    const size_t buffer = actions.size() / 2;
    actions.push_back({lower, true, buffer, bytes});
    actions.push_back({std::max(upper, lower + 1), false, buffer, bytes});
  }
  std::ranges::sort(actions);
  return actions;
}

template <typename Function>
void Add(const std::string& name, const Function& function) {
  benchmark::RegisterBenchmark(name.c_str(), function)->ThreadRange(1, 2);
}

template <typename Source>
void AddPairs(const std::string& name, Source source) {
  for (const size_t bytes : {256, 64 << 10, 64 << 20}) {
    Add(name + "/pair/" + std::to_string(bytes), [=](benchmark::State& state) {
      Source own = source;
      const auto pair = [&] {
        void* block = own.Allocate(bytes);
        Touch(block, bytes);
        own.Free(block, bytes);
      };
      pair();
      for ([[maybe_unused]] auto iteration : state) pair();
    });
  }
}

template <typename Source>
void AddReplay(const std::string& name, Source source, const std::vector<Action>& actions) {
  Add(name, [=](benchmark::State& state) {
    Source own = source;
    std::vector<void*> blocks(actions.size() / 2);
    const auto replay = [&] {
      for (const auto& [time, allocates, buffer, bytes] : actions) {
        if (allocates) {
          Touch(blocks[buffer] = own.Allocate(bytes), bytes);
        } else {
          own.Free(blocks[buffer], bytes);
        }
      }
    };
    replay();
    for ([[maybe_unused]] auto iteration : state) replay();
  });
}

}  // namespace
}  // namespace aliquot

int main(int argc, char** argv) {
  using namespace aliquot;
  benchmark::Initialize(&argc, argv);
  Arena arena;
  AddPairs("arena", FromAllocator{arena});
  AddPairs("default", FromAllocator{DefaultAllocator()});
  AddPairs("malloc", FromMalloc{});
  for (const std::string& path : std::vector<std::string>(argv + 1, argv + argc)) {
    const std::vector<Action> actions = ReadActions(path);
    if (actions.empty()) {
      std::cerr << path << ": no lifetimes could be read\n";
      return 2;
    }
    const std::string name = "/replay/" + path.substr(path.rfind('/') + 1);
    AddReplay("arena" + name, FromAllocator{arena}, actions);
    AddReplay("malloc" + name, FromMalloc{}, actions);
  }
  benchmark::RunSpecifiedBenchmarks();
}
