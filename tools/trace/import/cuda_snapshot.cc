// A snapshot has the state of the allocator at its end, and perhaps the latest events before that.
// Undoing those gives the state at their start, from which they are played forward.
#include <algorithm>
#include <map>
#include <ranges>

#include <absl/container/flat_hash_map.h>

#include "aliquot/allocator/status.h"
#include "tools/trace/import/import.h"

namespace aliquot::tools::trace {
namespace {

constexpr uint64_t kCudaRounding = 512;  // The caching allocator counts each request in these.

// The part of `text` between `before` and `after`, or nothing.
std::string_view Between(std::string_view text, std::string_view before, std::string_view after) {
  if (!text.starts_with(before)) return {};
  const size_t end = text.find(after, before.size());
  return end == std::string_view::npos ? "" : text.substr(before.size(), end - before.size());
}

// Segments, which may grow and shrink at either end if they are expandable.
class SegmentSet {
 public:
  void Add(uint64_t begin, uint64_t end) {
    Remove(begin, end);
    if (begin < end) begins_[end] = begin;
  }

  void Remove(uint64_t begin, uint64_t end) {
    if (begin >= end) return;
    auto at = begins_.upper_bound(begin);
    while (at != begins_.end() && at->second < end) {
      if (at->second < begin) begins_[begin] = at->second;
      if (at->first > end) {
        at->second = end;
        return;
      }
      at = begins_.erase(at);
    }
  }

  const std::map<uint64_t, uint64_t>& begins() const { return begins_; }

 private:
  std::map<uint64_t, uint64_t> begins_;  // By end.
};

struct SnapshotDevice {
  std::vector<TraceEvent> segments;  // At the end, as the events that would make them.
  std::vector<TraceEvent> blocks;
  std::vector<TraceEvent> history;        // Its times are in microseconds since 1970, or else 0.
  std::vector<uint64_t> optimizer_steps;  // When each ended.
};

class SnapshotImporter {
 public:
  explicit SnapshotImporter(Document& document) : document_(document) {}

  absl::StatusOr<Readers> Run(const std::string& path) {
    const Value root = document_.root();
    const Value segments = root.kind == Value::kList ? root : document_.Get(root, "segments");
    if (segments.kind != Value::kList) return Invalid("the snapshot's `segments` is not a list");
    for (const Value segment : document_.Items(segments)) ReadSegment(segment);
    int64_t index = 0;
    for (const Value history : document_.Items(document_.Get(root, "device_traces"))) {
      for (const Value event : document_.Items(history)) ReadAction(event, index);
      ++index;
    }
    for (const Value note : document_.Items(document_.Get(root, "external_annotations"))) {
      const auto device = devices_.find(Integer(note, "device"));
      if (device != devices_.end() && Word(note, "stage") == "END" &&
          Word(note, "name").starts_with("Optimizer.step#")) {
        device->second.optimizer_steps.push_back(Integer(note, "time_us"));
      }
    }
    ALIQUOT_RETURN_IF_ERROR(document_.status());
    if (devices_.empty()) return Invalid("the snapshot has no memory and no history on any device");
    Readers readers;
    readers.reserve(devices_.size());
    for (auto& [number, device] : devices_) {
      readers.push_back(Convert(
          device,
          {.kind = Origin::Kind::kSnapshot, .path = path, .device = Text("cuda:", number)}));
    }
    return readers;
  }

 private:
  int64_t Integer(Value dict, std::string_view key) {
    return Document::IntegerOf(document_.Get(dict, key)).value_or(0);
  }
  std::string_view Word(Value dict, std::string_view key) {
    return document_.TextOf(document_.Get(dict, key));
  }
  TextId Name(Value text) {
    if (text.kind != Value::kText) return 0;
    const auto [entry, is_new] = texts_.try_emplace(text.bits);
    if (is_new) entry->second = names_->AddText(std::string(document_.TextOf(text)));
    return entry->second;
  }

  void ReadSegment(Value segment) {
    SnapshotDevice& device = devices_[Integer(segment, "device")];
    const TextId stream = StreamOf(segment);
    uint64_t address = ExtentAt(document_, segment, "address");
    device.segments.push_back({.tag = TagOf(EventKind::kHold),
                               .address = address,
                               .bytes = ExtentAt(document_, segment, "total_size")});
    const uint64_t end = address + device.segments.back().bytes;
    for (const Value block : document_.Items(document_.Get(segment, "blocks"))) {
      const uint64_t size = ExtentAt(document_, block, "size");
      if (document_.Get(block, "address")) address = ExtentAt(document_, block, "address");
      if (address + size > end) return document_.Fail(Invalid("a block lies outside its segment"));
      if (Word(block, "state").starts_with("active")) {
        // Before PyTorch 2.1, the frames were in a list of the block's uses.
        const std::span<const Value> uses = document_.Items(document_.Get(block, "history"));
        const auto requested = static_cast<uint64_t>(Integer(block, "requested_size"));
        device.blocks.push_back({.tag = TagOf(EventKind::kAllocate),
                                 .label = LabelOf(uses.empty() ? block : uses[0], stream),
                                 .address = address,
                                 .bytes = requested > 0 ? std::min(requested, size) : size});
      }
      address += size;
    }
  }

