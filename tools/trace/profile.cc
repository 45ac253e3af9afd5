#include "tools/trace/profile.h"

#include <algorithm>

#include "aliquot/allocator/status.h"

namespace aliquot::tools::trace {
namespace {

// Without steps, one iteration cannot be told from the next, so more evidence is asked for.
constexpr int kLeastRisesWithSteps = 2;
constexpr int kLeastRisesWithoutSteps = 4;

// Finding the largest gap takes a pass over all the blocks.
constexpr uint64_t kMaxFailuresExamined = 100;

}  // namespace

Profile::Profile(Replay& replay, GroupBy group_by) : replay_(replay), group_by_(group_by) {
  outside_name_ = replay.names().AddText("(not made by a line of Python)");
  for (size_t role = 0; role < role_names_.size(); ++role) {
    role_names_[role] = replay.names().AddText(std::string(trace::NameOf(static_cast<Role>(role))));
  }
}

absl::Status Profile::Run(std::vector<Visitor*> others) {
  PeakBlocks peak(replay_);
  others.insert(others.end(), {this, &peak});
  ALIQUOT_RETURN_IF_ERROR(replay_.Run(std::move(others)));
  for (const Block& block : peak.blocks()) {
    Owner& owner = owners_[OwnerOf(block.label)];
    owner.peak_bytes += block.bytes;
    ++owner.peak_blocks;
    if (block.bytes > owner.largest_at_peak.bytes) owner.largest_at_peak = block;
    totals_.peak_bytes_by_place[static_cast<int>(block.place)] += block.bytes;
    totals_.peak_bytes_by_role[static_cast<int>(block.label.role)] += block.bytes;
    if (block.label.module != 0) totals_.peak_bytes_by_module[block.label.module] += block.bytes;
    totals_.peak_bytes_by_stream[block.label.stream] += block.bytes;
  }
  for (size_t i = 0; i < owners_.size(); ++i) {
    owners_[i].rise = has_steps() ? by_step_.RiseOf(i, kLeastRisesWithSteps)
                                  : by_allocation_.RiseOf(i, kLeastRisesWithoutSteps);
  }
  return absl::OkStatus();
}

std::string Profile::NameOf(const Owner& owner) const {
  const Names& names = replay_.names();
  if (owner.name != 0) return names.text(owner.name);
  if (group_by_ == GroupBy::kOp) return "(no op)";
  if (group_by_ == GroupBy::kModule) return "(no module)";
  if (owner.stack == 0) return "(no node or stack)";
  std::string lines = names.Describe(owner.stack);
  for (FrameId id = names.frame(owner.stack).caller; id != 0; id = names.frame(id).caller) {
    lines += '\n' + names.Describe(id);
  }
  return lines;
}

void Profile::Appear(const Block& block, Change change) {
  const size_t owner = OwnerOf(block.label);
  live_[owner] += block.bytes;
  Note(block);
  if (change == Change::kForward) owners_[owner].forwarded_bytes += block.bytes;
  if (change != Change::kLifetime) return;
  owners_[owner].allocated_bytes += block.bytes;
  totals_.allocated_bytes += block.bytes;
  ++totals_.allocations;
  by_allocation_.EndPeriod(live_);
}

void Profile::Vanish(const Block& block, Change) {
  const size_t owner = OwnerOf(block.label);
  by_allocation_.Fell(owner, live_[owner] -= block.bytes);
  live_by_role_[static_cast<int>(block.label.role)] -= block.bytes;
}

void Profile::Relabelled(const Block& block, const Label& before) {
  live_by_role_[static_cast<int>(before.role)] -= block.bytes;
  Note(block);
  const size_t from = OwnerOf(before);
  const size_t to = OwnerOf(block.label);
  if (from == to) return;
  by_allocation_.Fell(from, live_[from] -= block.bytes);
  live_[to] += block.bytes;
  if (block.born <= replay_.first().tick) return;
  owners_[from].allocated_bytes -= std::min(block.bytes, owners_[from].allocated_bytes);
  owners_[to].allocated_bytes += block.bytes;
}

void Profile::Note(const Block& block) {
  const Label& label = block.label;
  const auto bit = [](GroupBy group_by, bool is_known) {
    return is_known ? 1U << static_cast<int>(group_by) : 0;
  };
  known_ |= bit(GroupBy::kDefault, true) | bit(GroupBy::kNode, true) |
            bit(GroupBy::kOp, label.op != 0) | bit(GroupBy::kModule, label.module != 0) |
            bit(GroupBy::kLine, label.stack != 0) | bit(GroupBy::kStack, label.stack != 0) |
            bit(GroupBy::kRole, label.role != Role::kUnknown && label.role != Role::kOther);
  const int role = static_cast<int>(label.role);
  live_by_role_[role] += block.bytes;
  totals_.most_bytes_by_role[role] =
      std::max(totals_.most_bytes_by_role[role], live_by_role_[role]);
}

void Profile::Measured(const ProcessMemory& memory) {
  // The system's own peak covers all the time before, so it holds only from the start.
  const uint64_t peak = replay_.range().starts_late() ? 0 : memory.peak_resident.value_or(0);
  totals_.peak_resident_bytes =
      std::max({totals_.peak_resident_bytes.value_or(0), memory.resident, peak});
}

void Profile::NoteFailure(const TraceEvent& event) {
  totals_.last_failure = event;
  totals_.at_last_failure = replay_.now().levels;
  totals_.largest_gap_at_last_failure.reset();
  if (++totals_.failures <= kMaxFailuresExamined &&
      replay_.reader().origin().kind == Origin::Kind::kSnapshot) {
    totals_.largest_gap_at_last_failure = replay_.LargestGap();
  }
}

void Profile::Begin() { totals_.peak_held_bytes = replay_.now().levels.held; }

void Profile::Visit(const TraceEvent& event) {
  totals_.peak_held_bytes = std::max(totals_.peak_held_bytes, replay_.now().levels.held);
  if (event.Is(EventKind::kStepBegin)) {
    by_step_.EndPeriod(live_);
  } else if (event.Is(EventKind::kCopy)) {
    const size_t owner = OwnerOf(event.label);
    owners_[owner].copied_bytes += event.bytes;
    totals_.copied_bytes += event.bytes;
    copies_.Add(owner, event);
  } else if (event.Is(EventKind::kForwardRefused)) {
    refusals_.Add(OwnerOf(event.label), event);
  } else if (event.Is(EventKind::kForward)) {
    ++totals_.forwards;
  } else if (event.Is(EventKind::kSlice) || event.Is(EventKind::kJoin)) {
    ++totals_.views;
  } else if (event.tag == Tag::kFailure) {
    NoteFailure(event);
  }
}

inline size_t Profile::OwnerOf(const Label& label) {
  const bool wants_node = group_by_ == GroupBy::kNode ||
                          (group_by_ == GroupBy::kDefault && label.role == Role::kUnknown);
  TextId name = 0;
  FrameId stack = 0;
  if (group_by_ == GroupBy::kOp) {
    name = label.op;
  } else if (group_by_ == GroupBy::kModule) {
    name = label.module;
  } else if (group_by_ == GroupBy::kRole) {
    name = role_names_[static_cast<int>(label.role)];
  } else if (label.stack != 0 && (label.node == 0 || !wants_node)) {
    stack = group_by_ == GroupBy::kStack ? label.stack : replay_.names().frame(label.stack).site;
  } else if (label.node == 0 && label.role != Role::kUnknown) {
    name = outside_name_;  // Weights from a file would take a row each.
  } else {
    name = label.node != 0 ? label.node : label.tensor;
  }
  const size_t key = stack != 0 ? 2 * size_t{stack} + 1 : 2 * size_t{name};
  if (key >= owner_numbers_.size() || owner_numbers_[key] == 0) {
    // An autograd node runs several ops.
    const bool is_node = name != 0 && name == label.node && label.pass != Pass::kBackward;
    AddOwner(key, name, stack, is_node ? label.op : 0);
  }
  return owner_numbers_[key] - 1;
}

void Profile::AddOwner(size_t key, TextId name, FrameId stack, TextId op) {
  if (key >= owner_numbers_.size()) owner_numbers_.resize(2 * key + 1);
  owners_.push_back({.name = name, .stack = stack, .op = op});
  live_.push_back(0);
  owner_numbers_[key] = owners_.size();
}

void Profile::MissedTable::Add(size_t owner, const TraceEvent& event) {
  const auto [entry, is_new] =
      index.try_emplace({owner, event.reason, event.label.op}, rows.size());
  if (is_new) rows.push_back({.owner = owner, .reason = event.reason, .largest = event});
  Missed& row = rows[entry->second];
  ++row.count;
  row.bytes += event.bytes;
  if (event.bytes > row.largest.bytes) row.largest = event;
}

}  // namespace aliquot::tools::trace
