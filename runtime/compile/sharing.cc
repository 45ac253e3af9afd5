// A dry run of the step, on cells in place of buffers. Each decision is greedy and final, which
// keeps the walk linear: a view or a forward costs nothing, so it is taken whenever it is safe, and
// a join is tried when its node is reached. No address is chosen here. A join only ties its parts'
// groups together at fixed distances, and so reaches back to where each part was first allocated,
// however many views and forwards ago. The planner then places the groups.
#include "runtime/compile/sharing.h"

#include <algorithm>

#include "runtime/graph/prepare.h"

namespace aliquot::internal {
namespace {

// A window that slides over many joins would otherwise tie together far more than is ever live.
constexpr int64_t kMaxExtentPerLargestCell = 2;

class Decider {
 public:
  Decider(const Graph& graph, bool alias, bool forward)
      : graph_(graph),
        alias_(alias),
        forward_(forward),
        last_use_(graph.values.size(), -1),
        cell_of_(graph.values.size()) {}

  Sharing Run(std::span<Instruction* const> instructions, std::vector<Operand>& outputs) && {
    const int end = static_cast<int>(instructions.size());
    for (int time = 0; time < end; ++time) {
      for (const Operand& input : instructions[time]->inputs) {
        if (input.value != kNoValue) last_use_[input.value] = time;
      }
    }
    for (const Operand& output : outputs) last_use_[output.value] = end;
    for (time_ = 0; time_ < end; ++time_) Visit(*instructions[time_]);
    BindOutputs(outputs);
    CountLiveBytes(end);
    sharing_.cell_of.assign(cell_of_.begin(), cell_of_.end());
    return std::move(sharing_);
  }

 private:
  Cell* CellOf(const Operand& operand) const {
    return operand.value == kNoValue ? nullptr : cell_of_[operand.value];
  }
  const TensorType& TypeOf(const Operand& operand) const {
    return *graph_.values[operand.value].type;
  }

  Cell* AddCell(CellGroup* group, int64_t begin, size_t bytes, DType dtype, bool allocated) {
    return touched_.emplace_back(
        sharing_.cells.Add(group, begin, static_cast<int64_t>(bytes), dtype, time_, allocated));
  }

  // A cell lives until the last reader of any value that it has held.
  void Assign(Result& result, Cell* cell, bool allocates = false) {
    sharing_.placements.push_back({&result.home, cell, allocates});
    if (result.value == kNoValue) return;
    cell_of_[result.value] = cell;
    cell->dies = std::max(cell->dies, last_use_[result.value]);
  }

  void Allocate(Result& result) {
    Assign(result, AddCell(nullptr, 0, result.type->bytes(), result.type->dtype, true), true);
  }

  void Visit(Instruction& instruction) {
    touched_.clear();
    reads_.clear();
    for (Operand& input : instruction.inputs) {
      input.last_use = input.value != kNoValue && last_use_[input.value] == time_;
      input.outside_plan = CellOf(input) == nullptr;
      if (input.outside_plan) continue;
      touched_.push_back(CellOf(input));
      ++reads_[CellOf(input)];
    }
    // Views come first, since they lengthen lives that a forward must not cut short.
    for (Result& result : instruction.outputs) {
      result.copied = Reason::kNone;
      result.forward_from = -1;
      if (IsMade(result) && result.view_of >= 0) View(instruction, result);
    }
    for (Result& result : instruction.outputs) {
      if (!IsMade(result) || result.view_of >= 0) continue;
      if (instruction.join_offsets) {
        Join(instruction, result);
      } else {
        ForwardOrAllocate(instruction, result);
      }
    }
    if (instruction.scratch_bytes > 0) {
      const Cell* scratch = AddCell(nullptr, 0, instruction.scratch_bytes, DType::kUint8, true);
      sharing_.placements.push_back({&instruction.scratch_home, scratch, true});
    }
    for (Cell* cell : touched_) {
      if (cell->live && cell->dies == time_) Cells::End(*cell);
    }
  }

  static bool IsMade(const Result& result) {
    return result.type && result.type->bytes() > 0 && !result.constant;
  }

