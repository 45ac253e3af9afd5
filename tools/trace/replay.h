// Follows which bytes are live through a trace. Events name ranges, which may cover part of an
// allocation or several; visitors see whole blocks that never overlap, so no alias counts twice.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "allocator/trace/reader.h"

namespace aliquot::tools::trace {

using internal::ProcessMemory;
using internal::trace::Frame;
using internal::trace::FrameId;
using internal::trace::IsOutside;
using internal::trace::Label;
using internal::trace::NameOf;
using internal::trace::Names;
using internal::trace::Origin;
using internal::trace::Pass;
using internal::trace::Quoted;
using internal::trace::Reader;
using internal::trace::Role;
using internal::trace::Tag;
using internal::trace::TagOf;
using internal::trace::TextId;
using internal::trace::TraceEvent;

// The number of events so far in the file.
using Tick = uint64_t;

// The part of a trace to look at. Bounds are inclusive.
struct Range {
  std::optional<int64_t> first_step;
  std::optional<int64_t> last_step;
  uint64_t from_time = 0;
  uint64_t to_time = std::numeric_limits<uint64_t>::max();
  bool may_be_empty = false;

  bool starts_late() const { return first_step || from_time > 0; }
};

// Live bytes with one label.
struct Block {
  uint64_t address = 0;
  uint64_t bytes = 0;
  Label label;
  Place place = Place::kHeap;
  int64_t step = -1;
  Tick born = 0;         // Of its allocation: shared by the parts of one, and kept by a forward.
  Tick since = 0;        // When it took this extent and label.
  uint64_t backing = 0;  // For a field of a scope.
  uint64_t backing_bytes = 0;

  uint64_t end() const { return address + bytes; }
};

enum class Change : uint8_t {
  kLifetime,  // Allocated, or released.
  kEdge,      // Live when the range begins, or ends.
  kSplit,     // Replaced by its parts, because something is about to happen to one.
  kForward,   // Replaced by the tensor that is written over it.
};

// Memory taken from upstream at a known address.
struct Hold {
  uint64_t address = 0;
  uint64_t bytes = 0;
  Place place = Place::kHeap;
};

struct Levels {
  uint64_t live = 0;
  uint64_t held = 0;  // At least `live`.
  uint64_t arena_held = 0;
  // Of both `live` and `held`: tensors outside the allocator, and those of them in each place.
  uint64_t outside = 0;
  uint64_t mapped = 0;
  uint64_t shared = 0;
};

struct Moment {
  Tick tick = 0;
  uint64_t time = 0;
  int64_t step = -1;
  Label label;  // Of the event.
  Levels levels;
};

// The process's memory, with the levels when it was measured.
struct Measurement {
  ProcessMemory process;
  Levels levels;
};

// Every block that appears also vanishes, and every hold is dropped, by the end of the range.
class Visitor {
 public:
  virtual ~Visitor() = default;
  virtual void Appear(const Block&, Change) {}
  virtual void Vanish(const Block&, Change) {}
  virtual void Relabelled(const Block&, const Label& /*before*/) {}  // More is known of it now.
  virtual void Measured(const ProcessMemory&) {}
  virtual void Held(const Hold&, Change) {}
  virtual void Dropped(const Hold&, Change) {}
  virtual void Begin() {}                   // After the blocks that are live at the start.
  virtual void Visit(const TraceEvent&) {}  // After the changes that the event makes.
  virtual void NewPeak() {}                 // Before Begin() or Visit(), when now() is the peak.
};

class Replay {
 public:
  Replay(Reader& reader, const Range& range) : reader_(reader), range_(range) {}

  // Once. Fails if the trace is damaged, or a range was given and has no events.
  absl::Status Run(std::vector<Visitor*> visitors);

  Reader& reader() const { return reader_; }
  const Range& range() const { return range_; }
  Names& names() const { return reader_.names(); }
  const Moment& first() const { return first_; }  // Just before the first event of the range.
  const Moment& now() const { return now_; }      // A tick after the last event, once it is over.
  const Moment& peak() const { return peak_; }    // The first with the most live bytes so far.
  uint64_t events() const { return events_; }
  uint64_t steps() const { return steps_; }
  // The latest of those that were taken with the most bytes live.
  const std::optional<Measurement>& fullest_measurement() const { return fullest_measurement_; }

  // The live block that has the byte, or null. It is valid until the next event.
  const Block* BlockAt(uint64_t address) const;

  // The longest run of bytes that are held at a known address and not live.
  uint64_t LargestGap() const;

  // Visits the live blocks that overlap a range.
  void ForEachBlock(uint64_t address, uint64_t bytes,
                    absl::FunctionRef<void(const Block&)> visit) const;

 private:
  using Index = absl::btree_map<uint64_t, uint32_t>;  // By the block's end, into `blocks_`.

  bool IsBeforeRange(const TraceEvent& event) const;
  bool IsPastRange(const TraceEvent& event) const;
  void Begin(std::vector<Visitor*> visitors, const TraceEvent& event);
  void End();
  void Apply(const TraceEvent& event);
  void Measure();
  void Describe(const TraceEvent& event);
  void Count(const Block& block, uint64_t bytes);
  void InsertHold(const Hold& hold, Change change);
  void Allocate(const TraceEvent& event);
  void Release(uint64_t begin, uint64_t end);
  void Forward(const TraceEvent& event);
  void AddHold(const Hold& hold);
  void DropHolds(uint64_t begin, uint64_t end);
  void SplitAt(uint64_t address);
  void Insert(Index::iterator before, const Block& block, Change change);
  Index::iterator Erase(Index::iterator at, Change change);

  Reader& reader_;
  Range range_;
  std::vector<Visitor*> visitors_;  // Empty before the range.
  Index index_;
  std::vector<Block> blocks_;
  std::vector<uint32_t> unused_blocks_;
  absl::btree_map<uint64_t, Hold> holds_;  // By end.
  uint64_t held_ = 0;  // By holds and pools. Racing threads may briefly take it below zero.
  Moment first_;
  Moment now_;
  Moment peak_;
  std::optional<Measurement> fullest_measurement_;
  uint64_t events_ = 0;
  uint64_t steps_ = 0;
};

}  // namespace aliquot::tools::trace
