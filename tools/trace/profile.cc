#include "tools/trace/profile.h"

#include <algorithm>

#include "aliquot/allocator/status.h"

namespace aliquot::tools::trace {
namespace {

// Without steps, one iteration cannot be told from the next, so more evidence is asked for.
constexpr int kLeastRisesWithSteps = 2;
constexpr int kLeastRisesWithoutSteps = 4;

}  // namespace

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
  }
  for (size_t i = 0; i < owners_.size(); ++i) {
    owners_[i].rise = replay_.steps() > 0 ? by_step_.RiseOf(i, kLeastRisesWithSteps)
                                          : by_allocation_.RiseOf(i, kLeastRisesWithoutSteps);
  }
  return absl::OkStatus();
}

std::string Profile::NameOf(const Owner& owner) const {
  const Names& names = replay_.names();
  if (owner.stack == 0) return owner.name != 0 ? names.text(owner.name) : "(no node or stack)";
  std::string lines = names.Describe(owner.stack);
  for (FrameId id = names.frame(owner.stack).caller; id != 0; id = names.frame(id).caller) {
    lines += '\n' + names.Describe(id);
  }
  return lines;
}

void Profile::Appear(const Block& block, Change change) {
  const size_t owner = OwnerOf(block.label);
  live_[owner] += block.bytes;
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
    ++totals_.failures;
    totals_.last_failure = event;
    totals_.live_at_last_failure = replay_.now().levels.live;
  }
}

inline size_t Profile::OwnerOf(const Label& label) {
  const bool wants_text = group_by_ == GroupBy::kNode || group_by_ == GroupBy::kOp;
  TextId name = group_by_ == GroupBy::kOp ? label.op : label.node;
  FrameId stack = 0;
  if (label.stack != 0 && (name == 0 || !wants_text)) {
    name = 0;
    stack = group_by_ == GroupBy::kStack ? label.stack : replay_.names().frame(label.stack).site;
  } else if (name == 0 && group_by_ != GroupBy::kOp) {
    name = label.tensor;
  }
  const size_t key = stack != 0 ? 2 * size_t{stack} + 1 : 2 * size_t{name};
  if (key >= owner_numbers_.size() || owner_numbers_[key] == 0) {
    AddOwner(key, name, stack, name == label.node ? label.op : 0);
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
  const auto [entry, is_new] = index.try_emplace({owner, event.reason}, rows.size());
  if (is_new) rows.push_back({.owner = owner, .reason = event.reason, .largest = event});
  Missed& row = rows[entry->second];
  ++row.count;
  row.bytes += event.bytes;
  if (event.bytes > row.largest.bytes) row.largest = event;
}

}  // namespace aliquot::tools::trace
