#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "aliquot/allocator/status.h"
#include "tools/trace/export.h"

namespace aliquot::tools::trace {
namespace {

std::string Microseconds(uint64_t nanoseconds) {
  return absl::StrCat(nanoseconds / 1000, ".", absl::Dec(nanoseconds % 1000, absl::kZeroPad3));
}

// Null for an event that is not drawn as an instant.
const char* InstantName(const TraceEvent& event) {
  if (event.tag == Tag::kFailure) return "out of memory";
  if (event.tag == Tag::kPin) return "pinned by a view";
  if (event.Is(EventKind::kCopy)) return "copy";
  if (event.Is(EventKind::kForward)) return "forward";
  if (event.Is(EventKind::kForwardRefused)) return "forward refused";
  if (event.Is(EventKind::kSlice)) return "slice";
  if (event.Is(EventKind::kJoin)) return "join";
  if (event.Is(EventKind::kOutput)) return "output";
  return nullptr;
}

class PerfettoWriter final : public Visitor {
 public:
  PerfettoWriter(const Replay& replay, std::ostream& out)
      : replay_(replay), names_(replay.names()), out_(out) {
    out_ << R"({"displayTimeUnit":"ns","traceEvents":[)" << '\n'
         << R"({"ph":"M","name":"process_name","pid":1,"args":{"name":"aliquot, process )"
         << replay.reader().origin().process << "\"}}";
  }

  void Appear(const Block& block, Change) override {
    Write('b', 0,
          absl::StrCat(Identity(block), Arguments(block.label, block.address, block.bytes),
                       R"(,"place":")", std::string(NameOf(block.place)), "\"}"));
  }

  // What a block was for is known only after it appeared.
  void Vanish(const Block& block, Change) override {
    std::string fields = Identity(block);
    if (const Label& label = block.label; label.role != Role::kUnknown) {
      absl::StrAppend(&fields, Arguments(label, block.address, block.bytes), R"(,"role":)",
                      Quoted(NameOf(label.role)), "}");
    }
    Write('e', 0, fields);
  }

  void Measured(const ProcessMemory& memory) override {
    Write('C', 0, absl::StrCat(R"("name":"process","args":{"resident":)", memory.resident, "}"));
  }

  void Begin() override { WriteLevels(); }

  void Visit(const TraceEvent& event) override {
    const Levels& levels = replay_.now().levels;
    if (levels.live != written_.live || levels.held != written_.held) WriteLevels();
    if (event.Is(EventKind::kStepBegin)) {
      open_steps_.insert(event.step);
      WriteStep('b', event.step);
    } else if (event.Is(EventKind::kStepEnd)) {
      if (open_steps_.erase(event.step) > 0) WriteStep('e', event.step);
    } else if (event.Is(EventKind::kOpBegin)) {
      ++open_ops_[event.thread];
      Write('B', event.thread,
            absl::StrCat(R"("cat":"op","name":)", Name(event.label.node), R"(,"args":{"op":)",
                         Name(event.label.op), "}"));
    } else if (event.Is(EventKind::kOpEnd) && open_ops_[event.thread] > 0) {
      --open_ops_[event.thread];
      Write('E', event.thread, R"("cat":"op")");
    } else if (const char* name = InstantName(event)) {
      Write('i', event.thread,
            absl::StrCat(R"("cat":"event","s":"t","name":")", name, "\"",
                         Arguments(event.label, event.address, event.bytes), R"(,"source":)",
                         Name(event.source_tensor), R"(,"reason":)", Quoted(Describe(event.reason)),
                         "}"));
    }
  }

  // Ends what the end of the range has cut.
  void Finish() {
    for (const int64_t step : open_steps_) WriteStep('e', step);
    for (auto [thread, depth] : open_ops_) {
      while (depth-- > 0) Write('E', thread, R"("cat":"op")");
    }
    out_ << ",\n"
         << R"({"ph":"i","s":"p","pid":1,"tid":1,"name":"peak","ts":)"
         << Microseconds(replay_.peak().time) << R"(,"args":{"bytes":)"
         << replay_.peak().levels.live << "}}\n]}\n";
  }

 private:
  void Write(char phase, uint64_t thread, const std::string& fields) {
    // Thread 0 stands for the process, and a process shares its id with its main thread.
    out_ << absl::StrFormat(",\n{\"ph\":\"%c\",\"pid\":1,\"tid\":%d,\"ts\":%s,%s}", phase,
                            thread + 1, Microseconds(replay_.now().time), fields);
  }

  void WriteLevels() {
    written_ = replay_.now().levels;
    Write('C', 0,
          absl::StrCat(R"("name":"memory","args":{"live":)", written_.live, R"(,"held":)",
                       written_.held, "}"));
  }

  void WriteStep(char phase, int64_t step) {
    Write(
        phase, 0,
        absl::StrFormat(R"("cat":"step","name":"step","id":"s%d","args":{"step":%d})", step, step));
  }

  std::string Name(TextId id) const { return Quoted(names_.text(id)); }

  // Perfetto gives each name a track, so blocks are named by op or line, not by tensor.
  std::string Identity(const Block& block) const {
    std::string name = names_.text(block.label.op);
    if (name.empty() && block.label.stack != 0) {
      name = names_.Describe(names_.frame(block.label.stack).site);
    }
    return absl::StrFormat(R"("cat":"block","name":%s,"id":"%x-%x-%x")",
                           Quoted(name.empty() ? "block" : name), block.since, block.address,
                           block.bytes);
  }

  // The object is left open.
  std::string Arguments(const Label& label, uint64_t address, uint64_t bytes) const {
    std::string text = absl::StrFormat(R"(,"args":{"bytes":%d,"address":"%#x")", bytes, address);
    if (label.tensor != 0) absl::StrAppend(&text, R"(,"tensor":)", Name(label.tensor));
    if (label.type != 0) absl::StrAppend(&text, R"(,"type":)", Name(label.type));
    if (label.node != 0) absl::StrAppend(&text, R"(,"node":)", Name(label.node));
    if (label.module != 0) absl::StrAppend(&text, R"(,"module":)", Name(label.module));
    if (label.stack != 0)
      absl::StrAppend(&text, R"(,"call":)", Quoted(names_.Describe(label.stack)));
    return text;
  }

  const Replay& replay_;
  const Names& names_;
  std::ostream& out_;
  Levels written_;
  absl::flat_hash_set<int64_t> open_steps_;
  absl::flat_hash_map<uint64_t, int64_t> open_ops_;  // How many, by thread.
};

}  // namespace

absl::Status WritePerfetto(Replay& replay, std::ostream& out) {
  PerfettoWriter writer(replay, out);
  ALIQUOT_RETURN_IF_ERROR(replay.Run({&writer}));
  writer.Finish();
  return absl::OkStatus();
}

}  // namespace aliquot::tools::trace
