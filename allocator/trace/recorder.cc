#include "aliquot/allocator/trace/recorder.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>
#include <optional>
#include <vector>

#include "aliquot/allocator/status.h"
#include "allocator/trace/encoder.h"

namespace aliquot {
namespace {

using internal::trace::Encoder;
using internal::trace::Tag;
using internal::trace::TagOf;

// Records are written out when they fill the buffer, when they have waited, and when live memory
// has passed its old peak by a margin: so the trace of a killed run has the blocks that killed it.
constexpr size_t kBufferBytes = size_t{64} << 10;
constexpr uint64_t kMaxWaitNanoseconds = 10'000'000;
constexpr int64_t kPeakMarginBytes = int64_t{64} << 10;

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

// Returns 0 or the error's number. A closed pipe and a limit on file size also raise signals that
// would end the process, so those are held back and discarded.
int WriteAll(int file, std::string_view bytes) {
  sigset_t fatal;
  sigset_t original;
  sigemptyset(&fatal);
  sigaddset(&fatal, SIGPIPE);
  sigaddset(&fatal, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &fatal, &original);
  int error = 0;
  while (!bytes.empty() && error == 0) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno != EINTR) {
      error = errno;
    }
  }
  if (error == EPIPE || error == EFBIG) {
    const timespec no_wait{};
    sigtimedwait(&fatal, nullptr, &no_wait);
  }
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
  return error;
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
  explicit State(const std::string& path) : path_(path), base_path_(Absolute(path)) {
    Start();
    Registry& registry = Registry::Get();
    const std::lock_guard lock(registry.mutex);
    registry.states.push_back(this);
  }

  ~State() {
    Close().IgnoreError();
    Registry& registry = Registry::Get();
    const std::lock_guard lock(registry.mutex);
    std::erase(registry.states, this);
  }

  void Record(Tag tag, const Event& event, Stack stack = {}) {
    const std::lock_guard lock(mutex_);
    Add(tag, event, stack);
  }

  void MarkStep() {
    const std::lock_guard lock(mutex_);
    if (step_ >= 0) Add(TagOf(EventKind::kStepEnd), {}, {});
    ++step_;
    Add(TagOf(EventKind::kStepBegin), {}, {});
  }

  absl::Status Close() {
    const std::lock_guard lock(mutex_);
    if (file_ >= 0) {
      encoder_->AddEnd();
      Flush();
    }
    Stop(0);
    return Error();
  }

  // Needs the lock, or sole ownership.
  absl::Status Error() const {
    if (error_ == 0) return absl::OkStatus();
    return absl::DataLossError(Text(path_, ": cannot write the trace: ", std::strerror(error_)));
  }

 private:
  // Every recorder is locked across a fork, so that the child finds each in one piece.
  struct Registry {
    static Registry& Get() {
      static Registry* const registry = [] {
        pthread_atfork(Lock, Unlock, UnlockInChild);
        return new Registry;
      }();
      return *registry;
    }
    static void Lock() {
      Get().mutex.lock();
      for (State* state : Get().states) state->mutex_.lock();
    }
    static void Unlock() {
      for (State* state : Get().states) state->mutex_.unlock();
      Get().mutex.unlock();
    }
    static void UnlockInChild() {
      for (State* state : Get().states) state->LeaveParent();
      Unlock();
    }

    std::mutex mutex;
    std::vector<State*> states;
  };

  void Start() {
    file_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (file_ < 0) return Stop(errno);
    encoder_.emplace(getpid(), Nanoseconds<std::chrono::system_clock>());
    started_ = Nanoseconds<std::chrono::steady_clock>();
    Flush();
  }

  void Stop(int error) {
    if (file_ >= 0 && close(std::exchange(file_, -1)) != 0 && error == 0) error = errno;
    if (error_ == 0) error_ = error;
    awaits_child_file_ = false;
  }

  // The child's file is made by its first event, so a child that only runs a program leaves none.
  void LeaveParent() {
    const bool recording = file_ >= 0 || awaits_child_file_;
    Stop(0);
    error_ = 0;
    in_child_ = true;
    awaits_child_file_ = recording;
  }

