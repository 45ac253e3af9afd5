#include "allocator/trace/reader.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <limits>

#include "aliquot/allocator/status.h"
#include "allocator/system/byte_size.h"

namespace aliquot::internal::trace {
namespace {

constexpr size_t kChunkBytes = size_t{256} << 10;
constexpr size_t kMaxRecordBytes = 1 + kMaxVarintBytes + kMaxTextBytes;
constexpr uint64_t kAddressLimit = uint64_t{1} << 61;
constexpr std::chrono::milliseconds kProgressInterval(300);
constexpr const char* kEraseLine = "\r\033[K";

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

}  // namespace

absl::StatusOr<std::unique_ptr<Reader>> Reader::Open(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "rb");
  if (file == nullptr) return Invalid(path, ": ", std::strerror(errno));
  std::unique_ptr<Reader> reader(new Reader(path, file));
  ALIQUOT_RETURN_IF_ERROR(reader->ReadHeader());
  return reader;
}

Reader::Reader(std::string path, std::FILE* file)
    : path_(std::move(path)),
      file_(file),
      buffer_(kChunkBytes + kMaxRecordBytes),
      next_(buffer_.data()),
      end_(next_),
      next_progress_(std::chrono::steady_clock::now() + kProgressInterval) {
  struct stat about{};
  if (fstat(fileno(file_), &about) == 0) file_bytes_ = about.st_size;
}

Reader::~Reader() {
  if (progress_shown_) std::fputs(kEraseLine, stderr);
  std::fclose(file_);
}

absl::Status Reader::ReadHeader() {
  Refill();
  ALIQUOT_RETURN_IF_ERROR(status_);
  if (!std::string_view(next_, end_).starts_with(kMagic)) {
    return Invalid(path_, ": not an aliquot trace", next_ == end_ ? ": the file is empty" : "");
  }
  next_ += kMagic.size();
  const uint64_t version = ReadVarint(next_);
  if (version > kVersion) {
    return Unsupported(path_, ": the trace has format version ", version,
                       ", which is newer than this aliquot, which reads version ", kVersion);
  }
  process_ = ReadVarint(next_);
  started_ = ReadVarint(next_);
  if (next_ > end_) return Invalid(path_, ": the trace was cut off within its header");
  if (version == 0) return Invalid(path_, ": not an aliquot trace: there is no format version 0");
  return absl::OkStatus();
}

void Reader::Refill() {
  if (std::feof(file_) != 0 || !status_.ok()) return;
  const size_t kept = end_ - next_;
  std::memmove(buffer_.data(), next_, kept);
  const size_t added = std::fread(buffer_.data() + kept, 1, kChunkBytes - kept, file_);
  if (std::ferror(file_) != 0) status_ = Invalid(path_, ": ", std::strerror(errno));
  bytes_read_ += added;
  next_ = buffer_.data();
  end_ = next_ + kept + added;
  std::memset(buffer_.data() + kept + added, 0, kMaxRecordBytes);
  ShowProgress();
}

bool Reader::Next(TraceEvent& event) {
  while (true) {
    if (end_ - next_ < static_cast<ptrdiff_t>(kMaxRecordBytes)) Refill();
    record_offset_ = bytes_read_ - (end_ - next_);
    const auto tag = static_cast<Tag>(*next_++);
    if (!CheckWhole()) return false;
    if (tag >= Tag::kPoolGrew && tag <= kLastEvent) return ReadEvent(tag, event);
    if (tag == Tag::kEnd) return next_ != end_ && Damaged("more follows the end mark");
    if (tag != Tag::kText && tag != Tag::kFrame) {
      // A machine that crashes can leave zeros where the last records would have been.
      cut_off_ = tag == Tag::kNone && std::all_of(next_, end_, [](char byte) { return byte == 0; });
      return !cut_off_ && Damaged(Text("unknown record type ", static_cast<int>(tag)));
    }
    if (!(tag == Tag::kText ? ReadText() : ReadFrame())) return false;
  }
}

bool Reader::ReadText() {
  const uint64_t length = ReadVarint(next_);
  if (!CheckWhole()) return false;
  if (length > kMaxTextBytes) return Damaged(Text("a text is over ", kMaxTextBytes, " bytes"));
  next_ += length;
  if (!CheckWhole()) return false;
  texts_.push_back(names_.AddText({next_ - length, next_}));
  return true;
}

bool Reader::ReadFrame() {
  const uint64_t caller = ReadVarint(next_);
  const uint64_t file = ReadVarint(next_);
  const uint64_t function = ReadVarint(next_);
  const uint64_t line = ReadVarint(next_);
  if (!CheckWhole()) return false;
  if (caller >= frames_.size() || std::max(file, function) >= texts_.size()) {
    return Damaged("a frame uses an id that is not defined");
  }
  if (names_.frame(frames_[caller]).depth >= kMaxStackDepth) {
    return Damaged(Text("a stack is deeper than ", kMaxStackDepth));
  }
  frames_.push_back(names_.AddFrame(frames_[caller], texts_[file], texts_[function], line));
  return true;
}

bool Reader::ReadEvent(Tag tag, TraceEvent& event) {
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
  if (row_[kStack] >= frames_.size() || !defined(kTensor, kType, kNode, kOp, kSourceTensor)) {
    return Damaged("an event uses an id that is not defined");
  }
  if (tag != Tag::kFailure && (row_[kAddress] | row_[kBytes]) >= kAddressLimit) {
    return Damaged("an address or size is 2^61 or more");
  }
  if (row_[kPlace] > static_cast<uint64_t>(Place::kReadOnly) ||
      row_[kReason] > std::numeric_limits<uint8_t>::max()) {
    return Damaged("an event has an unknown place or reason");
  }
  event = {.tag = tag,
           .time = row_[kTime],
           .thread = row_[kThread],
           .step = static_cast<int64_t>(row_[kStep] - 1),
           .label = {texts_[row_[kTensor]], texts_[row_[kType]], texts_[row_[kNode]],
                     texts_[row_[kOp]], frames_[row_[kStack]]},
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

bool Reader::CheckWhole() {
  cut_off_ = next_ > end_;
  return !cut_off_;
}

bool Reader::Damaged(std::string_view cause) {
  status_ = Invalid(path_, ": the trace is damaged at byte ", record_offset_, ": ", cause);
  return false;
}

void Reader::ShowProgress() {
  const auto now = std::chrono::steady_clock::now();
  if (std::feof(file_) != 0) {
    if (std::exchange(progress_shown_, false)) std::fputs(kEraseLine, stderr);
  } else if (now >= next_progress_ && isatty(STDERR_FILENO) != 0) {
    next_progress_ = now + kProgressInterval;
    progress_shown_ = true;
    const std::string done = file_bytes_ >= bytes_read_ ? Text(100 * bytes_read_ / file_bytes_, '%')
                                                        : FormatBytes(bytes_read_);
    std::fprintf(stderr, "%sReading the trace: %s", kEraseLine, done.c_str());
  }
}

std::string_view NameOf(Place place) {
  constexpr std::array<std::string_view, 4> kNames = {"heap", "arena", "output", "read-only"};
  return kNames[static_cast<int>(place)];
}

}  // namespace aliquot::internal::trace
