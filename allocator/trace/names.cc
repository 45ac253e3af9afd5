#include "allocator/trace/names.h"

#include <algorithm>
#include <array>
#include <bit>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

namespace aliquot::internal::trace {
namespace {

// The length of the UTF-8 character that `text` starts with, or 0 if it is malformed.
size_t CharacterBytes(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t length = std::countl_one(lead);
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7f >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr std::array<uint32_t, 5> kLeastOfLength = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code < kLeastOfLength[length] || code > 0x10ffff || surrogate ? 0 : length;
}

}  // namespace

bool IsInstalled(std::string_view file) {
  constexpr std::array kMarks = {"/site-packages/", "/dist-packages/", "/lib/python", "<frozen "};
  return std::ranges::any_of(
      kMarks, [&](const char* mark) { return file.find(mark) != std::string_view::npos; });
}

std::string_view NameOf(Place place) {
  constexpr std::array<std::string_view, kPlaceCount> kNames = {
      "heap", "arena", "output", "read-only", "mapped file", "shared memory", "other allocator"};
  return kNames[static_cast<int>(place)];
}

std::string_view NameOf(Role role) {
  constexpr std::array<std::string_view, kRoleCount> kNames = {
      "unknown", "parameter", "gradient", "optimizer", "activation", "temporary", "other"};
  return kNames[static_cast<int>(role)];
}

Names::Names() : frames_(1) { AddText(""); }

TextId Names::AddText(std::string text) {
  for (size_t at = 0; at < text.size();) {
    const size_t length = CharacterBytes(std::string_view(text).substr(at));
    if (length == 0) text[at] = '?';
    at += std::max<size_t>(length, 1);
  }
  if (const auto known = text_ids_.find(text); known != text_ids_.end()) return known->second;
  const auto id = static_cast<TextId>(texts_.size());
  is_installed_.push_back(IsInstalled(text));
  return text_ids_[texts_.emplace_back(std::move(text))] = id;
}

FrameId Names::AddFrame(FrameId caller, TextId file, TextId function, uint32_t line) {
  const auto id = static_cast<FrameId>(frames_.size());
  const auto [entry, is_new] = frame_ids_.try_emplace({caller, file, function, line}, id);
  if (!is_new) return entry->second;
  const Frame outer = frames_[caller];
  const bool installed = is_installed_[file];
  frames_.push_back(
      {caller, file, function, line, outer.depth + 1, id, !installed || outer.reaches_user_code});
  if (caller != 0) {
    const FrameId site =
        installed && outer.reaches_user_code ? outer.site : AddFrame(0, file, function, line);
    frames_[id].site = site;
  }
  return id;
}

std::string Names::Describe(FrameId id) const {
  const Frame& call = frame(id);
  return absl::StrCat(text(call.file), ":", call.line, " (", text(call.function), ")");
}

FrameId Names::AsStack(const Label& label) {
  FrameId stack = label.stack;
  if (label.module != 0) stack = AddFrame(stack, 0, label.module, 0);
  if (label.op != 0) stack = AddFrame(stack, 0, label.op, 0);
  if (label.node != 0) stack = AddFrame(stack, label.op, label.node, 0);
  if (label.tensor != 0 && label.tensor != label.node) {
    stack = AddFrame(stack, label.type, label.tensor, 0);
  }
  return stack != 0 ? stack : AddFrame(0, 0, AddText("(unknown)"), 0);
}

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (static_cast<uint8_t>(c) < ' ' || c == '"' || c == '\\' || c == '<') {
      absl::StrAppendFormat(&quoted, "\\u%04x", c);
    } else {
      quoted += c;
    }
  }
  return quoted += '"';
}

}  // namespace aliquot::internal::trace
