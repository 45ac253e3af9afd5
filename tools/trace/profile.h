// What each node or line of a traced program did with memory.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "tools/trace/growth.h"
#include "tools/trace/replay.h"

namespace aliquot::tools::trace {

// What to charge memory to. A node and a line stand in for each other. The default is the line for
// what a Python program made, and otherwise the node.
enum class GroupBy : uint8_t { kDefault, kNode, kOp, kLine, kStack, kModule, kRole };

// Collects the blocks that are live at the peak, in one pass: they are those that were there at the
// latest peak, as each vanishes.
class PeakBlocks final : public Visitor {
 public:
  explicit PeakBlocks(const Replay& replay) : replay_(replay) {}

  void NewPeak() override { blocks_.clear(); }
  void Vanish(const Block& block, Change) override {
    if (block.since <= replay_.peak().tick) blocks_.push_back(block);
  }

  const std::vector<Block>& blocks() const { return blocks_; }  // Once the replay is over.

 private:
  const Replay& replay_;
  std::vector<Block> blocks_;
};

struct Owner {
  TextId name = 0;  // A node, an op, a module or a role; or else
  FrameId stack = 0;
  TextId op = 0;
  uint64_t peak_bytes = 0;  // Live at the peak of the whole.
  uint64_t peak_blocks = 0;
  Block largest_at_peak;
  uint64_t allocated_bytes = 0;
  uint64_t copied_bytes = 0;
  uint64_t forwarded_bytes = 0;
  std::optional<Growth::Rise> rise;  // In steps, or if the range has none, in allocations.
};

// The copies, or the refused forwards, of one owner and op for one reason.
struct Missed {
  size_t owner = 0;
  Reason reason = Reason::kNone;
  uint64_t count = 0;
  uint64_t bytes = 0;
  TraceEvent largest;
};

class Profile final : public Visitor {
 public:
  struct Totals {
    uint64_t allocations = 0;
    uint64_t allocated_bytes = 0;
    uint64_t copied_bytes = 0;
    uint64_t forwards = 0;
    uint64_t views = 0;  // Slices and joins.
    uint64_t peak_held_bytes = 0;
    std::optional<uint64_t> peak_resident_bytes;
    std::array<uint64_t, internal::trace::kPlaceCount> peak_bytes_by_place{};
    std::array<uint64_t, internal::trace::kRoleCount> peak_bytes_by_role{};
    std::array<uint64_t, internal::trace::kRoleCount> most_bytes_by_role{};  // At any time.
    std::map<TextId, uint64_t> peak_bytes_by_stream;
    std::map<TextId, uint64_t> peak_bytes_by_module;
    uint64_t failures = 0;
    TraceEvent last_failure;
    Levels at_last_failure;
    std::optional<uint64_t> largest_gap_at_last_failure;
  };

  Profile(Replay& replay, GroupBy group_by);

  // Runs the replay, with `others` looking on.
  absl::Status Run(std::vector<Visitor*> others = {});

  const Totals& totals() const { return totals_; }
  const std::vector<Owner>& owners() const { return owners_; }
  const std::vector<Missed>& copies() const { return copies_.rows; }
  const std::vector<Missed>& refusals() const { return refusals_.rows; }

  // Whether any block had what the grouping asks for.
  bool CanGroupBy(GroupBy group_by) const {
    return (known_ >> static_cast<int>(group_by) & 1) != 0;
  }

  // Whether growth is told by steps. One step may be a whole run that nothing divides.
  bool has_steps() const { return replay_.steps() > (CanGroupBy(GroupBy::kRole) ? 1 : 0); }

  // A stack takes a line for each call, innermost first.
  std::string NameOf(const Owner& owner) const;

 private:
  struct MissedTable {
    void Add(size_t owner, const TraceEvent& event);

    absl::flat_hash_map<std::tuple<size_t, Reason, TextId>, size_t> index;
    std::vector<Missed> rows;
  };

  void Appear(const Block& block, Change change) override;
  void Vanish(const Block& block, Change change) override;
  void Relabelled(const Block& block, const Label& before) override;
  void Measured(const ProcessMemory& memory) override;
  void Begin() override;
  void Visit(const TraceEvent& event) override;
  void Note(const Block& block);
  void NoteFailure(const TraceEvent& event);
  size_t OwnerOf(const Label& label);
  void AddOwner(size_t key, TextId name, FrameId stack, TextId op);

  Replay& replay_;
  GroupBy group_by_;
  Totals totals_;
  std::vector<uint32_t> owner_numbers_;  // By twice the text, or twice the frame plus 1. From 1.
  std::vector<Owner> owners_;
  std::vector<uint64_t> live_;  // By owner.
  std::array<TextId, internal::trace::kRoleCount> role_names_{};
  std::array<uint64_t, internal::trace::kRoleCount> live_by_role_{};
  TextId outside_name_ = 0;
  unsigned known_ = 0;  // A bit for each GroupBy.
  Growth by_step_;
  Growth by_allocation_;
  MissedTable copies_;
  MissedTable refusals_;
};

}  // namespace aliquot::tools::trace
