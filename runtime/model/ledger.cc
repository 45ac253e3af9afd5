#include "runtime/model/ledger.h"

#include <algorithm>
#include <thread>

#include "aliquot/allocator/limit_allocator.h"
#include "allocator/system/byte_size.h"

namespace aliquot::internal {
namespace {

constexpr size_t kOverdraftBytes = size_t{6} << 20;
// Waiting calls poll, since a condition variable does not survive `fork`.
constexpr std::chrono::microseconds kPollTime{200};

size_t Minus(size_t a, size_t b) { return a - std::min(a, b); }

// Stages, states and the search for cuts each copy the graph, and no report counts those copies.
size_t BytesForPlanning(const Graph& graph) {
  constexpr size_t kCopies = 12;
  constexpr size_t kAllowedBytes = size_t{7} << 20;
  const size_t bytes = graph.values.size() * sizeof(Value) + graph.nodes.size() * sizeof(Node);
  return Minus(kCopies * bytes, kAllowedBytes);
}

std::string AfterSentence(const std::string& text) { return text.empty() ? "" : ". " + text; }

}  // namespace

Ledger::Ledger(const ModelOptions& options, const Graph& graph, size_t weight_bytes,
               PlanCache& plans, ArenaPool& arenas)
    : options_(options),
      weight_bytes_(weight_bytes),
      planning_bytes_(BytesForPlanning(graph)),
      plans_(plans),
      arenas_(arenas),
      states_(std::make_shared<LimitAllocator>(*options.allocator, kUnlimited)),
      mutex_({.in_child = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        waiting_.clear();
        admitted_.clear();
      }}) {}

Ledger::Claim::~Claim() {
  if (!ledger_.options_.total_memory_limit) return;
  const Lock lock(ledger_.mutex_);
  ledger_.waiting_.remove(this);
  ledger_.admitted_.remove(this);
}

Need Ledger::Claim::AllAdmitted() const {
  Need all;
  for (const Claim* claim : ledger_.admitted_) {
    all.tensors += claim->posted_.tensors;
    all.plans += claim->posted_.plans;
  }
  return all;
}

absl::Status Ledger::Claim::AwaitTurn(Need need) {
  const std::optional<size_t>& total = ledger_.options_.total_memory_limit;
  if (!total || is_admitted_) return absl::OkStatus();
  runs_alone_ = is_open_ended_;
  need.tensors += state_growth_;
  for (bool is_first_try = true;; is_first_try = false) {
    {
      const Lock lock(ledger_.mutex_);
      if (is_first_try) ledger_.waiting_.push_back(this);
      const Need others = AllAdmitted();
      const size_t all =
          ledger_.LastingBytes() + others.tensors + others.plans + need.tensors + need.plans;
      is_admitted_ = ledger_.waiting_.front() == this &&
                     (ledger_.admitted_.empty() ||
                      (all <= *total && !runs_alone_ && !ledger_.admitted_.front()->runs_alone_));
      if (is_admitted_) {
        ledger_.admitted_.splice(ledger_.admitted_.end(), ledger_.waiting_,
                                 ledger_.waiting_.begin());
        posted_ = need;
        return absl::OkStatus();
      }
    }
    ALIQUOT_RETURN_IF_ERROR(context_.CheckStop());
    std::this_thread::sleep_for(kPollTime);
  }
}

Room Ledger::Claim::RoomBeside(Need held) const {
  const ModelOptions& options = ledger_.options_;
  Room room;
  if (options.memory_limit) room.step = Minus(*options.memory_limit, held.tensors);
  if (options.total_memory_limit) {
    room.total = Minus(*options.total_memory_limit,
                       ledger_.LastingBytes() + state_growth_ + held.tensors + held.plans);
  }
  return room;
}

