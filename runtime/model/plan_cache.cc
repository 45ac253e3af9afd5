#include "runtime/model/plan_cache.h"

#include <algorithm>
#include <mutex>

#include <absl/hash/hash.h>

#include "runtime/compile/specialize.h"
#include "runtime/execute/body.h"
#include "runtime/execute/step.h"

namespace aliquot::internal {
namespace {

// Code that no plan holds helps only if its size comes again, so it gets a small part of the cache.
constexpr size_t kIdleCodeDivisor = 4;

// A plan with cuts cannot be resized. So once shapes keep changing, cuts must save more than this.
// Otherwise they take about as long to choose as the step takes to run, and their plans fill the
// cache with what they saved.
constexpr int64_t kShapesPlannedInFull = 3;
constexpr size_t kLeastSavingBytes = size_t{8} << 20;
// No cut of this costs next to nothing, or saves as much as another plan takes.
constexpr size_t kTinyArenaBytes = size_t{256} << 10;

// `cut_arena` is that of the last plan for which cuts were sought.
Allowance AllowanceFor(const Graph& graph, std::span<const FeedForm> forms, int64_t misses,
                       size_t cut_arena, size_t arena_in_hand, const ModelOptions& options) {
  if (misses == 0) return {};
  const bool keeps_changing = misses >= kShapesPlannedInFull;
  const bool for_speed = options.prefer == Prefer::kSpeed;
  size_t bytes = arena_in_hand;
  if (keeps_changing || for_speed) bytes = std::max(bytes, kTinyArenaBytes);
  // What no cut helps is not tried again at every step as it grows.
  if (keeps_changing) bytes = std::max(bytes, cut_arena + cut_arena / 4);
  if (keeps_changing && for_speed) {
    size_t fed = 0;
    for (size_t i = 0; i < forms.size(); ++i) {
      if (forms[i].shape) fed += ByteSize(graph.inputs[i].dtype, *forms[i].shape).value_or(0);
    }
    bytes = std::max({bytes, cut_arena + kLeastSavingBytes, fed / 2});
  }
  if (!options.memory_limit) return {bytes, bytes};
  bytes = std::min(bytes, *options.memory_limit);
  // Under a limit, speed takes only the cuts that it must.
  return {for_speed ? *options.memory_limit : bytes, bytes};
}

// Whether they have the same contents, and sizes of 0 and 1 in the same places.
bool DifferOnlyInSizes(std::span<const FeedForm> some, std::span<const FeedForm> others) {
  const auto kind = [](int64_t size) { return std::min<int64_t>(size, 2); };
  return std::ranges::equal(some, others, [&](const FeedForm& a, const FeedForm& b) {
    return HaveSameContents(a.contents, b.contents) &&
           (a.shape && b.shape ? std::ranges::equal(*a.shape, *b.shape, {}, kind, kind)
                               : a.shape == b.shape);
  });
}

size_t HashOfForms(std::span<const FeedForm> forms) {
  size_t hash = 0;
  for (const auto& [shape, contents] : forms) {
    if (!shape) continue;
    hash = absl::HashOf(
        hash, absl::MakeConstSpan(*shape),
        std::string_view(reinterpret_cast<const char*>(contents.raw()), contents.bytes()));
  }
  return hash;
}

}  // namespace

struct PlanCache::Entry {
  Planned ToPlanned(const std::shared_ptr<Entry>& self, double milliseconds) const {
    return {{self, plan.program.get()}, milliseconds, !plan.open_ends.values.empty()};
  }