  // A view of the whole is the same cell, as at run time it is the same buffer. Part of one is a
  // cell of its own, so that the rest can die before it.
  void View(const Instruction& instruction, Result& result) {
    if (!alias_) {
      result.copied = Reason::kSwitchedOff;
      return Allocate(result);
    }
    Cell* source = CellOf(instruction.inputs[result.view_of]);
    if (source == nullptr) return;  // Read-only, like its source.
    const size_t bytes = result.type->bytes();
    const int64_t begin = source->begin() + static_cast<int64_t>(result.view_offset);
    Assign(result, std::cmp_equal(bytes, source->bytes())
                       ? source
                       : AddCell(source->group, begin, bytes, source->dtype, false));
  }

  // Foretells the executor's test: no other handle on the buffer, and no live view of its bytes.
  Reason WhyNotForward(const Operand& input, const Result& result) const {
    if (!forward_) return Reason::kSwitchedOff;
    const Reason types = WhyTypesCannotForward(TypeOf(input), *result.type);
    if (types != Reason::kNone) return types;
    const Cell* cell = CellOf(input);
    if (cell == nullptr) return Reason::kReadOnly;
    if (cell->dies > time_) return Reason::kReadLater;
    if (reads_.at(cell) > 1) return Reason::kGivenTwice;
    const bool overlapped = cell->group->now.Overlaps(cell->begin(), cell->end(), &cell->now);
    return overlapped ? Reason::kOverlapsLiveView : Reason::kNone;
  }

  void ForwardOrAllocate(const Instruction& instruction, Result& result) {
    for (Refusal& refusal : result.refusals) {
      refusal.reason = result.forward_from >= 0
                           ? Reason::kNotPlanned
                           : WhyNotForward(instruction.inputs[refusal.input], result);
      if (refusal.reason == Reason::kNone) result.forward_from = refusal.input;
    }
    if (result.forward_from < 0) return Allocate(result);
    Cell* cell = CellOf(instruction.inputs[result.forward_from]);
    ++reads_[cell];  // No other output may take it.
    Assign(result, cell);
  }

  // A part that stays where it is, from which the join's place follows.
  struct FixedPart {
    const Cell* cell = nullptr;
    int64_t offset = 0;
    int64_t base() const { return cell->begin() - offset; }
  };

  // Merges the parts' groups so that as many as can lie at their offsets, and gives the others a
  // reason. A part that shares its group with other ranges, such as a prefix of an earlier join,
  // brings them all along. That makes a DenseNet's joins free, but can leave no room for the rest
  // of this join, so such parts are tried only if `all`.
  FixedPart Arrange(Instruction& instruction, bool all) {
    FixedPart fixed;
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      Operand& part = instruction.inputs[i];
      const auto offset = static_cast<int64_t>((*instruction.join_offsets)[i]);
      const Cell* cell = CellOf(part);
      part.copied = Reason::kNone;
      if (TypeOf(part).bytes() == 0) continue;
      if (cell == nullptr) {
        part.copied = Reason::kReadOnly;
      } else if (fixed.cell != nullptr && cell->group == fixed.cell->group) {
        if (cell->begin() != fixed.base() + offset) part.copied = Reason::kPlacedElsewhere;
      } else if (!all && cell->bytes() != cell->group->end - cell->group->begin) {
        part.copied = Reason::kPlacedElsewhere;
      } else if (fixed.cell == nullptr) {
        fixed = {cell, offset};
      } else if (!sharing_.cells.Merge(*fixed.cell, *cell, offset - fixed.offset)) {
        part.copied = Reason::kRangeTaken;
      }
    }
    return fixed;
  }

