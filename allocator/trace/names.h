// The texts and stack frames of a trace, each stored once.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "allocator/trace/format.h"

namespace aliquot::internal::trace {

// Equal contents have equal ids, and 0 is the empty one.
using TextId = uint32_t;
using FrameId = uint32_t;

struct Frame {
  FrameId caller = 0;
  TextId file = 0;
  TextId function = 0;
  uint32_t line = 0;
  uint32_t depth = 0;
  // The line to blame, as a frame with no caller: the innermost one outside installed packages, or
  // failing that the innermost.
  FrameId site = 0;
  bool reaches_user_code = false;
};

// Who made some bytes, and what they hold.
struct Label {
  TextId tensor = 0;
  TextId type = 0;
  TextId node = 0;
  TextId op = 0;
  FrameId stack = 0;
  TextId module = 0;
  TextId stream = 0;  // Of a device.
  Role role = Role::kUnknown;
  Pass pass = Pass::kNone;
};

class Names {
 public:
  Names();

  // Bytes that are not UTF-8 become '?', so every text is fit for JSON, pickle and protobuf.
  TextId AddText(std::string text);
  FrameId AddFrame(FrameId caller, TextId file, TextId function, uint32_t line);

  const std::string& text(TextId id) const { return texts_[id]; }
  const Frame& frame(FrameId id) const { return frames_[id]; }
  size_t text_count() const { return texts_.size(); }

  // "train.py:12 (main)".
  std::string Describe(FrameId id) const;

  // The stack of `label` with its op, node and tensor as further calls, for viewers that know only
  // stacks. Never empty.
  FrameId AsStack(const Label& label);

 private:
  std::deque<std::string> texts_;
  std::vector<bool> is_installed_;  // For each text: whether it is the path of a package's file.
  std::vector<Frame> frames_;
  absl::flat_hash_map<std::string_view, TextId> text_ids_;
  absl::flat_hash_map<std::tuple<FrameId, TextId, TextId, uint32_t>, FrameId> frame_ids_;
};

// Whether a file belongs to an installed package or to Python, and not to the user.
bool IsInstalled(std::string_view file);

std::string_view NameOf(Place place);
std::string_view NameOf(Role role);

// A JSON string that is also safe inside an HTML script element.
std::string Quoted(std::string_view text);

}  // namespace aliquot::internal::trace
