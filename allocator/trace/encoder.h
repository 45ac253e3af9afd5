// Turns events into the bytes of a trace.
#pragma once

#include <string>
#include <string_view>
#include <tuple>

#include <absl/container/flat_hash_map.h>

#include "aliquot/allocator/trace/recorder.h"
#include "allocator/trace/format.h"

namespace aliquot::internal::trace {

// Not thread-safe.
class Encoder {
 public:
  // Starts with the header. `started` is in nanoseconds since 1970.
  Encoder(uint64_t process, uint64_t started);

  // `time` is in nanoseconds since the start, and never decreases.
  void Add(Tag tag, const Event& event, Stack stack, uint64_t time, uint64_t thread);
  void AddEnd();

  // The whole records since the last Clear().
  std::string_view bytes() const { return bytes_; }
  void Clear() { bytes_.clear(); }

 private:
  // These return an id, and first define it if it is new.
  uint64_t TextId(std::string_view text);
  uint64_t TypeId(const Event& event);
  uint64_t StackId(Stack stack);

  void Put(uint64_t value);
  void ForgetIds();

  std::string bytes_;
  Row previous_{};
  uint64_t text_count_ = 0;
  uint64_t frame_count_ = 0;
  size_t table_bytes_ = 0;  // Roughly what the three tables take.
  absl::flat_hash_map<std::string, uint64_t> texts_;
  absl::flat_hash_map<std::string, uint64_t> types_;  // By `type_key_`.
  absl::flat_hash_map<std::tuple<uint64_t, uint64_t, uint64_t, uint64_t>, uint64_t> frames_;
  std::string type_key_;
};

}  // namespace aliquot::internal::trace
