#include <array>
#include <map>
#include <set>

#include <google/protobuf/io/gzip_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>

#include "aliquot/allocator/status.h"
#include "pprof.pb.h"
#include "tools/trace/export.h"
#include "tools/trace/profile.h"

namespace aliquot::tools::trace {
namespace {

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

  // A PyTorch block gains its names late. Leaving them out keeps it in one sample.
  Sample& Of(const Block& block) {
    Label label = block.label;
    if (label.role != Role::kUnknown) label.tensor = 0;
    return by_stack_[names_.AsStack(label)];
  }
  const std::map<FrameId, Sample>& by_stack() const { return by_stack_; }

 private:
  Names& names_;
  std::map<FrameId, Sample> by_stack_;
};

// Texts keep their ids as indices of the string table. A frame is a location and a function.
pprof::Profile Encode(const Samples& samples, Names& names, uint64_t time) {
  pprof::Profile profile;
  for (const auto& [type, unit] :
       std::array<std::pair<const char*, const char*>, 4>{{{"alloc_objects", "count"},
                                                           {"alloc_space", "bytes"},
                                                           {"inuse_objects", "count"},
                                                           {"inuse_space", "bytes"}}}) {
    pprof::ValueType& value_type = *profile.add_sample_type();
    value_type.set_type(names.AddText(type));
    value_type.set_unit(names.AddText(unit));
  }
  std::set<FrameId> frames;
  for (const auto& [stack, sample] : samples.by_stack()) {
    pprof::Sample& message = *profile.add_sample();
    for (FrameId id = stack; id != 0; id = names.frame(id).caller) {
      message.add_location_id(id);
      frames.insert(id);
    }
    for (const uint64_t value :
         {sample.allocations, sample.allocated_bytes, sample.peak_blocks, sample.peak_bytes}) {
      message.add_value(value);
    }
  }
  for (const FrameId id : frames) {
    const Frame& frame = names.frame(id);
    pprof::Location& location = *profile.add_location();
    location.set_id(id);
    pprof::Line& line = *location.add_line();
    line.set_function_id(id);
    line.set_line(frame.line);
    // With no system name, pprof does not demangle `<module>` away as template arguments.
    pprof::Function& function = *profile.add_function();
    function.set_id(id);
    function.set_name(frame.function);
    function.set_filename(frame.file);
  }
  for (TextId id = 0; id < names.text_count(); ++id) profile.add_string_table(names.text(id));
  profile.set_time_nanos(time);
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
  const pprof::Profile profile =
      Encode(samples, replay.names(), replay.reader().origin().started + replay.peak().time);
  google::protobuf::io::OstreamOutputStream file(&out);
  google::protobuf::io::GzipOutputStream gzip(&file);
  if (!profile.SerializeToZeroCopyStream(&gzip)) out.setstate(std::ios::badbit);
  return absl::OkStatus();
}

}  // namespace aliquot::tools::trace
