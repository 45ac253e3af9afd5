#include "allocator/trace/reader.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "aliquot/allocator/status.h"

namespace aliquot::internal::trace {
namespace {

constexpr size_t kChunkBytes = size_t{256} << 10;
constexpr size_t kMaxRecordBytes = 1 + kMaxVarintBytes + kMaxTextBytes;
constexpr uint64_t kAddressLimit = uint64_t{1} << 61;

inline uint64_t ReadVarint(const char*& at) {
  uint64_t value = 0;
#pragma GCC unroll 10
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(*at++);
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) break;
  }
  return value;
}

class FileReader final : public Reader {
 public:
  FileReader(const std::string& path, ReadBytes read)
      : Reader({.path = path}, std::make_shared<Names>()),
        read_(std::move(read)),
        buffer_(kChunkBytes + kMaxRecordBytes),
        next_(buffer_.data()),
        end_(next_) {}

  absl::Status ReadHeader();
  bool Next(TraceEvent& event) override;

 private:
  void Refill();
  bool ReadText();
  bool ReadFrame();
  bool ReadProcess(TraceEvent& event);
  bool ReadEvent(Tag tag, TraceEvent& event);
  bool CheckWhole();
  bool Damaged(std::string_view cause);

  ReadBytes read_;
  bool ended_ = false;
  bool written_through_ = false;
  uint64_t bytes_read_ = 0;
  uint64_t record_offset_ = 0;
  // Unless the file has ended, [next_, end_) holds a whole record. Zeros follow it, so a record can
  // be decoded first and checked against `end_` once.
  std::vector<char> buffer_;
  const char* next_;
  const char* end_;
  Row row_{};
  std::vector<TextId> texts_ = {0};  // By the file's ids.
  std::vector<FrameId> frames_ = {0};
};

absl::Status FileReader::ReadHeader() {
  Refill();
  ALIQUOT_RETURN_IF_ERROR(status_);
  if (!std::string_view(next_, end_).starts_with(kMagic)) {
    return Invalid(origin_.path, ": not an aliquot trace",
                   next_ == end_ ? ": the file is empty" : "");
  }
  next_ += kMagic.size();
  const uint64_t version = origin_.version = ReadVarint(next_);
  if (version > kVersion) {
    return Unsupported(origin_.path, ": the trace has format version ", version,
                       ", which is newer than this aliquot, which reads version ", kVersion);
  }
  origin_.process = ReadVarint(next_);
  origin_.started = ReadVarint(next_);
  if (next_ > end_) return Invalid(origin_.path, ": the trace was cut off within its header");
  if (version == 0)
    return Invalid(origin_.path, ": not an aliquot trace: there is no format version 0");
  return absl::OkStatus();
}

void FileReader::Refill() {
  if (ended_) return;
  const size_t kept = end_ - next_;
  std::memmove(buffer_.data(), next_, kept);
  const absl::StatusOr<size_t> got = read_(buffer_.data() + kept, kChunkBytes - kept);
  const size_t added = got.value_or(0);
  status_ = got.status();
  ended_ = added < kChunkBytes - kept;
  bytes_read_ += added;
  next_ = buffer_.data();
  end_ = next_ + kept + added;
  std::memset(buffer_.data() + kept + added, 0, kMaxRecordBytes);
}

bool FileReader::Next(TraceEvent& event) {
  while (true) {
    if (end_ - next_ < static_cast<ptrdiff_t>(kMaxRecordBytes)) Refill();
    record_offset_ = bytes_read_ - (end_ - next_);
    if (next_ == end_ && written_through_) return false;
    const auto tag = static_cast<Tag>(*next_++);
    if (!CheckWhole()) return false;
    if (tag >= Tag::kDescribe && tag <= kLastEvent) return ReadEvent(tag, event);
    if (tag == Tag::kProcess) return ReadProcess(event);
    if (tag == Tag::kWriteThrough) {
      written_through_ = true;
      continue;
    }
    if (tag == Tag::kEnd) return next_ != end_ && Damaged("more follows the end mark");
    if (tag != Tag::kText && tag != Tag::kFrame) {
      // A machine that crashes can leave zeros where the last records would have been.
      cut_off_ = tag == Tag::kNone && std::all_of(next_, end_, [](char byte) { return byte == 0; });
      return !cut_off_ && Damaged(Text("unknown record type ", static_cast<int>(tag)));
    }
    if (!(tag == Tag::kText ? ReadText() : ReadFrame())) return false;
  }
}

