// All that a model holds, against its limits: weights, states, plans, arenas and other tensors.
#pragma once

#include <list>
#include <memory>

#include "runtime/execute/step_memory.h"
#include "runtime/model/arena_pool.h"
#include "runtime/model/plan_cache.h"

namespace aliquot::internal {

// Thread-safe.
class Ledger {
 public:
  class Claim;

  // All but the graph must outlive it.
  Ledger(const ModelOptions& options, const Graph& graph, size_t weight_bytes, PlanCache& plans,
         ArenaPool& arenas);

  // Gives, and counts, all that states hold. A state keeps it for as long as it has a tensor.
  const std::shared_ptr<Allocator>& states() const { return states_; }

 private:
  size_t LastingBytes() const {
    return weight_bytes_ + planning_bytes_ + states_->Stats().live_bytes;
  }

  const ModelOptions& options_;
  const size_t weight_bytes_;
  const size_t planning_bytes_;  // Set aside for the copies of a large graph.
  PlanCache& plans_;
  ArenaPool& arenas_;
  const std::shared_ptr<Allocator> states_;
  // These two are kept only under a total limit.
  std::list<const Claim*> waiting_ ALIQUOT_GUARDED_BY(mutex_);
  std::list<const Claim*> admitted_ ALIQUOT_GUARDED_BY(mutex_);
  ForkSafeMutex mutex_;
};

// What one call holds, from its first request to its end. Used by that call's thread.
class Ledger::Claim final : public Budget {
 public:
  // `context` must outlive it.
  Claim(Ledger& ledger, const Context& context) : ledger_(ledger), context_(context) {}
  ~Claim() override;
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  bool is_limited() const {
    return ledger_.options_.memory_limit || ledger_.options_.total_memory_limit;
  }

  // From now on, counts these bytes that a state is about to take.
  void ExpectState(size_t bytes) { state_growth_ = bytes; }
  // For a step that learns its need only as it runs. It runs alone under a total limit, and may
  // pass a limit by a little, so that Finish can tell the whole need.
  void BeOpenEnded() { is_open_ended_ = true; }
  // Returns once there is room for this much, or no other call holds any. Fails only if stopped.
  absl::Status AwaitTurn(Need need);

  Room RoomBeside(Need held) const override;
  absl::Status Require(Need need, absl::FunctionRef<std::string()> describe) override;
  // As Require, for `need` and the program's arena, which it gives. `need` then includes that.
  absl::StatusOr<StoragePin> TakeArena(const Program& program, Need& need);

  // The refusal, if a limit was ever passed.
  absl::Status Finish() const;

 private:
  // The most by which a limit was passed, and what held the tensors then.
  struct Shortage {
    size_t needed = 0;
    Need need;
    size_t state_bytes = 0;
    std::string holders;
  };

  absl::Status Check(Need need, absl::FunctionRef<std::string()> describe);
  Need AllAdmitted() const ALIQUOT_REQUIRES(ledger_.mutex_);
  size_t Post(Need need);
  void Reclaim(size_t spare_bytes);

  Ledger& ledger_;
  const Context& context_;
  size_t state_growth_ = 0;
  bool is_open_ended_ = false;
  bool is_admitted_ = false;
  bool runs_alone_ = false;  // Set before it is admitted.
  Need posted_;              // Guarded by the ledger's mutex. It includes the state's growth.
  std::optional<Shortage> past_step_limit_, past_total_limit_;
};

}  // namespace aliquot::internal
