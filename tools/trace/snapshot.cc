#include <algorithm>
#include <map>
#include <string_view>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "aliquot/allocator/status.h"
#include "tools/trace/export.h"

namespace aliquot::tools::trace {
namespace {

// Writes plain values with the few opcodes of protocol 2 that PyTorch's web viewer knows.
class Pickler {
 public:
  explicit Pickler(std::ostream& out) : out_(out) { bytes_ = "\x80\x02"; }

  void BeginDict() { bytes_ += "}("; }
  void EndDict() { bytes_ += 'u'; }
  void BeginList() { bytes_ += "]("; }
  void EndList() { bytes_ += 'e'; }

  // Call after each item of a long list: the viewer passes a whole batch as arguments of one call.
  void EndItem() {
    if (bytes_.size() < kBatchBytes) return;
    bytes_ += "e(";
    Flush();
  }

  void Integer(uint64_t value) {
    const bool small = value < uint64_t{1} << 31;
    bytes_ += small ? "J" : "\x8a\x08";
    LittleEndian(value, small ? 4 : 8);
  }

  // `text` must outlive the pickler, which stores it once.
  void String(std::string_view text) {
    Shared(strings_[text], [&] {
      bytes_ += 'X';
      LittleEndian(text.size(), 4);
      bytes_ += text;
    });
  }

  void Item(std::string_view key, uint64_t value) {
    String(key);
    Integer(value);
  }
  void Item(std::string_view key, std::string_view value) {
    String(key);
    String(value);
  }

  // Writes a value the first time, when `memo` is 0, and refers to it after that.
  template <typename Write>
  void Shared(uint32_t& memo, Write write) {
    const bool is_new = memo == 0;
    if (is_new) memo = ++memos_;
    const uint32_t number = memo;  // Writing may move `memo`.
    if (is_new) write();
    bytes_ += is_new ? 'r' : 'j';
    LittleEndian(number, 4);
  }

  void Finish() {
    bytes_ += '.';
    Flush();
  }

 private:
  static constexpr size_t kBatchBytes = 32 << 10;

  void LittleEndian(uint64_t value, int bytes) {
    for (; bytes-- > 0; value >>= 8) bytes_ += static_cast<char>(value);
  }
  void Flush() {
    out_ << bytes_;
    bytes_.clear();
  }

  std::ostream& out_;
  std::string bytes_;
  absl::flat_hash_map<std::string_view, uint32_t> strings_;
  uint32_t memos_ = 0;
};

// A hold is a segment. A block that lies in no hold gets a segment of its own.
class SnapshotWriter final : public Visitor {
 public:
  SnapshotWriter(const Replay& replay, std::ostream& out) : replay_(replay), pickler_(out) {
    pickler_.BeginDict();
    pickler_.String("device_traces");
    pickler_.BeginList();
    pickler_.BeginList();
  }

  void Held(const Hold& hold, Change) override {
    segments_[hold.address] = {.bytes = hold.bytes};
    WriteEvent("segment_alloc", hold.address, hold.bytes, replay_.now().label);
  }

  void Dropped(const Hold& hold, Change change) override {
    if (change == Change::kEdge) return;
    segments_.erase(hold.address);
    WriteEvent("segment_free", hold.address, hold.bytes, replay_.now().label);
  }

  void Appear(const Block& block, Change change) override {
    if (SegmentOf(block) == nullptr) {
      alone_.insert(block.address);
      Held({block.address, block.bytes}, change);
    }
    WriteEvent("alloc", block.address, block.bytes, block.label);
  }

  void Vanish(const Block& block, Change change) override {
    if (change == Change::kEdge) {
      if (Segment* segment = SegmentOf(block)) segment->blocks.push_back(block);
      return;
    }
    WriteEvent("free_requested", block.address, block.bytes, block.label);
    WriteEvent("free_completed", block.address, block.bytes, block.label);
    if (alone_.erase(block.address) > 0) Dropped({block.address, block.bytes}, change);
  }

  void Visit(const TraceEvent& event) override {
    if (event.tag == Tag::kFailure) WriteEvent("oom", std::nullopt, event.bytes, event.label);
  }