absl::Status Ledger::Claim::Check(Need need, absl::FunctionRef<std::string()> describe) {
  const size_t state_bytes = ledger_.states_->Stats().live_bytes + state_growth_;
  bool is_refused = false;
  const auto compare = [&](size_t needed, std::optional<size_t> limit,
                           std::optional<Shortage>& worst) {
    if (!limit || needed <= *limit) return;
    if (!worst || needed > worst->needed) worst = {needed, need, state_bytes, describe()};
    is_refused |= !is_open_ended_ || needed - *limit > kOverdraftBytes;
  };
  compare(need.tensors, ledger_.options_.memory_limit, past_step_limit_);
  compare(ledger_.weight_bytes_ + ledger_.planning_bytes_ + state_bytes + need.plans + need.tensors,
          ledger_.options_.total_memory_limit, past_total_limit_);
  return is_refused ? Finish() : absl::OkStatus();
}

// Returns what the total limit then leaves for plans and idle arenas.
size_t Ledger::Claim::Post(Need need) {
  if (!ledger_.options_.total_memory_limit) return kUnlimited;
  const Lock lock(ledger_.mutex_);
  posted_ = {need.tensors + state_growth_, need.plans};
  return Minus(*ledger_.options_.total_memory_limit,
               ledger_.LastingBytes() + AllAdmitted().tensors);
}

void Ledger::Claim::Reclaim(size_t spare_bytes) {
  if (ledger_.plans_.bytes() + ledger_.arenas_.idle_bytes() <= spare_bytes) return;
  if (ledger_.arenas_.Trim() > 0) ledger_.arenas_.allocator().Trim();
  if (ledger_.plans_.bytes() > spare_bytes) ledger_.plans_.Shrink(spare_bytes);
}

absl::Status Ledger::Claim::Require(Need need, absl::FunctionRef<std::string()> describe) {
  if (!is_limited()) return absl::OkStatus();
  ALIQUOT_RETURN_IF_ERROR(AwaitTurn(need));
  ALIQUOT_RETURN_IF_ERROR(Check(need, describe));
  Reclaim(Post(need));
  return absl::OkStatus();
}

absl::StatusOr<StoragePin> Ledger::Claim::TakeArena(const Program& program, Need& need) {
  const size_t bytes = program.arena_bytes;
  need.tensors += bytes;
  if (!is_limited()) return ledger_.arenas_.Take(bytes, kUnlimited);
  ALIQUOT_RETURN_IF_ERROR(AwaitTurn(need));
  ALIQUOT_RETURN_IF_ERROR(Check(need, [&] { return program.peak; }));
  // A larger arena that is idle serves too, unless the step may want that room for other tensors.
  size_t spare = program.is_open ? 0 : RoomBeside(need).step;
  if (const std::optional<size_t>& total = ledger_.options_.total_memory_limit) {
    const Lock lock(ledger_.mutex_);
    posted_ = {need.tensors + state_growth_, need.plans};
    spare = std::min(spare, Minus(*total, ledger_.LastingBytes() + AllAdmitted().tensors +
                                              ledger_.plans_.bytes()));
    posted_.tensors += spare;
  }
  ALIQUOT_ASSIGN_OR_RETURN(StoragePin arena, ledger_.arenas_.Take(bytes, bytes + spare));
  if (arena) need.tensors += arena->bytes() - bytes;
  Reclaim(Post(need));
  return arena;
}

absl::Status Ledger::Claim::Finish() const {
  const ModelOptions& options = ledger_.options_;
  if (past_step_limit_) {
    return absl::ResourceExhaustedError(Text(
        "the step needs at least ", past_step_limit_->needed, " bytes, past the memory limit of ",
        *options.memory_limit, AfterSentence(past_step_limit_->holders)));
  }
  if (!past_total_limit_) return absl::OkStatus();
  const auto& [needed, need, state_bytes, holders] = *past_total_limit_;
  const auto size = [](size_t bytes) { return FormatBytes(static_cast<double>(bytes)); };
  return absl::ResourceExhaustedError(
      Text("the model needs at least ", needed, " bytes, past the total memory limit of ",
           *options.total_memory_limit, ": ", size(ledger_.weight_bytes_), " for weights, ",
           state_bytes > 0 ? size(state_bytes) + " for states, " : "",
           size(ledger_.planning_bytes_ + need.plans), " for plans and ", size(need.tensors),
           " for a step", AfterSentence(holders)));
}

}  // namespace aliquot::internal
