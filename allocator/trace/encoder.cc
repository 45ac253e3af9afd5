#include "allocator/trace/encoder.h"

#include <algorithm>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace aliquot::internal::trace {
namespace {

// Past this the tables start afresh, and what recurs is defined again under a new id.
constexpr size_t kMaxTableBytes = size_t{16} << 20;
constexpr size_t kTableEntryBytes = 96;

}  // namespace

Encoder::Encoder(uint64_t process, uint64_t started) : bytes_(kMagic) {
  Put(kVersion);
  Put(process);
  Put(started);
}

void Encoder::Add(const Entry& entry, uint64_t time, uint64_t thread) {
  const Event& event = entry.event;
  if (table_bytes_ > kMaxTableBytes) ForgetIds();
  Row row;
  row[kTime] = time;
  row[kAddress] = reinterpret_cast<uintptr_t>(event.address);
  row[kBytes] = event.bytes;
  row[kStack] = StackId(entry.stack);
  row[kTensor] = TextId(event.tensor);
  row[kType] = TypeId(event);
  row[kPlace] = static_cast<uint64_t>(event.place);
  row[kNode] = TextId(event.node);
  row[kOp] = TextId(event.op);
  row[kSlot] = static_cast<uint64_t>(event.slot) + 1;
  row[kSource] = reinterpret_cast<uintptr_t>(event.source);
  row[kSourceBytes] = event.source_bytes;
  row[kSourceTensor] = TextId(event.source_tensor);
  row[kReason] = static_cast<uint64_t>(event.reason);
  row[kStep] = static_cast<uint64_t>(event.step) + 1;
  row[kThread] = thread;
  row[kModule] = TextId(entry.module);
  row[kRole] = static_cast<uint64_t>(entry.role);
  row[kPass] = static_cast<uint64_t>(entry.pass);

  char differences[kFieldCount * kMaxVarintBytes];
  char* end = differences;
  uint64_t changed = 0;
  for (int field = 0; field < kFieldCount; ++field) {
    if (row[field] == previous_[field]) continue;
    changed |= uint64_t{1} << field;
    end = PutVarint(ZigZag(row[field] - previous_[field]), end);
  }
  previous_ = row;
  AddMark(entry.tag);
  Put(changed);
  bytes_.append(differences, end - differences);
}

void Encoder::Add(const ProcessMemory& memory) {
  AddMark(Tag::kProcess);
  Put(memory.resident);
  for (const auto& part : {memory.peak_resident, memory.files, memory.shared}) {
    Put(part ? *part + 1 : 0);
  }
}

uint64_t Encoder::TextId(std::string_view text) {
  if (text.empty()) return 0;
  text = text.substr(0, kMaxTextBytes);
  const auto known = texts_.find(absl::string_view(text.data(), text.size()));
  if (known != texts_.end()) return known->second;
  bytes_ += static_cast<char>(Tag::kText);
  Put(text.size());
  bytes_ += text;
  table_bytes_ += kTableEntryBytes + text.size();
  return texts_[std::string(text)] = ++text_count_;
}

uint64_t Encoder::TypeId(const Event& event) {
  if (event.dtype.empty()) return 0;
  type_key_ = event.dtype;
  type_key_ += '\0';
  type_key_.append(reinterpret_cast<const char*>(event.shape.data()), event.shape.size_bytes());
  const auto [entry, is_new] = types_.try_emplace(type_key_);
  if (is_new) {
    table_bytes_ += kTableEntryBytes + type_key_.size();
    entry->second =
        TextId(absl::StrCat(std::string(event.dtype), "[", absl::StrJoin(event.shape, ","), "]"));
  }
  return entry->second;
}

uint64_t Encoder::StackId(Stack stack) {
  const size_t depth = std::min(stack.size(), kMaxStackDepth);
  if (last_stack_.size() < depth) last_stack_.resize(depth);
  uint64_t caller = 0;
  for (size_t level = 0; level < depth; ++level) {
    const StackFrame& frame = stack[depth - 1 - level];
    Call& call = last_stack_[level];
    if (level >= last_depth_ || call.line != frame.line || call.function != frame.function ||
        call.file != frame.file) {
      call.file = frame.file;
      call.function = frame.function;
      call.line = frame.line;
      call.id = FrameId(caller, frame);
      last_depth_ = level + 1;
    }
    caller = call.id;
  }
  return caller;
}

uint64_t Encoder::FrameId(uint64_t caller, const StackFrame& frame) {
  const uint64_t file = TextId(frame.file);
  const uint64_t function = TextId(frame.function);
  const uint64_t line = std::max(frame.line, 0);
  const auto [entry, is_new] = frames_.try_emplace({caller, file, function, line});
  if (is_new) {
    entry->second = ++frame_count_;
    table_bytes_ += kTableEntryBytes;
    AddMark(Tag::kFrame);
    for (const uint64_t value : {caller, file, function, line}) Put(value);
  }
  return entry->second;
}

void Encoder::Put(uint64_t value) {
  char varint[kMaxVarintBytes];
  bytes_.append(varint, PutVarint(value, varint) - varint);
}

void Encoder::ForgetIds() {
  texts_.clear();
  types_.clear();
  frames_.clear();
  table_bytes_ = 0;
  last_depth_ = 0;
}

}  // namespace aliquot::internal::trace
