#include "runtime/execute/plan_cache.h"

#include <algorithm>
#include <mutex>

#include "runtime/compile/compile.h"
#include "runtime/compile/phases.h"
#include "runtime/compile/plan_bytes.h"
#include "runtime/execute/body.h"
#include "runtime/execute/step.h"
#include "runtime/graph/prepare.h"

namespace aliquot::internal {
namespace {

// Code that no plan holds helps only if its size comes again, so it gets a small part of the cache.
constexpr size_t kIdleCodeDivisor = 4;

absl::StatusOr<std::unique_ptr<Program>> Specialize(Graph graph, std::span<const FeedForm> forms,
                                                    const ModelOptions& options) {
  for (size_t i = 0; i < forms.size(); ++i) {
    if (!forms[i].shape) continue;
    const GraphInput& input = graph.inputs[i];
    Value& value = graph.values[input.value];
    ALIQUOT_RETURN_IF_ERROR(
        Annotate(ByteSize(input.dtype, *forms[i].shape).status(), "the input '", value.name, "'"));
    value.type = TensorType{input.dtype, *forms[i].shape};
  }
  ALIQUOT_RETURN_IF_ERROR(Settle(graph, options.threads));
  for (const Phase phase : {Phase::kFuse, Phase::kLayout, Phase::kCut}) {
    ALIQUOT_RETURN_IF_ERROR(RunPhase(phase, graph, options));
  }
  return Compile(std::move(graph), options);
}

}  // namespace

struct PlanCache::Entry {
  const Graph* graph = nullptr;
  std::vector<FeedForm> forms;
  std::once_flag made;
  absl::StatusOr<std::unique_ptr<Program>> program;
  std::atomic<size_t> bytes = 0;
};

absl::StatusOr<Planned> PlanCache::For(const Graph& graph, std::span<const Tensor* const> feeds,
                                       size_t arena_in_hand) {
  std::vector<FeedForm> forms(feeds.size());
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (feeds[i] != nullptr) forms[i].shape = feeds[i]->shape();
  }
  return For(graph, std::move(forms), arena_in_hand);
}

absl::StatusOr<Planned> PlanCache::For(const Graph& graph, std::vector<FeedForm> forms,
                                       size_t /*arena_in_hand*/) {
  std::shared_ptr<Entry> entry;
  {
    const Lock lock(mutex_);
    const auto found = std::ranges::find_if(
        entries_, [&](const auto& each) { return each->graph == &graph && each->forms == forms; });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      entries_.push_front(std::make_shared<Entry>());
      entries_.front()->graph = &graph;
      entries_.front()->forms = std::move(forms);
    }
    entry = entries_.front();
  }
  // Outside the lock, so that steps with other shapes go on meanwhile.
  double milliseconds = 0;
  std::call_once(entry->made, [&] {
    const auto start = std::chrono::steady_clock::now();
    const ThreadCount threads(options_.threads);
    const CodeCache::Scope scope(code_);
    const BodyOptions bodies(options_);
    entry->program = Catching([&] { return Specialize(graph, entry->forms, options_); });
    if (entry->program.ok()) {
      PlanBytes bytes(graph);
      bytes.Add(**entry->program);
      entry->bytes = bytes.total();
    } else {
      const Lock lock(mutex_);
      entries_.remove(entry);
    }
    Shrink();
    milliseconds = MillisecondsSince(start);
  });
  if (!entry->program.ok()) return entry->program.status();
  return Planned{{entry, entry->program->get()}, milliseconds};
}

void PlanCache::Shrink() {
  const size_t bound = options_.max_cache_bytes;
  for (;;) {
    std::shared_ptr<Entry> dropped;  // After the lock.
    const Lock lock(mutex_);
    size_t bytes = 0;
    for (const auto& entry : entries_) bytes += entry->bytes;
    plan_bytes_ = bytes;
    code_.Shrink(bound / kIdleCodeDivisor, bound - std::min(bound, bytes));
    const bool fits =
        std::ssize(entries_) <= options_.max_cached_plans && bytes + code_.bytes() <= bound;
    if (fits || entries_.size() <= 1) return;
    dropped = std::move(entries_.back());
    entries_.pop_back();
  }
}

void PlanCache::Trim() {
  {
    std::list<std::shared_ptr<Entry>> dropped;
    const Lock lock(mutex_);
    dropped.swap(entries_);
    plan_bytes_ = 0;
  }
  code_.Shrink(0, 0);
}

}  // namespace aliquot::internal