  void ReadAction(Value record, int64_t device) {
    // A block counts until its release is complete, which may wait for another stream.
    static const absl::flat_hash_map<std::string_view, Tag> kTags = {
        {"alloc", TagOf(EventKind::kAllocate)},     {"free_completed", TagOf(EventKind::kRelease)},
        {"free", TagOf(EventKind::kRelease)},       {"segment_alloc", TagOf(EventKind::kHold)},
        {"segment_map", TagOf(EventKind::kHold)},   {"segment_free", TagOf(EventKind::kDrop)},
        {"segment_unmap", TagOf(EventKind::kDrop)}, {"oom", Tag::kFailure}};
    const auto tag = kTags.find(Word(record, "action"));
    if (tag == kTags.end()) return;
    TraceEvent event{
        .tag = tag->second,
        .time = static_cast<uint64_t>(std::max<int64_t>(Integer(record, "time_us"), 0)),
        .label = {.stream = StreamOf(record)},
        .bytes = ExtentAt(document_, record, "size")};
    if (event.tag != Tag::kFailure) {
      event.address = ExtentAt(document_, record, "addr");
    } else if (document_.Get(record, "device_free")) {
      event.source_bytes = ExtentAt(document_, record, "device_free") + 1;
    }
    if (event.Is(EventKind::kAllocate) || event.tag == Tag::kFailure) {
      event.label = LabelOf(record, event.label.stream);
    }
    devices_[device].history.push_back(event);
  }

  TextId StreamOf(Value record) {
    return names_->AddText(std::to_string(Integer(record, "stream")));
  }

  Label LabelOf(Value record, TextId stream) {
    Label label;
    if (const Value frames = document_.Get(record, "frames"); frames.kind == Value::kList) {
      const auto [entry, is_new] = stacks_.try_emplace(frames.bits);
      if (is_new) entry->second = ReadFrames(frames);
      label = entry->second;
    }
    label.stream = stream;
    // Only the snapshots that the profiler derives have categories.
    static const absl::flat_hash_map<std::string_view, Role> kRoles = {
        {"parameter", Role::kParameter},
        {"gradient", Role::kGradient},
        {"optimizer_state", Role::kOptimizer},
        {"activation", Role::kActivation},
        {"temporary", Role::kTemporary},
        {"autograd_detail", Role::kTemporary},
        {"input", Role::kOther}};
    const auto role = kRoles.find(Word(record, "category"));
    if (role != kRoles.end()) label.role = role->second;
    return label;
  }

  // Python's frames make the stack. Those of C++ name the op and the autograd node.
  Label ReadFrames(Value frames) {
    Label label;
    for (const Value frame : document_.Items(frames) | std::views::reverse) {
      if (frame.kind != Value::kDict) continue;
      const auto [entry, is_new] = calls_.try_emplace(frame.bits);
      if (is_new) entry->second = ReadFrame(frame);
      const Call& call = entry->second;
      if (label.op == 0) label.op = call.op;
      if (label.node == 0) label.node = call.node;
      if (names_->text(call.function) == "_call_impl") label.pass = Pass::kForward;  // A module's.
      if (call.file != 0 && names_->frame(label.stack).depth < internal::trace::kMaxStackDepth) {
        label.stack = names_->AddFrame(label.stack, call.file, call.function, call.line);
      }
    }
    if (label.node != 0) label.pass = Pass::kBackward;
    return label;
  }

  struct Call {
    TextId file = 0;  // For Python.
    TextId function = 0;
    uint32_t line = 0;
    TextId op = 0;
    TextId node = 0;
  };

  Call ReadFrame(Value frame) {
    const Value file = document_.Get(frame, "filename");
    const Value function = document_.Get(frame, "name");
    const std::string_view path = document_.TextOf(file);
    const std::string_view name = document_.TextOf(function);
    const auto line = static_cast<uint32_t>(Integer(frame, "line"));
    constexpr std::array kNative = {".cpp", ".c", ".cc", ".cu", ".h", ".hpp", ".cuh", ".S", "??"};
    if (!path.empty() && name.find("::") == std::string_view::npos &&
        std::ranges::none_of(kNative, [&](const char* end) { return path.ends_with(end); })) {
      return {Name(file), Name(function), line};
    }
    Call call;
    if (std::string_view op = Between(name, "at::_ops::", "::"); !op.empty()) {
      // An overload's name follows the op's, and mostly starts with a capital: `add_Tensor`.
      const size_t capital = op.find_first_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ");
      if (capital != std::string_view::npos && capital > 1) op = op.substr(0, capital - 1);
      call.op = names_->AddText("aten::" + std::string(op));
    }
    call.node = names_->AddText(
        std::string(name.starts_with("torch::autograd::AccumulateGrad::")
                        ? "AccumulateGrad"
                        : Between(name, "torch::autograd::generated::", "::apply(")));
    return call;
  }

