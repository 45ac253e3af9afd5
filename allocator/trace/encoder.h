// Turns events into the bytes of a trace.
#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "allocator/system/process_memory.h"
#include "allocator/trace/entry.h"

namespace aliquot::internal::trace {

// Not thread-safe.
class Encoder {
 public:
  // Starts with the header. `started` is in nanoseconds since 1970.
  Encoder(uint64_t process, uint64_t started);

  // `time` is in nanoseconds since the start, and never decreases.
  void Add(const Entry& entry, uint64_t time, uint64_t thread);
  void Add(const ProcessMemory& memory);
  void AddMark(Tag tag) { bytes_ += static_cast<char>(tag); }

  // The whole records since the last Clear().
  std::string_view bytes() const { return bytes_; }
  void Clear() { bytes_.clear(); }

 private:
  struct Call {
    std::string file;
    std::string function;
    int line = 0;
    uint64_t id = 0;
  };

  // These return an id, and first define it if it is new.
  uint64_t TextId(std::string_view text);
  uint64_t TypeId(const Event& event);
  uint64_t StackId(Stack stack);
  uint64_t FrameId(uint64_t caller, const StackFrame& frame);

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
  // The last stack is the first `last_depth_` of these, from the outermost. The next one mostly
  // starts the same way, and comparing is cheaper than hashing.
  std::vector<Call> last_stack_;
  size_t last_depth_ = 0;
};

}  // namespace aliquot::internal::trace
