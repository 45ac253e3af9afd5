// Turns PyTorch's own recordings into the events of a trace.
#pragma once

#include "tools/trace/import/document.h"
#include "tools/trace/input.h"
#include "tools/trace/replay.h"

namespace aliquot::tools::trace {

// Each gives a reader for every device that has memory, and fails if none has. The readers do not
// refer to the document.
absl::StatusOr<Readers> ImportSnapshot(const std::string& path, Document& document);
absl::StatusOr<Readers> ImportProfile(const std::string& path, Document& document);

// Events that are all in memory.
class ListedReader final : public Reader {
 public:
  ListedReader(Origin origin, std::shared_ptr<Names> names, std::vector<TraceEvent> events)
      : Reader(std::move(origin), std::move(names)), events_(std::move(events)) {}

  bool Next(TraceEvent& event) override {
    if (next_ == events_.size()) return false;
    event = events_[next_++];
    return true;
  }

 private:
  std::vector<TraceEvent> events_;
  size_t next_ = 0;
};

// An address or a size, which must lie below 2^60. If it does not, the document fails.
inline uint64_t ExtentAt(Document& document, Value dict, std::string_view key) {
  const int64_t value = Document::IntegerOf(document.Get(dict, key)).value_or(-1);
  if (value >= 0 && value < int64_t{1} << 60) return value;
  document.Fail(absl::InvalidArgumentError("a record's `" + std::string(key) +
                                           "` is missing, or is no address or size"));
  return 0;
}

}  // namespace aliquot::tools::trace