  void Add(Tag tag, Event event, Stack stack) try {
    if (std::exchange(awaits_child_file_, false)) {
      path_ = WithProcessId(base_path_);
      Start();
      if (file_ >= 0 && pooled_ > 0) {
        encoder_->Add(Tag::kPoolGrew, {.bytes = static_cast<size_t>(pooled_)}, {}, 0, 0);
      }
    }
    if (file_ < 0) return;
    if (event.step < 0) event.step = step_;
    const uint64_t time = Nanoseconds<std::chrono::steady_clock>() - started_;
    encoder_->Add(tag, event, stack, time, ThreadNumber());
    if (tag == TagOf(EventKind::kAllocate)) live_ += event.bytes;
    if (tag == TagOf(EventKind::kRelease)) live_ -= event.bytes;
    if (tag == Tag::kPoolGrew) pooled_ += event.bytes;
    if (tag == Tag::kPoolShrank) pooled_ -= event.bytes;
    const bool new_peak = static_cast<int64_t>(live_ - written_peak_) >= kPeakMarginBytes;
    if (new_peak) written_peak_ = live_;
    // Forked children tend to leave by _exit(), so theirs is not buffered.
    if (new_peak || in_child_ || tag == Tag::kFailure || encoder_->bytes().size() >= kBufferBytes ||
        time - written_at_ >= kMaxWaitNanoseconds) {
      written_at_ = time;
      Flush();
    }
  } catch (const std::bad_alloc&) {
    Stop(ENOMEM);
  }

  void Flush() {
    if (const int error = WriteAll(file_, encoder_->bytes()); error != 0) Stop(error);
    encoder_->Clear();
  }

  std::mutex mutex_;  // Guards what follows.
  std::string path_;
  const std::string base_path_;  // Of the files of children.
  int file_ = -1;
  int error_ = 0;
  bool in_child_ = false;
  bool awaits_child_file_ = false;
  std::optional<Encoder> encoder_;
  int64_t step_ = -1;
  uint64_t started_ = 0;
  uint64_t written_at_ = 0;
  int64_t pooled_ = 0;  // Held by recording allocators, which a child inherits.
  uint64_t live_ = 0;
  uint64_t written_peak_ = 0;
};

absl::StatusOr<std::unique_ptr<TraceRecorder>> TraceRecorder::Open(const std::string& path) {
  auto state = std::make_unique<State>(path);
  ALIQUOT_RETURN_IF_ERROR(state->Error());
  return std::unique_ptr<TraceRecorder>(new TraceRecorder(std::move(state)));
}

TraceRecorder::TraceRecorder(std::unique_ptr<State> state) : state_(std::move(state)) {}
TraceRecorder::~TraceRecorder() = default;

void TraceRecorder::Record(const Event& event, Stack stack) {
  state_->Record(TagOf(event.kind), event, stack);
}

void TraceRecorder::MarkStep() { state_->MarkStep(); }

absl::Status TraceRecorder::Close() { return state_->Close(); }

void* RecordingAllocator::Allocate(size_t bytes, size_t alignment) {
  const Stack stack = stacks_ ? stacks_() : Stack();
  void* block = upstream_.Allocate(bytes, alignment);
  RecordHeld();
  recorder_.state_->Record(block != nullptr ? TagOf(EventKind::kAllocate) : Tag::kFailure,
                           {.address = block, .bytes = bytes}, stack);
  return block;
}

void RecordingAllocator::Deallocate(void* block, size_t bytes, size_t alignment) {
  // First, because another thread may get the block as soon as it is given back.
  recorder_.Record({.kind = EventKind::kRelease, .address = block, .bytes = bytes});
  upstream_.Deallocate(block, bytes, alignment);
  RecordHeld();
}

size_t RecordingAllocator::Trim() {
  const size_t trimmed = upstream_.Trim();
  RecordHeld();
  return trimmed;
}

void RecordingAllocator::RecordHeld() {
  const size_t now = upstream_.Stats().held_bytes;
  const size_t before = held_.exchange(now, std::memory_order_relaxed);
  if (now > before) recorder_.state_->Record(Tag::kPoolGrew, {.bytes = now - before});
  if (now < before) recorder_.state_->Record(Tag::kPoolShrank, {.bytes = before - now});
}

}  // namespace aliquot
