#include "aliquot/allocator/trace/recorder.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <new>
#include <optional>

#include "aliquot/allocator/status.h"
#include "allocator/system/fork_safe_mutex.h"
#include "allocator/trace/encoder.h"
#include "allocator/trace/file.h"

namespace aliquot {
namespace {

using internal::trace::Encoder;
using internal::trace::Entry;
using internal::trace::RecorderAccess;
using internal::trace::Tag;
using internal::trace::TagOf;

// Records are written out when they fill the buffer, when they have waited, and when live memory
// has passed its old peak by a margin: so the trace of a killed run has the blocks that killed it.
constexpr size_t kBufferBytes = size_t{64} << 10;
constexpr uint64_t kMaxWaitNanoseconds = 10'000'000;
constexpr int64_t kPeakMarginBytes = int64_t{64} << 10;

// The process is measured this often, besides at each peak.
constexpr uint64_t kMeasureNanoseconds = 20'000'000;

template <typename Clock>
uint64_t Nanoseconds() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

// From 1, in the order in which threads first record.
uint64_t ThreadNumber() {
  static std::atomic<uint64_t> count = 0;
  thread_local const uint64_t number = ++count;
  return number;
}

std::string Absolute(const std::string& path) {
  if (path.starts_with('/')) return path;
  const std::unique_ptr<char, decltype(&free)> folder(getcwd(nullptr, 0), &free);
  return folder ? Text(folder.get(), '/', path) : path;
}

std::string WithProcessId(std::string path) {
  const size_t dot = path.rfind('.');
  const bool has_extension = dot != std::string::npos && dot > path.rfind('/') + 1;
  return path.insert(has_extension ? dot : path.size(), Text('.', getpid()));
}

}  // namespace

class TraceRecorder::State {
 public:
  explicit State(const std::string& path) : base_path_(Absolute(path)), path_(path) {
    const internal::Lock lock(mutex_);
    Start();
  }

  ~State() { Close().IgnoreError(); }

  void Record(const Entry& entry) {
    const internal::Lock lock(mutex_);
    Add(entry);
  }

  void MarkStep() {
    const internal::Lock lock(mutex_);
    if (step_ >= 0) Add({.tag = TagOf(EventKind::kStepEnd)});
    ++step_;
    Add({.tag = TagOf(EventKind::kStepBegin)});
  }

  void WriteThrough() {
    const internal::Lock lock(mutex_);
    if (std::exchange(writes_through_, true) || !file_.is_open()) return;
    encoder_->AddMark(Tag::kWriteThrough);
    Flush();
  }

  absl::Status Close() {
    {
      const internal::Lock lock(mutex_);
      if (file_.is_open()) {
        Measure();
        encoder_->AddMark(Tag::kEnd);
        Flush();
      }
      Stop(0);
    }
    return Error();
  }

  absl::Status Error() {
    const internal::Lock lock(mutex_);
    if (error_ == 0) return absl::OkStatus();
    const char* cause = error_ == EBADF ? "the program closed it, and it cannot be opened again"
                                        : std::strerror(error_);
    return absl::DataLossError(Text(path_, ": cannot write the trace: ", cause));
  }

 private:
  void Start() ALIQUOT_REQUIRES(mutex_) {
    if (const int error = file_.Create(Absolute(path_)); error != 0) return Stop(error);
    encoder_.emplace(getpid(), Nanoseconds<std::chrono::system_clock>());
    started_ = Nanoseconds<std::chrono::steady_clock>();
    if (writes_through_) encoder_->AddMark(Tag::kWriteThrough);
    Measure();
    Flush();
  }

  void Stop(int error) ALIQUOT_REQUIRES(mutex_) {
    const int closing = file_.Close();
    if (error_ == 0) error_ = error != 0 ? error : closing;
    awaits_child_file_ = false;
  }

  // The child's file is made by its first event, so a child that only runs a program leaves none.
  // Forked children tend to leave by _exit() or a signal, so theirs is not buffered. `fork` holds
  // the lock.
  void LeaveParent() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const bool recording = file_.is_open() || awaits_child_file_;
    Stop(0);
    error_ = 0;
    writes_through_ = true;
    awaits_child_file_ = recording;
    pooled_ =
        std::max<int64_t>(pooled_ - static_cast<int64_t>(live_), 0);  // Those are the parent's.
    live_ = written_peak_ = measured_peak_ = 0;
    measured_at_ = 0;
  }

  void Add(Entry entry) ALIQUOT_REQUIRES(mutex_) {
    try {
      if (std::exchange(awaits_child_file_, false)) StartInChild();
      if (file_.is_open()) Encode(entry);
    } catch (const std::bad_alloc&) {
      Stop(ENOMEM);
    }
  }

  void StartInChild() ALIQUOT_REQUIRES(mutex_) {
    path_ = WithProcessId(base_path_);
    Start();
    if (!file_.is_open() || pooled_ <= 0) return;
    encoder_->Add({.tag = Tag::kPoolGrew, .event = {.bytes = static_cast<size_t>(pooled_)}}, 0, 0);
  }