  // What was live and held before the history.
  static std::vector<TraceEvent> Prelude(const SnapshotDevice& device) {
    SegmentSet segments;
    std::map<uint64_t, TraceEvent> blocks;
    for (const TraceEvent& at_end : device.segments) {
      segments.Add(at_end.address, at_end.address + at_end.bytes);
    }
    for (const TraceEvent& at_end : device.blocks) blocks[at_end.address] = at_end;
    for (const TraceEvent& event : device.history | std::views::reverse) {
      const uint64_t end = event.address + event.bytes;
      if (event.Is(EventKind::kAllocate)) blocks.erase(event.address);
      if (event.Is(EventKind::kRelease)) blocks[event.address] = event;
      if (event.Is(EventKind::kHold)) segments.Remove(event.address, end);
      if (event.Is(EventKind::kDrop)) segments.Add(event.address, end);
    }
    std::vector<TraceEvent> events;
    events.reserve(segments.begins().size() + blocks.size() + device.history.size());
    for (const auto& [end, begin] : segments.begins()) {
      events.push_back({TagOf(EventKind::kHold), true});
      events.back().address = begin;
      events.back().bytes = end - begin;
    }
    for (const auto& [address, block] : blocks) {
      events.push_back({.tag = TagOf(EventKind::kAllocate),
                        .is_prelude = true,
                        .label = block.label,
                        .address = address,
                        .bytes = block.bytes});
    }
    return events;
  }

  // Other programs write snapshots too, with blocks that lie closer together.
  static void RoundRequests(std::vector<TraceEvent>& events) {
    const auto is_aligned = [](const TraceEvent& e) { return e.address % kCudaRounding == 0; };
    if (!std::ranges::all_of(events, is_aligned)) return;
    for (TraceEvent& event : events) {
      if (event.Is(EventKind::kAllocate) || event.Is(EventKind::kRelease)) {
        event.bytes = (event.bytes + kCudaRounding - 1) / kCudaRounding * kCudaRounding;
      }
    }
  }

  std::unique_ptr<Reader> Convert(SnapshotDevice& device, Origin origin) {
    std::vector<TraceEvent> events = Prelude(device);
    const bool allocates = std::ranges::any_of(
        device.history, [](const TraceEvent& event) { return event.Is(EventKind::kAllocate); });
    if (!allocates) {
      origin.remark =
          "The snapshot has no history, so this is its last moment and not the run's peak. Call "
          "torch.cuda.memory._record_memory_history() first, to get one, with any request that "
          "fails.";
    } else if (!events.empty()) {
      origin.remark = "The history begins midway, and blocks from before it may have no stack.";
    }
    const uint64_t start = device.history.empty() ? 0 : device.history.front().time;
    origin.has_times = start != 0;
    origin.started = start * 1000;
    std::ranges::sort(device.optimizer_steps);
    auto step_end = std::ranges::lower_bound(device.optimizer_steps, start);
    const bool has_steps = origin.has_times && step_end != device.optimizer_steps.end();
    int64_t step = -1;
    uint64_t time = 0;
    for (TraceEvent event : device.history) {
      bool begins_step = has_steps && step < 0;
      for (; has_steps && event.Is(EventKind::kAllocate) &&
             step_end != device.optimizer_steps.end() && *step_end < event.time;
           ++step_end) {
        begins_step = true;
      }
      const uint64_t elapsed = std::min<uint64_t>(std::max(event.time, start) - start, 1ULL << 50);
      time = origin.has_times ? std::max(time, elapsed * 1000) : time + 1000;
      if (begins_step) {
        if (step >= 0)
          events.push_back({.tag = TagOf(EventKind::kStepEnd), .time = time, .step = step});
        events.push_back({.tag = TagOf(EventKind::kStepBegin), .time = time, .step = ++step});
      }
      event.time = time;
      event.step = step;
      events.push_back(event);
    }
    device = {};
    RoundRequests(events);
    return std::make_unique<ListedReader>(std::move(origin), names_, std::move(events));
  }

  Document& document_;
  std::shared_ptr<Names> names_ = std::make_shared<Names>();
  std::map<int64_t, SnapshotDevice> devices_;
  // By their places in the document, which shares them.
  absl::flat_hash_map<int64_t, TextId> texts_;
  absl::flat_hash_map<int64_t, Call> calls_;
  absl::flat_hash_map<int64_t, Label> stacks_;
};

}  // namespace

absl::StatusOr<Readers> ImportSnapshot(const std::string& path, Document& document) {
  return SnapshotImporter(document).Run(path);
}

}  // namespace aliquot::tools::trace
