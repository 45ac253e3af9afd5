// The profiler writes each allocation as an instant, with the allocator's totals. The spans of the
// same thread that cover the instant give its op, its autograd node, its module and its stack.
#include <algorithm>
#include <cmath>
#include <map>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/numbers.h>

#include "aliquot/allocator/status.h"
#include "tools/trace/import/import.h"

namespace aliquot::tools::trace {
namespace {

// Times are in microseconds.
struct ProfilerRecord {
  double begin = 0;
  double end = 0;
  int64_t thread = 0;
  Value value;
  bool is_span = false;
};

class ProfileImporter {
 public:
  explicit ProfileImporter(Document& document) : document_(document) {}

  absl::StatusOr<Readers> Run(const std::string& path) {
    const std::vector<ProfilerRecord> records = SortedRecords();
    for (const ProfilerRecord& record : records) {
      std::vector<Span>& open = open_[record.thread];
      const auto is_over = [&](const Span& span) {
        return span.end < record.begin || (record.is_span && span.end == record.begin);
      };
      while (!open.empty() && is_over(open.back())) open.pop_back();
      const Label outer = open.empty() ? Label() : open.back().label;
      time_ = static_cast<uint64_t>(std::min(record.begin - records.front().begin, 1e15) * 1000);
      if (record.is_span) {
        open.push_back({record.end, Within(outer, record.value)});
      } else {
        ReadInstant(record.value, outer);
      }
    }
    ALIQUOT_RETURN_IF_ERROR(document_.status());
    if (devices_.empty()) {
      return Invalid("not an aliquot trace, and as a profile it has no memory events: give ",
                     "torch.profiler.profile `profile_memory=True`");
    }
    Readers readers;
    readers.reserve(devices_.size());
    for (auto& [name, device] : devices_) readers.push_back(Finish(path, name, device));
    return readers;
  }

 private:
  struct Span {
    double end = 0;
    Label label;
  };
  struct Device {
    std::vector<TraceEvent> events;
    std::vector<uint64_t> old_sizes;  // Of the blocks that were released, and made earlier.
    uint64_t old_bytes = 0;
    absl::flat_hash_set<uint64_t> live;  // Addresses.
    uint64_t allocated_before = 0;
    uint64_t reserved = 0;
    int64_t step = -1;
  };

  // What was made before the profile lies at addresses of our own, above all real ones.
  static constexpr uint64_t kOldBlocks = uint64_t{1} << 60;

  std::string_view Word(Value dict, std::string_view key) {
    return document_.TextOf(document_.Get(dict, key));
  }
  int64_t Integer(Value dict, std::string_view key, int64_t otherwise = 0) {
    return std::clamp<int64_t>(Document::IntegerOf(document_.Get(dict, key)).value_or(otherwise),
                               -(int64_t{1} << 50), int64_t{1} << 50);
  }
  TextId Name(std::string_view text) { return names_->AddText(std::string(text)); }

  std::vector<ProfilerRecord> SortedRecords() {
    const Value root = document_.root();
    const Value list = root.kind == Value::kList ? root : document_.Get(root, "traceEvents");
    std::vector<ProfilerRecord> records;
    for (const Value event : document_.Items(list)) {
      const std::string_view name = Word(event, "name");
      const std::string_view category = Word(event, "cat");
      const bool is_span =
          Word(event, "ph") == "X" &&
          (category == "cpu_op" || category == "python_function" || category == "user_annotation");
      if (!is_span && name != "[memory]" && name != "[OutOfMemory]") continue;
      const double begin = Document::NumberOf(document_.Get(event, "ts")).value_or(NAN);
      const double end = begin + Document::NumberOf(document_.Get(event, "dur")).value_or(0);
      if (!std::isfinite(end)) {
        document_.Fail(Invalid("an event has no time"));
        return {};
      }
      records.push_back({begin, end, document_.Get(event, "tid").bits, event, is_span});
    }
    std::ranges::stable_sort(records, {}, [](const ProfilerRecord& record) {
      return std::tuple(record.begin, !record.is_span, -record.end);
    });
    return records;
  }

  // The label of what happens inside a span.
  Label Within(Label label, Value span) {
    std::string_view name = Word(span, "name");
    const auto consume = [&](std::string_view prefix) {
      const bool found = name.starts_with(prefix);
      if (found) name.remove_prefix(prefix.size());
      return found;
    };
    const std::string_view category = Word(span, "cat");
    const int64_t number = Integer(document_.Get(span, "args"), "Sequence number", -1);
    if (consume("ProfilerStep#")) {
      ++step_;
    } else if (consume("nn.Module: ")) {
      label.pass = Pass::kForward;
      const std::string& outer = names_->text(label.module);
      const std::string path = Text(outer, outer.empty() ? "" : ".", name);
      label.module = Name(std::string_view(path).substr(0, internal::trace::kMaxTextBytes));
    } else if (category == "python_function") {
      AddCall(name, label);
    } else if (consume("autograd::engine::evaluate_function: ")) {
      consume("torch::autograd::");
      const Label cause = number >= 0 ? causes_[number] : Label();
      label = {.node = Name(name),
               .stack = cause.stack != 0 ? cause.stack : label.stack,
               .module = cause.module,
               .pass = Pass::kBackward};
    } else if (category == "cpu_op" && name.find("::") != std::string_view::npos &&
               !name.starts_with("torch::autograd::")) {
      if (label.op == 0) label.op = Name(name);
      if (number >= 0 && label.node == 0) causes_[number] = label;
    }
    return label;
  }