  void Encode(Entry& entry) ALIQUOT_REQUIRES(mutex_) {
    const Tag tag = entry.tag;
    const auto bytes = static_cast<uint64_t>(entry.event.bytes);
    if (entry.event.step < 0) entry.event.step = step_;
    const uint64_t time = Nanoseconds<std::chrono::steady_clock>() - started_;
    // A block is not resident until it is written, so a peak is measured just before it passes.
    const bool peak_passes = tag == TagOf(EventKind::kRelease) && Exceeds(measured_peak_);
    if (peak_passes || tag == Tag::kFailure || time - measured_at_ >= kMeasureNanoseconds) {
      if (peak_passes) measured_peak_ = live_;
      measured_at_ = time;
      Measure();
    }
    encoder_->Add(entry, time, ThreadNumber());
    if (tag == TagOf(EventKind::kAllocate)) live_ += bytes;
    if (tag == TagOf(EventKind::kRelease)) live_ -= bytes;
    if (tag == Tag::kPoolGrew) pooled_ += static_cast<int64_t>(bytes);
    if (tag == Tag::kPoolShrank) pooled_ -= static_cast<int64_t>(bytes);
    const bool new_peak = Exceeds(written_peak_);
    if (new_peak) written_peak_ = live_;
    if (new_peak || writes_through_ || tag == Tag::kFailure ||
        encoder_->bytes().size() >= kBufferBytes || time - written_at_ >= kMaxWaitNanoseconds) {
      written_at_ = time;
      Flush();
    }
  }

  bool Exceeds(uint64_t peak) const ALIQUOT_REQUIRES(mutex_) {
    return static_cast<int64_t>(live_ - peak) >= kPeakMarginBytes;
  }

  void Measure() ALIQUOT_REQUIRES(mutex_) {
    if (const auto memory = internal::MeasureProcess()) encoder_->Add(*memory);
  }

  void Flush() ALIQUOT_REQUIRES(mutex_) {
    if (const int error = file_.Append(encoder_->bytes()); error != 0) Stop(error);
    encoder_->Clear();
  }

  const std::string base_path_;  // Of the files of children.
  std::string path_ ALIQUOT_GUARDED_BY(mutex_);
  internal::trace::File file_ ALIQUOT_GUARDED_BY(mutex_);
  int error_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  bool writes_through_ ALIQUOT_GUARDED_BY(mutex_) = false;
  bool awaits_child_file_ ALIQUOT_GUARDED_BY(mutex_) = false;
  std::optional<Encoder> encoder_ ALIQUOT_GUARDED_BY(mutex_);
  int64_t step_ ALIQUOT_GUARDED_BY(mutex_) = -1;
  uint64_t started_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t written_at_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t measured_at_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  // Held by recording allocators, which a child inherits.
  int64_t pooled_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t live_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t written_peak_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  uint64_t measured_peak_ ALIQUOT_GUARDED_BY(mutex_) = 0;
  internal::ForkSafeMutex mutex_{{.in_child = [this] { LeaveParent(); }}};
};

absl::StatusOr<std::unique_ptr<TraceRecorder>> TraceRecorder::Open(const std::string& path) {
  auto state = std::make_unique<State>(path);
  ALIQUOT_RETURN_IF_ERROR(state->Error());
  return std::unique_ptr<TraceRecorder>(new TraceRecorder(std::move(state)));
}

TraceRecorder::TraceRecorder(std::unique_ptr<State> state) : state_(std::move(state)) {}
TraceRecorder::~TraceRecorder() = default;

void TraceRecorder::Record(const Event& event, Stack stack) {
  state_->Record({TagOf(event.kind), event, stack});
}

void TraceRecorder::MarkStep() { state_->MarkStep(); }

absl::Status TraceRecorder::Close() { return state_->Close(); }

void* RecordingAllocator::Allocate(size_t bytes, size_t alignment) {
  return RecorderAccess::Allocate(*this, bytes, alignment,
                                  {.stack = stacks_ ? stacks_() : Stack()});
}

void RecordingAllocator::Deallocate(void* block, size_t bytes, size_t alignment) {
  RecorderAccess::Deallocate(*this, block, bytes, alignment, {});
}

size_t RecordingAllocator::Trim() {
  const size_t trimmed = upstream_.Trim();
  RecordHeld();
  return trimmed;
}

void RecordingAllocator::RecordHeld() {
  const size_t now = upstream_.Stats().held_bytes;
  const size_t before = held_.exchange(now, std::memory_order_relaxed);
  if (now == before) return;
  RecorderAccess::Record(recorder_,
                         {.tag = now > before ? Tag::kPoolGrew : Tag::kPoolShrank,
                          .event = {.bytes = now > before ? now - before : before - now}});
}

namespace internal::trace {

void RecorderAccess::Record(TraceRecorder& recorder, const Entry& entry) {
  recorder.state_->Record(entry);
}

void RecorderAccess::WriteThrough(TraceRecorder& recorder) { recorder.state_->WriteThrough(); }

void* RecorderAccess::Allocate(RecordingAllocator& adaptor, size_t bytes, size_t alignment,
                               Entry entry) {
  void* block = adaptor.upstream_.Allocate(bytes, alignment);
  adaptor.RecordHeld();
  entry.tag = block != nullptr ? TagOf(EventKind::kAllocate) : Tag::kFailure;
  entry.event.address = block;
  entry.event.bytes = bytes;
  Record(adaptor.recorder_, entry);
  return block;
}

void RecorderAccess::Deallocate(RecordingAllocator& adaptor, void* block, size_t bytes,
                                size_t alignment, Entry entry) {
  entry.tag = TagOf(EventKind::kRelease);
  entry.event.address = block;
  entry.event.bytes = bytes;
  Record(adaptor.recorder_, entry);  // First: another thread may get the block once it is back.
  adaptor.upstream_.Deallocate(block, bytes, alignment);
  adaptor.RecordHeld();
}

}  // namespace internal::trace
}  // namespace aliquot