  const Graph* graph = nullptr;
  std::optional<std::vector<FeedForm>> forms;  // Absent if the plan is only good for resizing.
  std::once_flag once;
  absl::Status status;
  Specialization plan;
  std::atomic<size_t> bytes = 0;  // Not 0 once there is a plan.
};

PlanCache::History& PlanCache::HistoryOf(const Graph& graph) {
  History& history = histories_[&graph];
  history.bound.resize(graph.inputs.size());
  return history;
}

void PlanCache::Bind(const Graph& graph, size_t input) {
  const Lock lock(mutex_);
  HistoryOf(graph).bound[input] = true;
}

absl::StatusOr<Planned> PlanCache::For(const Graph& graph, std::span<const Tensor* const> feeds,
                                       size_t arena_in_hand, size_t held_bytes) {
  for (double milliseconds = 0;;) {
    std::vector<FeedForm> forms(feeds.size());
    {
      const Lock lock(mutex_);
      const std::vector<bool>& bound = HistoryOf(graph).bound;
      for (size_t i = 0; i < feeds.size(); ++i) {
        if (feeds[i] != nullptr) forms[i] = FormOf(*feeds[i], bound[i]);
      }
    }
    ALIQUOT_ASSIGN_OR_RETURN(
        const std::shared_ptr<Entry> entry,
        EntryFor(graph, std::move(forms), {arena_in_hand, held_bytes}, milliseconds));
    if (entry->plan.open_ends.inputs.empty()) return entry->ToPlanned(entry, milliseconds);
    // Each round binds another input, and then plans as if for the first time.
    const Lock lock(mutex_);
    History& history = HistoryOf(graph);
    bool binds_more = false;
    for (const size_t input : entry->plan.open_ends.inputs) {
      binds_more |= !history.bound[input];
      history.bound[input] = true;
    }
    if (!binds_more) return entry->ToPlanned(entry, milliseconds);
    history.misses = 0;
    entries_.remove(entry);
  }
}

absl::StatusOr<Planned> PlanCache::For(const Graph& graph, std::vector<FeedForm> forms,
                                       size_t arena_in_hand) {
  double milliseconds = 0;
  ALIQUOT_ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry,
                           EntryFor(graph, std::move(forms), {arena_in_hand}, milliseconds));
  return entry->ToPlanned(entry, milliseconds);
}

absl::StatusOr<std::shared_ptr<PlanCache::Entry>> PlanCache::EntryFor(const Graph& graph,
                                                                      std::vector<FeedForm> forms,
                                                                      Room room,
                                                                      double& milliseconds) {
  std::shared_ptr<Entry> entry;
  {
    const Lock lock(mutex_);
    const auto found = std::ranges::find_if(
        entries_, [&](const auto& each) { return each->graph == &graph && each->forms == forms; });
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      for (FeedForm& form : forms) {
        if (!form.contents) continue;
        ALIQUOT_ASSIGN_OR_RETURN(form.contents, form.contents.Clone());
      }
      entries_.push_front(std::make_shared<Entry>());
      entries_.front()->graph = &graph;
      entries_.front()->forms = std::move(forms);
    }
    entry = entries_.front();
  }
  // Outside the lock, so that steps with other shapes go on meanwhile.
  std::call_once(entry->once, [&] {
    const auto start = std::chrono::steady_clock::now();
    const ThreadCount threads(options_.threads);
    const CodeCache::Scope scope(code_);
    const BodyOptions bodies(options_);
    bool resized = false;
    entry->status = Catching([&] { return Make(*entry, room, resized); });
    if (entry->status.ok()) {
      entry->bytes = entry->plan.bytes;
    } else {
      const Lock lock(mutex_);
      entries_.remove(entry);
    }
    if (!resized || scope.grew()) Shrink();
    milliseconds += MillisecondsSince(start);
  });
  ALIQUOT_RETURN_IF_ERROR(entry->status);
  return entry;
}

absl::Status PlanCache::Make(Entry& entry, Room room, bool& resized) {
  ModelOptions options = options_;
  if (options.memory_limit && room.held_bytes < *options.memory_limit) {
    *options.memory_limit -= room.held_bytes;
  }
  const std::vector<FeedForm>& forms = *entry.forms;
  std::shared_ptr<Entry> donor;
  Allowance allowance;
  {
    const Lock lock(mutex_);
    History& history = HistoryOf(*entry.graph);
    allowance = AllowanceFor(*entry.graph, forms, history.misses++, history.cut_arena,
                             room.arena_in_hand, options);
    donor = TakeResizable(entry);
  }
  if (donor && donor->plan.resizer) {
    const Resizer::Outcome outcome = donor->plan.resizer->Resize(forms, options, allowance);
    resized = outcome == Resizer::Outcome::kResized;
    if (resized) {
      entry.plan = std::move(donor->plan);
      return absl::OkStatus();
    }
    if (outcome == Resizer::Outcome::kTooLarge) {
      donor->forms.reset();
      const Lock lock(mutex_);
      entries_.insert(entries_.empty() ? entries_.end() : std::next(entries_.begin()), donor);
    }
  }
  donor.reset();
  absl::StatusOr<Specialization> plan = Specialize(*entry.graph, forms, options, allowance);
  // A body is planned without the limit, so it takes the further cuts only if all are asked for.
  const auto has_bodies = [](const Node& node) { return !node.bodies.empty(); };
  if (absl::IsResourceExhausted(plan.status()) && options.prefer == Prefer::kSpeed &&
      std::ranges::any_of(entry.graph->nodes, has_bodies)) {
    options.prefer = Prefer::kMemory;
    const BodyOptions bodies(options);
    plan = Specialize(*entry.graph, forms, options, {});
  }
  ALIQUOT_ASSIGN_OR_RETURN(entry.plan, std::move(plan));
  if (entry.plan.sought_cuts) {
    const Lock lock(mutex_);
    HistoryOf(*entry.graph).cut_arena = entry.plan.program->arena_bytes;
  }
  return absl::OkStatus();
}