bool FileReader::ReadText() {
  const uint64_t length = ReadVarint(next_);
  if (!CheckWhole()) return false;
  if (length > kMaxTextBytes) return Damaged(Text("a text is over ", kMaxTextBytes, " bytes"));
  next_ += length;
  if (!CheckWhole()) return false;
  texts_.push_back(names_->AddText({next_ - length, next_}));
  return true;
}

bool FileReader::ReadFrame() {
  const uint64_t caller = ReadVarint(next_);
  const uint64_t file = ReadVarint(next_);
  const uint64_t function = ReadVarint(next_);
  const uint64_t line = ReadVarint(next_);
  if (!CheckWhole()) return false;
  if (caller >= frames_.size() || std::max(file, function) >= texts_.size()) {
    return Damaged("a frame uses an id that is not defined");
  }
  if (names_->frame(frames_[caller]).depth >= kMaxStackDepth) {
    return Damaged(Text("a stack is deeper than ", kMaxStackDepth));
  }
  frames_.push_back(names_->AddFrame(frames_[caller], texts_[file], texts_[function], line));
  return true;
}

bool FileReader::ReadProcess(TraceEvent& event) {
  ProcessMemory memory{.resident = ReadVarint(next_)};
  uint64_t bits = memory.resident;
  for (std::optional<uint64_t>* part : {&memory.peak_resident, &memory.files, &memory.shared}) {
    if (const uint64_t code = ReadVarint(next_); code != 0) bits |= part->emplace(code - 1);
  }
  if (!CheckWhole()) return false;
  if (bits >= kAddressLimit) return Damaged("an address or size is 2^61 or more");
  process_memory_ = memory;
  event = {
      .tag = Tag::kProcess, .time = row_[kTime], .step = static_cast<int64_t>(row_[kStep] - 1)};
  return true;
}

bool FileReader::ReadEvent(Tag tag, TraceEvent& event) {
  const char* at = next_;
  const uint64_t changed = ReadVarint(at);
  const uint64_t time_before = row_[kTime];
  for (uint64_t rest = changed % (1U << kFieldCount); rest != 0; rest &= rest - 1) {
    row_[std::countr_zero(rest)] += UnZigZag(ReadVarint(at));
  }
  next_ = at;
  if (!CheckWhole()) return false;
  if (changed >> kFieldCount != 0) return Damaged("an event has unknown fields");
  if (row_[kTime] < time_before) return Damaged("time runs backwards");
  const auto defined = [&](auto... fields) { return ((row_[fields] < texts_.size()) && ...); };
  if (row_[kStack] >= frames_.size() ||
      !defined(kTensor, kType, kNode, kOp, kSourceTensor, kModule)) {
    return Damaged("an event uses an id that is not defined");
  }
  if (tag != Tag::kFailure && (row_[kAddress] | row_[kBytes]) >= kAddressLimit) {
    return Damaged("an address or size is 2^61 or more");
  }
  if (row_[kPlace] >= kPlaceCount || row_[kReason] > std::numeric_limits<uint8_t>::max()) {
    return Damaged("an event has an unknown place or reason");
  }
  if (row_[kRole] >= kRoleCount || row_[kPass] > static_cast<uint64_t>(Pass::kOptimizer)) {
    return Damaged("an event has an unknown role or pass");
  }
  event = {.tag = tag,
           .time = row_[kTime],
           .thread = row_[kThread],
           .step = static_cast<int64_t>(row_[kStep] - 1),
           .label = {texts_[row_[kTensor]], texts_[row_[kType]], texts_[row_[kNode]],
                     texts_[row_[kOp]], frames_[row_[kStack]], texts_[row_[kModule]], 0,
                     static_cast<Role>(row_[kRole]), static_cast<Pass>(row_[kPass])},
           .slot = static_cast<int64_t>(row_[kSlot] - 1),
           .address = row_[kAddress],
           .bytes = row_[kBytes],
           .place = static_cast<Place>(row_[kPlace]),
           .source_tensor = texts_[row_[kSourceTensor]],
           .source = row_[kSource],
           .source_bytes = row_[kSourceBytes],
           .reason = static_cast<Reason>(row_[kReason])};
  return true;
}

bool FileReader::CheckWhole() {
  cut_off_ = next_ > end_;
  return !cut_off_;
}

bool FileReader::Damaged(std::string_view cause) {
  status_ = Invalid(origin_.path, ": the trace is damaged at byte ", record_offset_, ": ", cause);
  return false;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Reader>> ReadTrace(const std::string& path, ReadBytes read) {
  auto reader = std::make_unique<FileReader>(path, std::move(read));
  ALIQUOT_RETURN_IF_ERROR(reader->ReadHeader());
  return std::unique_ptr<Reader>(std::move(reader));
}

}  // namespace aliquot::internal::trace
