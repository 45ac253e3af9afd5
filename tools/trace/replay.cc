#include "tools/trace/replay.h"

#include <algorithm>

#include "aliquot/allocator/status.h"

namespace aliquot::tools::trace {

absl::Status Replay::Run(std::vector<Visitor*> visitors) {
  bool begun = false;
  int64_t last_step = -1;
  TraceEvent event;
  while (reader_.Next(event)) {
    if (event.tag == Tag::kProcess) {
      if (begun) Measure();
      continue;
    }
    last_step = std::max(last_step, event.step);
    if (IsPastRange(event)) break;
    if (!begun && !IsBeforeRange(event)) {
      begun = true;
      Begin(visitors, event);
    }
    Apply(event);
    if (!begun) continue;
    ++events_;
    if (event.Is(EventKind::kStepBegin)) ++steps_;
    if (now_.levels.live > peak_.levels.live) {
      peak_ = now_;
      for (Visitor* visitor : visitors_) visitor->NewPeak();
    }
    for (Visitor* visitor : visitors_) visitor->Visit(event);
  }
  ALIQUOT_RETURN_IF_ERROR(reader_.status());
  if (!begun) {
    if (!range_.may_be_empty && (range_.starts_late() || range_.last_step || IsPastRange(event))) {
      return Invalid(reader_.origin().path, ": no event lies in that range; the nearest is at ",
                     static_cast<double>(event.time) / 1e9, " s, ",
                     last_step < 0 ? "outside any step" : Text("in step ", last_step));
    }
    Begin(std::move(visitors), event);
  }
  End();
  return absl::OkStatus();
}

bool Replay::IsBeforeRange(const TraceEvent& event) const {
  return event.is_prelude || event.time < range_.from_time ||
         (range_.first_step && event.step < *range_.first_step);
}

bool Replay::IsPastRange(const TraceEvent& event) const {
  return event.time > range_.to_time || (range_.last_step && event.step > *range_.last_step);
}

void Replay::Begin(std::vector<Visitor*> visitors, const TraceEvent& event) {
  visitors_ = std::move(visitors);
  now_.time = event.time;
  now_.step = event.step;
  now_.label = {};
  first_ = peak_ = now_;
  for (Visitor* visitor : visitors_) {
    for (const auto& [end, hold] : holds_) visitor->Held(hold, Change::kEdge);
    for (const auto& [end, slot] : index_) {
      blocks_[slot].since = now_.tick;
      visitor->Appear(blocks_[slot], Change::kEdge);
    }
    visitor->NewPeak();
    visitor->Begin();
  }
}

void Replay::End() {
  ++now_.tick;
  for (Visitor* visitor : visitors_) {
    for (const auto& [end, slot] : index_) visitor->Vanish(blocks_[slot], Change::kEdge);
    for (const auto& [end, hold] : holds_) visitor->Dropped(hold, Change::kEdge);
  }
}

void Replay::Apply(const TraceEvent& event) {
  ++now_.tick;
  now_.time = event.time;
  now_.step = event.step;
  now_.label = event.label;
  if (event.tag == Tag::kDescribe) return Describe(event);
  if (event.bytes == 0) return;
  const uint64_t end = event.address + event.bytes;
  if (event.Is(EventKind::kAllocate)) {
    Allocate(event);
  } else if (event.Is(EventKind::kRelease)) {
    // A tensor outside the allocator is missed late, when its addresses may have a new use.
    const Block* block = IsOutside(event.place) ? BlockAt(event.address) : nullptr;
    if (!IsOutside(event.place) || (block != nullptr && block->place == event.place)) {
      Release(event.address, end);
    }
  } else if (event.Is(EventKind::kForward)) {
    Forward(event);
  } else if (event.Is(EventKind::kHold)) {
    AddHold({event.address, event.bytes, event.place});
  } else if (event.Is(EventKind::kDrop)) {
    Release(event.address, end);
    DropHolds(event.address, end);
  } else if (event.tag == Tag::kPoolGrew) {
    held_ += event.bytes;
  } else if (event.tag == Tag::kPoolShrank) {
    held_ -= event.bytes;
  }
  Levels& levels = now_.levels;
  levels.held =
      std::max(static_cast<int64_t>(held_ + levels.outside), static_cast<int64_t>(levels.live));
}

void Replay::Measure() {
  if (!fullest_measurement_ || now_.levels.live >= fullest_measurement_->levels.live) {
    fullest_measurement_ = {reader_.process_memory(), now_.levels};
  }
  for (Visitor* visitor : visitors_) visitor->Measured(reader_.process_memory());
}

void Replay::Describe(const TraceEvent& event) {
  const Block* found = BlockAt(event.address);
  if (found == nullptr) return;
  if (event.bytes > 0) {
    SplitAt(std::min(event.address + event.bytes, found->end()));
    SplitAt(event.address);
  }
  Block& block = blocks_[index_.upper_bound(event.address)->second];
  const Label before = block.label;
  for (TextId Label::* text : {&Label::tensor, &Label::type, &Label::module}) {
    if (event.label.*text != 0) block.label.*text = event.label.*text;
  }
  if (event.label.role != Role::kUnknown) block.label.role = event.label.role;
  if (event.label.pass != Pass::kNone) block.label.pass = event.label.pass;
  for (Visitor* visitor : visitors_) visitor->Relabelled(block, before);
}

// `bytes` is negated for a block that goes.
void Replay::Count(const Block& block, uint64_t bytes) {
  now_.levels.live += bytes;
  if (!IsOutside(block.place)) return;
  now_.levels.outside += bytes;
  if (block.place == internal::trace::kMappedPlace) now_.levels.mapped += bytes;
  if (block.place == internal::trace::kSharedPlace) now_.levels.shared += bytes;
}

void Replay::Allocate(const TraceEvent& event) {
  const Block block{.address = event.address,
                    .bytes = event.bytes,
                    .label = event.label,
                    .place = event.place,
                    .step = event.step,
                    .born = now_.tick,
                    .since = now_.tick,
                    .backing = event.source,
                    .backing_bytes = event.source_bytes};
  auto next = index_.upper_bound(block.address);
  if (next != index_.end() && blocks_[next->second].address < block.end()) {
    Release(block.address, block.end());  // What lay here went unrecorded.
    next = index_.upper_bound(block.address);
  }
  Insert(next, block, Change::kLifetime);
}

void Replay::Release(uint64_t begin, uint64_t end) {
  auto at = index_.upper_bound(begin);
  if (at != index_.end() && at->first == end && blocks_[at->second].address == begin) {
    Erase(at, Change::kLifetime);
    return;
  }
  SplitAt(begin);
  SplitAt(end);
  for (at = index_.upper_bound(begin); at != index_.end() && at->first <= end;) {
    at = Erase(at, Change::kLifetime);
  }
}

void Replay::Forward(const TraceEvent& event) {
  const uint64_t end = event.address + event.bytes;
  SplitAt(event.address);
  SplitAt(end);
  for (auto at = index_.upper_bound(event.address); at != index_.end() && at->first <= end; ++at) {
    Block& block = blocks_[at->second];
    for (Visitor* visitor : visitors_) visitor->Vanish(block, Change::kForward);
    block.label = event.label;
    block.step = event.step;
    block.since = now_.tick;
    for (Visitor* visitor : visitors_) visitor->Appear(block, Change::kForward);
  }
}

void Replay::AddHold(const Hold& hold) {
  const uint64_t end = hold.address + hold.bytes;
  Release(hold.address, end);
  DropHolds(hold.address, end);
  InsertHold(hold, Change::kLifetime);
}

void Replay::InsertHold(const Hold& hold, Change change) {
  holds_.emplace(hold.address + hold.bytes, hold);
  held_ += hold.bytes;
  if (hold.place == Place::kArena) now_.levels.arena_held += hold.bytes;
  for (Visitor* visitor : visitors_) visitor->Held(hold, change);
}

// A segment that can expand also shrinks in parts.
void Replay::DropHolds(uint64_t begin, uint64_t end) {
  for (auto at = holds_.upper_bound(begin); at != holds_.end() && at->second.address < end;
       at = holds_.upper_bound(begin)) {
    const auto [hold_end, hold] = *at;
    holds_.erase(at);
    held_ -= hold.bytes;
    if (hold.place == Place::kArena) now_.levels.arena_held -= hold.bytes;
    for (Visitor* visitor : visitors_) visitor->Dropped(hold, Change::kLifetime);
    if (hold.address < begin)
      InsertHold({hold.address, begin - hold.address, hold.place}, Change::kSplit);
    if (hold_end > end) InsertHold({end, hold_end - end, hold.place}, Change::kSplit);
  }
}

void Replay::SplitAt(uint64_t address) {
  const auto at = index_.upper_bound(address);
  if (at == index_.end() || blocks_[at->second].address >= address) return;
  Block low = blocks_[at->second];
  low.since = now_.tick;
  Block high = low;
  low.bytes = address - low.address;
  high.address = address;
  high.bytes -= low.bytes;
  Insert(Erase(at, Change::kSplit), low, Change::kSplit);
  Insert(index_.upper_bound(address), high, Change::kSplit);
}

void Replay::Insert(Index::iterator before, const Block& block, Change change) {
  if (unused_blocks_.empty()) {
    unused_blocks_.push_back(blocks_.size());
    blocks_.emplace_back();
  }
  const uint32_t slot = unused_blocks_.back();
  unused_blocks_.pop_back();
  blocks_[slot] = block;
  index_.insert(before, {block.end(), slot});
  Count(block, block.bytes);
  for (Visitor* visitor : visitors_) visitor->Appear(block, change);
}

Replay::Index::iterator Replay::Erase(Index::iterator at, Change change) {
  const Block& block = blocks_[at->second];
  Count(block, -block.bytes);
  for (Visitor* visitor : visitors_) visitor->Vanish(block, change);
  unused_blocks_.push_back(at->second);
  return index_.erase(at);
}

const Block* Replay::BlockAt(uint64_t address) const {
  const auto at = index_.upper_bound(address);
  if (at == index_.end() || blocks_[at->second].address > address) return nullptr;
  return &blocks_[at->second];
}

uint64_t Replay::LargestGap() const {
  uint64_t largest = 0;
  for (const auto& [end, hold] : holds_) {
    uint64_t from = hold.address;
    ForEachBlock(hold.address, hold.bytes, [&](const Block& block) {
      largest = std::max(largest, std::max(block.address, from) - from);
      from = block.end();
    });
    largest = std::max(largest, std::max(end, from) - from);
  }
  return largest;
}

void Replay::ForEachBlock(uint64_t address, uint64_t bytes,
                          absl::FunctionRef<void(const Block&)> visit) const {
  for (auto at = index_.upper_bound(address);
       at != index_.end() && blocks_[at->second].address < address + bytes; ++at) {
    visit(blocks_[at->second]);
  }
}

}  // namespace aliquot::tools::trace
