// The generators of a model's Random ops, which go on from step to step.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <random>

#include <absl/functional/function_ref.h>

#include "allocator/system/fork_safe_mutex.h"

namespace aliquot::internal {

// Thread-safe. A forked child goes on with other numbers than its parent and its siblings, which
// still follow from the seeds.
class Draws {
 public:
  using Engine = std::minstd_rand0;  // ONNX Runtime's, so that an op's seed gives its numbers.

  // Without a seed, it takes one from the system.
  explicit Draws(std::optional<uint64_t> seed) : seed_(seed ? *seed : std::random_device()()) {}

  // Lends `draw` the generator of the node that `stream` stands for, which may have its own seed.
  void With(uint64_t stream, std::optional<uint32_t> own_seed,
            absl::FunctionRef<void(Engine&)> draw) {
    const Lock lock(mutex_);
    const auto [entry, is_new] = engines_.try_emplace(stream);
    if (is_new && own_seed && lineage_ == 0) {
      entry->second.seed(*own_seed);
    } else if (is_new) {
      entry->second.seed(Mix(own_seed ? *own_seed : Mix(seed_, stream), lineage_));
    }
    draw(entry->second);
  }

 private:
  static uint32_t Mix(uint64_t a, uint64_t b) {
    uint32_t mixed = 0;
    std::seed_seq({a, a >> 32, b, b >> 32}).generate(&mixed, &mixed + 1);
    return mixed;
  }

  void PartFromParent() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    lineage_ = Mix(lineage_, forks_) | uint64_t{1} << 32;
    for (auto& [stream, engine] : engines_) engine.seed(Mix(engine(), lineage_));
  }

  const uint64_t seed_;
  std::atomic<uint64_t> forks_ = 0;
  uint64_t lineage_ ALIQUOT_GUARDED_BY(mutex_) = 0;  // 0 in the process that made it.
  std::map<uint64_t, Engine> engines_ ALIQUOT_GUARDED_BY(mutex_);
  ForkSafeMutex mutex_{{.before = [this] { ++forks_; }, .in_child = [this] { PartFromParent(); }}};
};

}  // namespace aliquot::internal
