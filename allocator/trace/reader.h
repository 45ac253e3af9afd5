// Reads the events of a trace file in order, holding only its names in memory.
#pragma once

#include <chrono>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "allocator/trace/format.h"
#include "allocator/trace/names.h"

namespace aliquot::internal::trace {

// An Event as it was recorded. Its ranges end below 2^62, unless it is a failure.
struct TraceEvent {
  Tag tag{};
  uint64_t time = 0;  // Nanoseconds since recording began.
  uint64_t thread = 0;
  int64_t step = -1;
  Label label;
  int64_t slot = -1;
  uint64_t address = 0;
  uint64_t bytes = 0;
  Place place = Place::kHeap;
  TextId source_tensor = 0;
  uint64_t source = 0;
  uint64_t source_bytes = 0;
  Reason reason = Reason::kNone;

  bool Is(EventKind kind) const { return tag == TagOf(kind); }
};

// Shows its progress if standard error is a terminal and reading takes long.
class Reader {
 public:
  // Refuses a file that is no trace, or is of a newer version.
  static absl::StatusOr<std::unique_ptr<Reader>> Open(const std::string& path);
  ~Reader();

  // False when there are no more events: then see status() and cut_off().
  bool Next(TraceEvent& event);

  const absl::Status& status() const { return status_; }
  bool cut_off() const { return cut_off_; }  // The file ended before its end mark.
  const std::string& path() const { return path_; }
  uint64_t process() const { return process_; }
  uint64_t started() const { return started_; }  // Nanoseconds since 1970.
  Names& names() { return names_; }

 private:
  Reader(std::string path, std::FILE* file);

  absl::Status ReadHeader();
  void Refill();
  bool ReadText();
  bool ReadFrame();
  bool ReadEvent(Tag tag, TraceEvent& event);
  bool CheckWhole();
  bool Damaged(std::string_view cause);
  void ShowProgress();

  std::string path_;
  std::FILE* file_;
  uint64_t file_bytes_ = 0;  // 0 for a pipe.
  uint64_t bytes_read_ = 0;
  uint64_t record_offset_ = 0;
  // Unless the file has ended, [next_, end_) holds a whole record. Zeros follow it, so a record can
  // be decoded first and checked against `end_` once.
  std::vector<char> buffer_;
  const char* next_;
  const char* end_;

  absl::Status status_;
  bool cut_off_ = false;
  uint64_t process_ = 0;
  uint64_t started_ = 0;
  Row row_{};
  Names names_;
  std::vector<TextId> texts_ = {0};  // By the file's ids.
  std::vector<FrameId> frames_ = {0};

  std::chrono::steady_clock::time_point next_progress_;
  bool progress_shown_ = false;
};

std::string_view NameOf(Place place);

}  // namespace aliquot::internal::trace
