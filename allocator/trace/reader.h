// Reads the events of a recording in order.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "allocator/system/process_memory.h"
#include "allocator/trace/format.h"
#include "allocator/trace/names.h"

namespace aliquot::internal::trace {

// An Event as it was recorded. Its ranges end below 2^62, unless it is a failure.
struct TraceEvent {
  Tag tag{};
  bool is_prelude = false;  // It only sets up what was there when recording began.
  uint64_t time = 0;        // Nanoseconds since then.
  uint64_t thread = 0;
  int64_t step = -1;
  Label label;
  int64_t slot = -1;
  uint64_t address = 0;
  uint64_t bytes = 0;
  Place place = Place::kHeap;
  TextId source_tensor = 0;
  uint64_t source = 0;
  uint64_t source_bytes = 0;  // In a failure, 1 more than the device had free, if that is known.
  Reason reason = Reason::kNone;

  bool Is(EventKind kind) const { return tag == TagOf(kind); }
};

// Where a recording came from.
struct Origin {
  enum class Kind : uint8_t { kTrace, kSnapshot, kProfile };

  Kind kind = Kind::kTrace;
  std::string path;
  uint64_t version = 0;  // Of a trace.
  uint64_t process = 0;  // 0 if it is not known.
  uint64_t started = 0;  // Nanoseconds since 1970.
  std::string device;    // "cuda:0", in PyTorch's recordings.
  bool has_times = true;
  bool has_held = true;  // Whether it says what the allocator held.
  std::string remark;    // A sentence on what it lacks.
};

// The events of one process or device.
class Reader {
 public:
  virtual ~Reader() = default;

  // False when there are no more events: then see status() and cut_off(). A Tag::kProcess has no
  // fields: see process_memory().
  virtual bool Next(TraceEvent& event) = 0;

  const absl::Status& status() const { return status_; }
  bool cut_off() const { return cut_off_; }  // Events may be missing at the end.
  const Origin& origin() const { return origin_; }
  const ProcessMemory& process_memory() const { return process_memory_; }
  Names& names() { return *names_; }

 protected:
  Reader(Origin origin, std::shared_ptr<Names> names)
      : origin_(std::move(origin)), names_(std::move(names)) {}

  Origin origin_;
  std::shared_ptr<Names> names_;
  absl::Status status_;
  bool cut_off_ = false;
  ProcessMemory process_memory_;
};

// Fills a buffer with the next bytes of a file, and says how many there were: fewer only at its
// end.
using ReadBytes = std::function<absl::StatusOr<size_t>(char* buffer, size_t bytes)>;

// Reads a trace file, and holds only its names in memory. Refuses a file that is no trace, or is of
// a newer version. `path` is for messages.
absl::StatusOr<std::unique_ptr<Reader>> ReadTrace(const std::string& path, ReadBytes read);

}  // namespace aliquot::internal::trace