std::shared_ptr<PlanCache::Entry> PlanCache::TakeResizable(const Entry& wanted) {
  const auto is_sibling = [&](const auto& each) { return each->graph == wanted.graph; };
  // Shapes that come back get a plan of their own, while the cache has room for it.
  std::deque<size_t>& displaced = HistoryOf(*wanted.graph).displaced;
  if (std::erase(displaced, HashOfForms(*wanted.forms)) > 0 &&
      std::ranges::count_if(entries_, is_sibling) <= options_.max_cached_plans &&
      bytes() <= options_.max_cache_bytes / 2) {
    return nullptr;
  }
  // Failing that, one whose sizes were equal by chance, as when a cache had as many rows as heads.
  // The new plan will serve its shapes too, so it makes way.
  for (const bool must_serve : {true, false}) {
    for (auto each = entries_.begin(); each != entries_.end(); ++each) {
      if (!is_sibling(*each) || each->use_count() > 1) continue;
      // Dropping a copy orders what follows after the last step's reads, as use_count does not.
      std::shared_ptr<Entry>(*each).reset();
      const auto& forms = (*each)->forms;
      std::unique_ptr<Resizer>& resizer = (*each)->plan.resizer;
      if (!resizer || !(must_serve ? resizer->MayServe(*wanted.forms)
                                   : forms && DifferOnlyInSizes(*forms, *wanted.forms))) {
        continue;
      }
      if (!must_serve) resizer.reset();
      std::shared_ptr<Entry> taken = std::move(*each);
      entries_.erase(each);
      if (taken->forms) displaced.push_front(HashOfForms(*taken->forms));
      if (std::ssize(displaced) > options_.max_cached_plans) displaced.pop_back();
      return taken;
    }
  }
  return nullptr;
}

void PlanCache::Shrink() {
  const size_t bound = options_.max_cache_bytes;
  for (;;) {
    std::shared_ptr<Entry> dropped;  // After the lock.
    const Lock lock(mutex_);
    size_t bytes = 0;
    std::map<const Graph*, int> counts;
    auto oldest = entries_.end(), surplus = entries_.end();
    for (auto each = entries_.begin(); each != entries_.end(); ++each) {
      bytes += (*each)->bytes;
      const int count = ++counts[(*each)->graph];
      if (count > 1) oldest = each;
      if (count > options_.max_cached_plans) surplus = each;
    }
    plan_bytes_ = bytes;
    code_.Shrink(bound / kIdleCodeDivisor, bound - std::min(bound, bytes));
    const auto going = bytes + code_.bytes() > bound ? oldest : surplus;
    if (going == entries_.end()) return;
    dropped = std::move(*going);
    entries_.erase(going);
  }
}

void PlanCache::Forget(const Graph& graph) {
  Entries dropped;
  const Lock lock(mutex_);
  for (auto each = entries_.begin(); each != entries_.end();) {
    const auto entry = each++;
    if ((*entry)->graph == &graph) dropped.splice(dropped.end(), entries_, entry);
  }
}

void PlanCache::Trim() {
  {
    Entries dropped;
    const Lock lock(mutex_);
    dropped.swap(entries_);
    plan_bytes_ = 0;
    for (auto& [graph, history] : histories_) history = {.bound = std::move(history.bound)};
  }
  code_.Shrink(0, 0);
}

}  // namespace aliquot::internal
