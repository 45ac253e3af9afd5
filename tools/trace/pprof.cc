#include <array>
#include <map>
#include <set>

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/gzip_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>

#include "aliquot/allocator/status.h"
#include "tools/trace/export.h"
#include "tools/trace/profile.h"

namespace aliquot::tools::trace {
namespace {

// A protobuf message in its wire form, built a field at a time.
class Message {
 public:
  Message& Add(int field, uint64_t value) {
    Put(field << 3);
    Put(value);
    return *this;
  }
  Message& Add(int field, std::string_view bytes) {
    Put(field << 3 | 2);
    Put(bytes.size());
    bytes_ += bytes;
    return *this;
  }
  Message& Add(int field, const Message& message) { return Add(field, message.bytes_); }

  const std::string& bytes() const { return bytes_; }

 private:
  void Put(uint64_t value) {
    char varint[internal::trace::kMaxVarintBytes];
    bytes_.append(varint, internal::trace::PutVarint(value, varint));
  }

  std::string bytes_;
};

// The fields of pprof's Profile message.
enum ProfileField : uint8_t {
  kSampleType = 1,
  kSample = 2,
  kLocation = 4,
  kFunction = 5,
  kStringTable = 6,
  kTimeNanos = 9,
};

struct Sample {
  uint64_t allocations = 0;
  uint64_t allocated_bytes = 0;
  uint64_t peak_blocks = 0;
  uint64_t peak_bytes = 0;
};

class Samples final : public Visitor {
 public:
  explicit Samples(Names& names) : names_(names) {}

  void Appear(const Block& block, Change change) override {
    if (change != Change::kLifetime) return;
    Sample& sample = Of(block);
    ++sample.allocations;
    sample.allocated_bytes += block.bytes;
  }

  Sample& Of(const Block& block) { return by_stack_[names_.AsStack(block.label)]; }
  const std::map<FrameId, Sample>& by_stack() const { return by_stack_; }

 private:
  Names& names_;
  std::map<FrameId, Sample> by_stack_;
};

// Texts keep their ids as indices of the string table. A frame is a location and a function.
Message Encode(const Samples& samples, Names& names, uint64_t time) {
  Message profile;
  for (const auto& [type, unit] :
       std::array<std::pair<const char*, const char*>, 4>{{{"alloc_objects", "count"},
                                                           {"alloc_space", "bytes"},
                                                           {"inuse_objects", "count"},
                                                           {"inuse_space", "bytes"}}}) {
    profile.Add(kSampleType, Message().Add(1, names.AddText(type)).Add(2, names.AddText(unit)));
  }
  std::set<FrameId> frames;
  for (const auto& [stack, sample] : samples.by_stack()) {
    Message message;
    for (FrameId id = stack; id != 0; id = names.frame(id).caller) {
      message.Add(1, id);
      frames.insert(id);
    }
    message.Add(2, sample.allocations).Add(2, sample.allocated_bytes);
    profile.Add(kSample, message.Add(2, sample.peak_blocks).Add(2, sample.peak_bytes));
  }
  for (const FrameId id : frames) {
    const Frame& frame = names.frame(id);
    profile.Add(kLocation, Message().Add(1, id).Add(4, Message().Add(1, id).Add(2, frame.line)));
    // With no system name, pprof does not demangle `<module>` away as template arguments.
    profile.Add(kFunction, Message().Add(1, id).Add(2, frame.function).Add(4, frame.file));
  }
  for (TextId id = 0; id < names.text_count(); ++id) profile.Add(kStringTable, names.text(id));
  profile.Add(kTimeNanos, time);
  return profile;
}

}  // namespace

absl::Status WritePprof(Replay& replay, std::ostream& out) {
  Samples samples(replay.names());
  PeakBlocks peak(replay);
  ALIQUOT_RETURN_IF_ERROR(replay.Run({&samples, &peak}));
  for (const Block& block : peak.blocks()) {
    Sample& sample = samples.Of(block);
    ++sample.peak_blocks;
    sample.peak_bytes += block.bytes;
  }
  const Message profile =
      Encode(samples, replay.names(), replay.reader().started() + replay.peak().time);
  google::protobuf::io::OstreamOutputStream file(&out);
  google::protobuf::io::GzipOutputStream gzip(&file);
  google::protobuf::io::CodedOutputStream(&gzip).WriteString(profile.bytes());
  return absl::OkStatus();
}

}  // namespace aliquot::tools::trace
