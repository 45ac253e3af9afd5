#include "runtime/compile/phases.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "allocator/system/fork_safe_mutex.h"
#include "runtime/compile/infer.h"
#include "runtime/compile/journal.h"
#include "runtime/graph/normalize.h"
#include "runtime/graph/prepare.h"

namespace aliquot {
namespace {

struct PassRegistry {
  internal::ForkSafeMutex mutex;
  std::vector<Pass> passes ALIQUOT_GUARDED_BY(mutex);  // In the order in which they run.
};

PassRegistry& ThePassRegistry() {
  static auto* const registry = new PassRegistry;
  return *registry;
}

thread_local const internal::PassNames* only_passes = nullptr;

std::vector<Pass> PassesOf(Phase phase) {
  PassRegistry& registry = ThePassRegistry();
  const internal::Lock lock(registry.mutex);
  std::vector<Pass> passes;
  std::ranges::copy_if(registry.passes, std::back_inserter(passes), [&](const Pass& pass) {
    return pass.phase == phase && (only_passes == nullptr || only_passes->contains(pass.name));
  });
  return passes;
}

}  // namespace

bool RegisterPass(Pass pass) {
  PassRegistry& registry = ThePassRegistry();
  const internal::Lock lock(registry.mutex);
  if (!pass.run || std::ranges::count(registry.passes, pass.name, &Pass::name) > 0) return false;
  const auto key = [](const Pass& each) { return std::tie(each.order, each.name); };
  const auto at = std::ranges::lower_bound(registry.passes, key(pass), {}, key);
  registry.passes.insert(at, std::move(pass));
  return true;
}

namespace internal {

absl::Status Settle(Graph& graph, int threads) {
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
  AddDefaultAttributes(graph);
  ALIQUOT_RETURN_IF_ERROR(CheckNodes(graph));
  Journal* const journal = Journal::Of(graph);
  if (journal != nullptr) journal->BeforeFolding(graph);
  ALIQUOT_RETURN_IF_ERROR(InferAndFold(graph, threads, journal));
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
  if (journal != nullptr) journal->AfterFolding(graph);
  return absl::OkStatus();
}

absl::Status RunPhase(Phase phase, Graph& graph, const ModelOptions& options) {
  // Until it is lowered, a graph may hold ops that have no kernel.
  const bool lowering = phase == Phase::kLower;
  for (const Pass& pass : PassesOf(phase)) {
    if (lowering) {
      ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
      AddDefaultAttributes(graph);
    }
    ALIQUOT_RETURN_IF_ERROR(Catching([&] { return pass.run(graph, options); }));
    if (!lowering) ALIQUOT_RETURN_IF_ERROR(Settle(graph, options.threads));
  }
  return lowering ? Settle(graph, options.threads) : absl::OkStatus();
}

bool PassesHoldForOtherSizes() {
  return std::ranges::all_of(
      std::array{Phase::kFuse, Phase::kLayout, Phase::kCut}, [](Phase phase) {
        return std::ranges::all_of(PassesOf(phase), &Pass::holds_for_other_sizes);
      });
}

std::string NamesOfLoadPasses() {
  std::string names;
  for (const Phase phase : {Phase::kLower, Phase::kSimplify}) {
    for (const Pass& pass : PassesOf(phase)) names += pass.name + "\n";
  }
  return names;
}

std::vector<Pass> AllPasses() {
  PassRegistry& registry = ThePassRegistry();
  const Lock lock(registry.mutex);
  std::vector<Pass> passes = registry.passes;
  std::ranges::stable_sort(passes, {}, &Pass::phase);
  return passes;
}

OnlyPasses::OnlyPasses(const PassNames& names) : outer_(std::exchange(only_passes, &names)) {}

OnlyPasses::~OnlyPasses() { only_passes = outer_; }

}  // namespace internal
}  // namespace aliquot