  // From "train.py(12): main". The line is where the function starts, which is all that is known.
  void AddCall(std::string_view name, Label& label) {
    const size_t close = name.find("): ");
    const size_t open = name.rfind('(', close);
    uint32_t line = 0;
    if (close == std::string_view::npos || open == std::string_view::npos ||
        !absl::SimpleAtoi(std::string(name.substr(open + 1, close - open - 1)), &line) ||
        names_->frame(label.stack).depth >= internal::trace::kMaxStackDepth) {
      return;
    }
    // The profiler strips the folders of `sys.path`, by which a package's files are known.
    const std::string_view file = name.substr(0, open);
    const TextId path = Name(Text(file.starts_with("torch/") ? "/site-packages/" : "", file));
    label.stack = names_->AddFrame(label.stack, path, Name(name.substr(close + 3)), line);
  }

  void ReadInstant(Value instant, const Label& label) {
    const Value args = document_.Get(instant, "args");
    const int64_t type = Integer(args, "Device Type");
    Device& device = devices_[type == 0 ? "cpu"
                                        : Text(type == 1 ? "cuda" : Text("device", type), ':',
                                               Integer(args, "Device Id"))];
    const bool failed = Word(instant, "name") != "[memory]";
    const int64_t change = Integer(args, "Bytes");
    const auto bytes = static_cast<uint64_t>(std::abs(change));
    if (device.events.empty()) {
      device.allocated_before =
          std::max<int64_t>(Integer(args, "Total Allocated") - (failed ? 0 : change), 0);
    }
    const auto add = [&](Tag tag, uint64_t address, uint64_t size) {
      device.events.push_back({.tag = tag,
                               .time = time_,
                               .step = device.step,
                               .label = label,
                               .address = address,
                               .bytes = size});
    };
    if (device.step != step_) {
      if (device.step >= 0) add(TagOf(EventKind::kStepEnd), 0, 0);
      device.step = step_;
      add(TagOf(EventKind::kStepBegin), 0, 0);
    }
    const uint64_t reserved = std::max<int64_t>(Integer(args, "Total Reserved"), 0);
    if (reserved > device.reserved) add(Tag::kPoolGrew, 0, reserved - device.reserved);
    if (reserved < device.reserved) add(Tag::kPoolShrank, 0, device.reserved - reserved);
    device.reserved = reserved;
    if (failed) return add(Tag::kFailure, 0, bytes);
    const uint64_t address = ExtentAt(document_, args, "Addr");
    if (change >= 0) {
      device.live.insert(address);
      add(TagOf(EventKind::kAllocate), address, bytes);
    } else if (device.live.erase(address) > 0) {
      add(TagOf(EventKind::kRelease), address, bytes);
    } else if (device.old_bytes + bytes < kOldBlocks / 2) {
      add(TagOf(EventKind::kRelease), kOldBlocks + device.old_bytes, bytes);
      device.old_sizes.push_back(bytes);
      device.old_bytes += bytes;
    }
  }

  std::unique_ptr<Reader> Finish(const std::string& path, const std::string& name, Device& device) {
    if (device.allocated_before > device.old_bytes) {
      device.old_sizes.push_back(device.allocated_before - device.old_bytes);
    }
    std::vector<TraceEvent> events;
    events.reserve(device.old_sizes.size() + device.events.size());
    uint64_t address = kOldBlocks;
    for (const uint64_t bytes : device.old_sizes) {
      events.push_back({.tag = TagOf(EventKind::kAllocate),
                        .is_prelude = true,
                        .address = address,
                        .bytes = bytes});
      address += bytes;
    }
    events.insert(events.end(), device.events.begin(), device.events.end());
    const bool has_held = std::ranges::any_of(
        events, [](const TraceEvent& event) { return event.tag == Tag::kPoolGrew; });
    Origin origin{
        .kind = Origin::Kind::kProfile, .path = path, .device = name, .has_held = has_held};
    if (name == "cpu") origin.remark = "The profiler does not see what was made before it started.";
    return std::make_unique<ListedReader>(std::move(origin), names_, std::move(events));
  }

  Document& document_;
  std::shared_ptr<Names> names_ = std::make_shared<Names>();
  std::map<std::string, Device> devices_;
  absl::flat_hash_map<int64_t, std::vector<Span>> open_;  // By thread.
  absl::flat_hash_map<int64_t, Label> causes_;            // By the number of an autograd node.
  uint64_t time_ = 0;
  int64_t step_ = -1;
};

}  // namespace

absl::StatusOr<Readers> ImportProfile(const std::string& path, Document& document) {
  return ProfileImporter(document).Run(path);
}

}  // namespace aliquot::tools::trace