  void Finish() {
    pickler_.EndList();
    pickler_.EndList();
    pickler_.String("segments");
    pickler_.BeginList();
    for (const auto& [address, segment] : segments_) WriteSegment(address, segment);
    pickler_.EndList();
    pickler_.EndDict();
    pickler_.Finish();
  }

 private:
  struct Segment {
    uint64_t bytes = 0;
    std::vector<Block> blocks;  // At the end, in order of address.
  };

  Segment* SegmentOf(const Block& block) {
    auto at = segments_.upper_bound(block.address);
    if (at == segments_.begin()) return nullptr;
    --at;
    return block.end() <= at->first + at->second.bytes ? &at->second : nullptr;
  }

  void WriteEvent(std::string_view action, std::optional<uint64_t> address, uint64_t bytes,
                  const Label& label) {
    pickler_.BeginDict();
    pickler_.Item("action", action);
    pickler_.Item(address ? "addr" : "device_free", address.value_or(0));
    pickler_.Item("size", bytes);
    pickler_.Item("stream", 0);
    pickler_.Item("time_us", (replay_.reader().origin().started + replay_.now().time) / 1000);
    WriteFrames(replay_.names().AsStack(label));
    pickler_.EndDict();
    pickler_.EndItem();
  }

  void WriteSegment(uint64_t address, const Segment& segment) {
    uint64_t live = 0;
    for (const Block& block : segment.blocks) live += block.bytes;
    pickler_.BeginDict();
    pickler_.Item("device", 0);
    pickler_.Item("address", address);
    pickler_.Item("total_size", segment.bytes);
    pickler_.Item("allocated_size", live);
    pickler_.Item("active_size", live);
    pickler_.Item("requested_size", live);
    pickler_.Item("stream", 0);
    pickler_.Item("segment_type", "large");
    pickler_.String("blocks");
    pickler_.BeginList();
    uint64_t covered = address;
    for (const Block& block : segment.blocks) {
      WriteBlock(covered, block.address - covered, 0);
      WriteBlock(block.address, block.bytes, replay_.names().AsStack(block.label));
      covered = block.end();
    }
    WriteBlock(covered, address + segment.bytes - covered, 0);
    pickler_.EndList();
    pickler_.EndDict();
    pickler_.EndItem();
  }

  // With no stack, it is free space.
  void WriteBlock(uint64_t address, uint64_t bytes, FrameId stack) {
    if (bytes == 0) return;
    pickler_.BeginDict();
    pickler_.Item("address", address);
    pickler_.Item("size", bytes);
    pickler_.Item("requested_size", bytes);
    pickler_.Item("state", stack != 0 ? "active_allocated" : "inactive");
    WriteFrames(stack);
    pickler_.EndDict();
    pickler_.EndItem();
  }

  void WriteFrames(FrameId stack) {
    const Names& names = replay_.names();
    pickler_.String("frames");
    pickler_.Shared(stack_memos_[stack], [&] {
      pickler_.BeginList();
      for (FrameId id = stack; id != 0; id = names.frame(id).caller) {
        pickler_.Shared(frame_memos_[id], [&] {
          pickler_.BeginDict();
          pickler_.Item("filename", names.text(names.frame(id).file));
          pickler_.Item("line", names.frame(id).line);
          pickler_.Item("name", names.text(names.frame(id).function));
          pickler_.EndDict();
        });
      }
      pickler_.EndList();
    });
  }

  const Replay& replay_;
  Pickler pickler_;
  std::map<uint64_t, Segment> segments_;
  absl::flat_hash_set<uint64_t> alone_;  // The blocks that have a segment of their own.
  absl::flat_hash_map<FrameId, uint32_t> stack_memos_;
  absl::flat_hash_map<FrameId, uint32_t> frame_memos_;
};

}  // namespace

absl::Status WriteSnapshot(Replay& replay, std::ostream& out) {
  SnapshotWriter writer(replay, out);
  ALIQUOT_RETURN_IF_ERROR(replay.Run({&writer}));
  writer.Finish();
  return absl::OkStatus();
}

}  // namespace aliquot::tools::trace
