// What each node or line of a traced program did with memory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "tools/trace/growth.h"
#include "tools/trace/replay.h"

namespace aliquot::tools::trace {

// What to charge memory to. Where a label lacks it, the node or the line stands in.
enum class GroupBy : uint8_t { kNode, kOp, kLine, kStack };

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
  TextId name = 0;  // A node or an op; or else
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

// The copies, or the refused forwards, of one owner for one reason.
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
    std::array<uint64_t, 4> peak_bytes_by_place{};
    uint64_t failures = 0;
    TraceEvent last_failure;
    uint64_t live_at_last_failure = 0;
  };

  Profile(Replay& replay, GroupBy group_by) : replay_(replay), group_by_(group_by) {}

  // Runs the replay, with `others` looking on.
  absl::Status Run(std::vector<Visitor*> others = {});

  const Totals& totals() const { return totals_; }
  const std::vector<Owner>& owners() const { return owners_; }
  const std::vector<Missed>& copies() const { return copies_.rows; }
  const std::vector<Missed>& refusals() const { return refusals_.rows; }

  // A stack takes a line for each call, innermost first.
  std::string NameOf(const Owner& owner) const;

 private:
  struct MissedTable {
    void Add(size_t owner, const TraceEvent& event);

    absl::flat_hash_map<std::pair<size_t, Reason>, size_t> index;
    std::vector<Missed> rows;
  };

  void Appear(const Block& block, Change change) override;
  void Vanish(const Block& block, Change change) override;
  void Begin() override;
  void Visit(const TraceEvent& event) override;
  size_t OwnerOf(const Label& label);
  void AddOwner(size_t key, TextId name, FrameId stack, TextId op);

  Replay& replay_;
  GroupBy group_by_;
  Totals totals_;
  std::vector<uint32_t> owner_numbers_;  // By twice the text, or twice the frame plus 1. From 1.
  std::vector<Owner> owners_;
  std::vector<uint64_t> live_;  // By owner.
  Growth by_step_;
  Growth by_allocation_;
  MissedTable copies_;
  MissedTable refusals_;
};

}  // namespace aliquot::tools::trace