  // Whether the rest of the joined range, for padding and for copied parts, is free.
  bool HasRoom(const Instruction& instruction, FixedPart fixed, int64_t bytes) const {
    const CellGroup& group = *fixed.cell->group;
    const int64_t base = fixed.base();
    const int64_t extent = std::max(group.end, base + bytes) - std::min(group.begin, base);
    if (extent > kMaxExtentPerLargestCell * std::max(group.largest_cell, bytes)) return false;
    const auto is_free = [&](int64_t begin, int64_t end) {
      return begin == end || !group.now.Overlaps(begin, end);
    };
    int64_t covered = base;
    for (const Operand& part : instruction.inputs) {
      const Cell* cell = CellOf(part);
      if (cell == nullptr || part.copied != Reason::kNone) continue;
      if (!is_free(covered, cell->begin())) return false;
      covered = cell->end();
    }
    return is_free(covered, base + bytes);
  }

  // The second attempt needs no test for room: it takes only parts that fill their groups, and
  // those have no neighbours to be in the way.
  void Join(Instruction& instruction, Result& result) {
    const size_t bytes = result.type->bytes();
    const DType dtype = result.type->dtype;
    FixedPart fixed;
    if (alias_) {
      fixed = Arrange(instruction, /*all=*/true);
      if (fixed.cell != nullptr && !HasRoom(instruction, fixed, static_cast<int64_t>(bytes))) {
        sharing_.cells.RollBack();
        fixed = Arrange(instruction, /*all=*/false);
      }
      sharing_.cells.Commit();
    } else {
      for (Operand& part : instruction.inputs) part.copied = Reason::kSwitchedOff;
    }
    if (fixed.cell == nullptr) {
      result.copied = alias_ ? Reason::kPlacedElsewhere : Reason::kSwitchedOff;
      return Allocate(result);
    }
    CellGroup* group = fixed.cell->group;
    for (size_t i = 0; i < instruction.inputs.size(); ++i) {
      Operand& part = instruction.inputs[i];
      if (part.copied == Reason::kNone) continue;
      const int64_t begin = fixed.base() + static_cast<int64_t>((*instruction.join_offsets)[i]);
      sharing_.placements.push_back(
          {&part.copy_home, AddCell(group, begin, TypeOf(part).bytes(), dtype, true), true});
    }
    // As at run time, a join gets a buffer of its own even if one part fills it.
    Assign(result, AddCell(group, fixed.base(), bytes, dtype, false));
  }

  // An output outlives the arena, so its group is given storage of its own, from the first cell
  // on. It must fill the group, or the caller would hold bytes that it cannot see.
  void BindOutputs(std::vector<Operand>& outputs) {
    for (int index = 0; index < std::ssize(outputs); ++index) {
      Operand& output = outputs[index];
      const Cell* cell = CellOf(output);
      if (!graph_.values[output.value].type) {
        output.copied = Reason::kShapeUnknown;
      } else if (cell == nullptr) {
        output.copied = Reason::kReadOnly;
      } else if (cell->bytes() != cell->group->end - cell->group->begin) {
        output.copied = Reason::kPartOfLarger;
      } else {
        const bool first = sharing_.output_of.emplace(cell->group, index).second;
        output.copied = first ? Reason::kNone : Reason::kRepeatedOutput;
      }
    }
  }

  // A running sum of what each cell alone claims and releases, so that views count once.
  void CountLiveBytes(int end) {
    std::vector<int64_t>& live = sharing_.live_bytes;
    live.assign(end + 2, 0);
    for (const Cell& cell : sharing_.cells.cells()) {
      if (sharing_.output_of.contains(cell.group)) continue;
      live[cell.born] += cell.claimed_bytes;
      live[cell.dies + 1] -= cell.released_bytes;
    }
    live.resize(end);
    for (int time = 1; time < end; ++time) live[time] += live[time - 1];
  }

  const Graph& graph_;
  const bool alias_;
  const bool forward_;
  std::vector<int> last_use_;
  std::vector<Cell*> cell_of_;
  Sharing sharing_;

  // Of the instruction in hand.
  int time_ = 0;
  std::vector<Cell*> touched_;
  absl::flat_hash_map<const Cell*, int> reads_;
};

}  // namespace

Sharing DecideSharing(const Graph& graph, std::span<Instruction* const> instructions,
                      std::vector<Operand>& outputs, bool alias, bool forward) {
  return Decider(graph, alias, forward).Run(instructions, outputs);
}

}  // namespace aliquot::internal
