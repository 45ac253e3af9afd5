#include "runtime/model/plan_cache.h"

#include <algorithm>

#include <absl/hash/hash.h>
#include <absl/strings/str_join.h>

#include "runtime/compile/specialize.h"
#include "runtime/execute/step.h"
#include "runtime/model/resident.h"

namespace aliquot::internal {
namespace {

constexpr size_t kLargePlanBytes = size_t{256} << 10;  // Making one takes several times as much.

size_t HashOfForms(std::span<const FeedForm> forms) {
  size_t hash = 0;
  for (const auto& [type, contents] : forms) {
    if (!type) continue;
    hash = absl::HashOf(
        hash, absl::MakeConstSpan(type->shape),
        std::string_view(reinterpret_cast<const char*>(contents.raw()), contents.bytes()));
  }
  return hash;
}

// A plan outlives the step whose tensors those may be.
absl::StatusOr<std::vector<FeedForm>> CopyOf(std::span<const FeedForm> forms) {
  std::vector<FeedForm> copies(forms.begin(), forms.end());
  for (FeedForm& form : copies) {
    ALIQUOT_ASSIGN_OR_RETURN(form.contents, form.contents.Clone());
  }
  return copies;
}

template <typename T>
bool IsIdle(const std::shared_ptr<T>& entry) {
  if (entry.use_count() > 1) return false;
  // Dropping a copy orders what follows after the last step's reads, as use_count does not.
  std::shared_ptr<T>(entry).reset();
  return true;
}

}  // namespace

struct PlanCache::Entry {
  const Program& program() const { return *plan.program; }

  std::vector<FeedForm> forms;
  Specialization plan;
  bool can_run = true;  // Not after a resize has failed.
  bool was_resized = false;
  int64_t last_use = 0;
};

// The search for one plan.
struct PlanCache::Job {
  bool IsSettled() const { return body != nullptr && !body->inputs; }

  Key key() const {
    const ModelOptions& options = *context.options;
    const int goal = IsSettled() ? 0 : is_least ? 2 : static_cast<int>(options.prefer);
    std::string variant(body != nullptr ? body->variant : "");
    if (context.only_passes != nullptr)
      variant += " with " + absl::StrJoin(*context.only_passes, " ");
    return {&request.graph, std::move(variant),
            goal << 3 | options.alias << 2 | options.forward << 1 | int{options.plan}};
  }

  ModelOptions PlanningOptions() const {
    ModelOptions options = *context.options;
    options.memory_limit = is_least ? 0 : arena_limit;
    if (is_least) options.prefer = Prefer::kMemory;
    return options;
  }

  Context PlanningContext(const ModelOptions& options) const {
    Context planning = context;
    planning.options = &options;
    planning.plans_least = is_least;
    return planning;
  }

  // What the room leaves for an arena, beside a plan and outputs like these.
  void LimitArena(const Program& like) {
    const Room& room = request.room;
    const size_t tensors = std::min(room.step, room.total - std::min(room.total, like.plan_bytes));
    arena_limit = tensors - std::min(tensors, room.TensorBytesOf(like) - like.arena_bytes);
  }

  const PlanRequest& request;
  std::span<const FeedForm> forms;
  const Context& context;
  const Body* body = nullptr;
  bool is_least = context.plans_least;
  std::optional<size_t> arena_limit;
  bool has_worked = false;  // Whether it made or resized a plan.
};

PlanCache::Shelf& PlanCache::ShelfOf(const Job& job) {
  Shelf& shelf = shelves_[job.key()];
  if (job.body != nullptr && !shelf.body) shelf.body = job.body->graph;
  return shelf;
}

void PlanCache::Bind(const Graph& graph, size_t input) {
  const Lock lock(mutex_);
  bound_.try_emplace(&graph, graph.inputs.size()).first->second[input] = true;
}

absl::StatusOr<Planned> PlanCache::For(const PlanRequest& request,
                                       std::span<const Tensor* const> feeds,
                                       const Context& context) {
  for (double milliseconds = 0;;) {
    absl::InlinedVector<FeedForm, 8> forms(feeds.size());
    std::vector<bool>* bound = nullptr;
    {
      const Lock lock(mutex_);
      bound = &bound_.try_emplace(&request.graph, feeds.size()).first->second;
      for (size_t i = 0; i < feeds.size(); ++i) {
        if (feeds[i] != nullptr) forms[i] = FormOf(*feeds[i], (*bound)[i]);
      }
    }
    ALIQUOT_ASSIGN_OR_RETURN(Planned planned, For(request, forms, context));
    planned.milliseconds = milliseconds += planned.milliseconds;
    const auto is_loose = [&](size_t input) { return !forms[input].contents; };
    const std::vector<size_t>& awaited = planned.program->awaited_inputs;
    if (std::ranges::none_of(awaited, is_loose)) return planned;
    // Each round binds another input, and then plans as if for the first time.
    std::vector<Shelf> dropped;  // After the lock.
    const Lock lock(mutex_);
    for (const size_t input : awaited) (*bound)[input] = true;
    for (auto each = shelves_.lower_bound({&request.graph, "", 0});
         each != shelves_.end() && std::get<0>(each->first) == &request.graph; ++each) {
      for (const EntryPointer& entry : each->second.entries) bytes_ -= entry->plan.bytes;
      dropped.push_back(std::exchange(each->second, {}));
    }
  }
}

absl::StatusOr<Planned> PlanCache::For(const PlanRequest& request, std::span<const FeedForm> forms,
                                       const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  Job job{request, forms, context};
  const absl::StatusOr<EntryPointer> entry = Catching([&] { return Fit(job); });
  if (job.has_worked) Sweep(options_.max_cache_bytes, /*keeps_newest=*/true);
  ALIQUOT_RETURN_IF_ERROR(entry.status());
  const Program& program = (*entry)->program();
  if (job.has_worked && options_.total_memory_limit && program.plan_bytes >= kLargePlanBytes) {
    ReleaseHoles();  // Before the step takes its arena.
  }
  return Planned{{*entry, &program},
                 job.has_worked ? MillisecondsSince(start) : 0,
                 request.may_stage && program.awaits_values,
                 job.is_least};
}

absl::StatusOr<std::shared_ptr<const Program>> PlanCache::PlanBody(const Body& body,
                                                                   const Context& context) {
  if (body.inputs && body.inputs->size() != body.graph->inputs.size()) {
    return Invalid("its body has ", body.graph->inputs.size(), " inputs, but is given ",
                   body.inputs->size());
  }
  const PlanRequest request{*body.graph, body.room};
  Job job{request, body.inputs.value_or(std::span<const FeedForm>()), context, &body};
  ALIQUOT_ASSIGN_OR_RETURN(const EntryPointer entry, Fit(job));
  // A sweep goes over all plans, so it waits until they have grown by a good share.
  if (bytes_ > std::max(options_.max_cache_bytes, swept_bytes_ + swept_bytes_ / 4)) {
    Sweep(options_.max_cache_bytes, /*keeps_newest=*/true);
  }
  return std::shared_ptr<const Program>(entry, &entry->program());
}

absl::StatusOr<std::vector<Tensor>> PlanCache::Evaluate(const Graph& graph, const Node& node,
                                                        const Context& context) {
  return Step::Evaluate(graph, node, context);
}

absl::StatusOr<PlanCache::EntryPointer> PlanCache::Fit(Job& job) {
  const Room& room = job.request.room;
  if (!room.is_limited() || job.is_least) return FindOrMake(job);
  job.is_least = true;
  EntryPointer entry = Find(job);
  if (entry && (entry->program().is_open || room.Holds(entry->program()))) return entry;

  job.is_least = false;
  job.LimitArena({});
  ALIQUOT_ASSIGN_OR_RETURN(entry, FindOrMake(job));
  if (job.request.may_stage && entry->program().awaits_values) return entry;
  // Only running an open program tells what it needs, so it is left all the room that there is.
  if (!entry->program().is_open) {
    if (room.Holds(entry->program())) return entry;
    job.LimitArena(entry->program());
    entry.reset();
    ALIQUOT_ASSIGN_OR_RETURN(entry, Make(job, {}));
    if (room.Holds(entry->program())) return entry;
  }
  entry.reset();
  job.is_least = true;
  return FindOrMake(job);
}

PlanCache::EntryPointer PlanCache::Find(const Job& job) {
  const Lock lock(mutex_);
  std::vector<EntryPointer>& entries = ShelfOf(job).entries;
  const auto found = std::ranges::find_if(entries, [&](const EntryPointer& entry) {
    return entry->can_run && std::ranges::equal(entry->forms, job.forms);
  });
  if (found == entries.end()) return nullptr;
  std::rotate(entries.begin(), found, found + 1);
  entries.front()->last_use = ++uses_;
  return entries.front();
}

absl::StatusOr<PlanCache::EntryPointer> PlanCache::FindOrMake(Job& job) {
  if (EntryPointer entry = Find(job)) return entry;
  if (job.is_least || job.IsSettled()) return Make(job, {.may_vary = false});
  std::vector<EntryPointer> donors;
  const PlanChoice choice = Choose(job, donors);
  EntryPointer resized;
  for (EntryPointer& donor : donors) {
    resized ? Shelve(job, std::move(donor))
            : void(resized = Resize(job, std::move(donor), choice.allowance));
  }
  if (!resized) return Make(job, choice);
  Shelve(job, resized);
  return resized;
}

// Takes the donors off their shelf.
PlanChoice PlanCache::Choose(const Job& job, std::vector<EntryPointer>& donors) {
  const Lock lock(mutex_);
  Shelf& shelf = ShelfOf(job);
  PlanQuestion question{.forms = job.forms,
                        .history = shelf.history,
                        .came_back = std::erase(shelf.displaced, HashOfForms(job.forms)) > 0 &&
                                     std::ssize(shelf.entries) < options_.max_cached_plans &&
                                     bytes_ <= options_.max_cache_bytes / 2,
                        .is_body = job.body != nullptr,
                        .prefer = job.context.options->prefer,
                        .arena_limit = job.arena_limit,
                        .arena_in_hand = job.request.arena_in_hand};
  ++shelf.history.misses;
  std::vector<EntryPointer*> resizable;
  for (EntryPointer& entry : shelf.entries) {
    if (!entry->plan.resizer || !IsIdle(entry)) continue;
    resizable.push_back(&entry);
    question.resizable.emplace_back(entry->forms);
  }
  PlanChoice choice = ChoosePlan(question);
  for (const size_t index : choice.donors) {
    bytes_ -= donors.emplace_back(std::move(*resizable[index]))->plan.bytes;
  }
  std::erase(shelf.entries, nullptr);
  return choice;
}

// Null if it fails. A donor that has served other shapes before, or is only too small, then stays.
PlanCache::EntryPointer PlanCache::Resize(Job& job, EntryPointer donor,
                                          const Allowance& allowance) {
  job.has_worked = true;
  if (donor->can_run) {
    const Lock lock(mutex_);
    std::deque<size_t>& displaced = ShelfOf(job).displaced;
    displaced.push_front(HashOfForms(donor->forms));
    if (std::ssize(displaced) > options_.max_cached_plans) displaced.pop_back();
  }
  absl::StatusOr<std::vector<FeedForm>> forms = CopyOf(job.forms);
  if (!forms.ok()) return nullptr;
  const ModelOptions options = job.PlanningOptions();
  const Resizer::Outcome outcome =
      donor->plan.resizer->Resize(*forms, job.PlanningContext(options), allowance);
  donor->can_run = outcome == Resizer::Outcome::kResized;
  if (!donor->can_run) {
    if (donor->was_resized || outcome == Resizer::Outcome::kTooLarge) Shelve(job, std::move(donor));
    return nullptr;
  }
  donor->was_resized = true;
  donor->forms = *std::move(forms);
  SumUp(donor->plan);
  return donor;
}

absl::StatusOr<PlanCache::EntryPointer> PlanCache::Make(Job& job, const PlanChoice& choice) {
  job.has_worked = true;
  const ModelOptions options = job.PlanningOptions();
  const Context context = job.PlanningContext(options);
  std::optional<Graph> edited;
  if (job.body != nullptr && job.body->edit) job.body->edit(edited.emplace(job.request.graph));
  const Graph& source = edited ? *edited : job.request.graph;
  auto entry = std::make_shared<Entry>();
  ALIQUOT_ASSIGN_OR_RETURN(entry->forms, CopyOf(job.forms));
  ALIQUOT_ASSIGN_OR_RETURN(entry->plan, job.IsSettled()
                                            ? CompileAsItIs(source, context)
                                            : Specialize(source, entry->forms, context,
                                                         choice.allowance, choice.may_vary));
  if (job.body == nullptr) entry->plan.program->source = &source;
  SumUp(entry->plan);
  if (entry->plan.sought_cuts) {
    const Lock lock(mutex_);
    ShelfOf(job).history.cut_arena = entry->program().arena_bytes;
  }
  Shelve(job, entry);
  return entry;
}

void PlanCache::Shelve(const Job& job, EntryPointer entry) {
  EntryPointer dropped;  // After the lock.
  const Lock lock(mutex_);
  std::vector<EntryPointer>& entries = ShelfOf(job).entries;
  entry->last_use = ++uses_;
  bytes_ += entry->plan.bytes;
  entries.insert(entries.begin(), std::move(entry));
  if (std::ssize(entries) <= options_.max_cached_plans) return;
  const auto oldest = std::find_if(entries.rbegin(), entries.rend() - 1, IsIdle<Entry>);
  if (oldest == entries.rend() - 1) return;
  dropped = std::move(*oldest);
  bytes_ -= dropped->plan.bytes;
  std::erase(entries, nullptr);
}

// A plan that goes may leave its bodies idle, or without a graph, so this takes several rounds.
void PlanCache::Sweep(size_t bytes, bool keeps_newest) {
  for (bool has_dropped = true; has_dropped;) {
    std::vector<EntryPointer> dropped;  // After the lock.
    const Lock lock(mutex_);
    std::vector<std::pair<int64_t, EntryPointer*>> idle;
    for (auto& [key, shelf] : shelves_) {
      const bool is_orphan = shelf.body && shelf.body->expired();
      for (EntryPointer& entry : shelf.entries) {
        const bool stays = keeps_newest && !shelf.body && &entry == shelf.entries.data();
        if (!stays && IsIdle(entry)) idle.emplace_back(is_orphan ? 0 : entry->last_use, &entry);
      }
    }
    std::ranges::sort(idle);
    for (const auto& [last_use, entry] : idle) {
      if (last_use > 0 && bytes_ <= bytes) break;
      bytes_ -= dropped.emplace_back(std::move(*entry))->plan.bytes;
    }
    for (auto each = shelves_.begin(); each != shelves_.end();) {
      Shelf& shelf = each->second;
      std::erase(shelf.entries, nullptr);
      const bool is_spent = shelf.entries.empty() && shelf.body && shelf.body->expired();
      each = is_spent ? shelves_.erase(each) : std::next(each);
    }
    swept_bytes_ = bytes_.load();
    has_dropped = !dropped.empty();
  }
}

void PlanCache::Trim() {
  Shrink(0);
  const Lock lock(mutex_);
  for (auto& [key, shelf] : shelves_) {
    shelf.history = {};
    shelf.displaced.clear();
  }
}

}  // namespace aliquot::internal
