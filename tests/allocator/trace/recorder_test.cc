// Records with the library, and reads back with the command.
#include "aliquot/allocator/trace/recorder.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <thread>
#include <vector>

#include <absl/strings/match.h>
#include <gtest/gtest.h>

#include "tests/test_util.h"

namespace aliquot {
namespace {

// Takes 1 MiB more than it hands out, and refuses anything above 1 GiB.
class PaddedAllocator final : public Allocator {
 public:
  void* Allocate(size_t bytes, size_t) override {
    if (bytes > size_t{1} << 30) return nullptr;
    live_ += bytes;
    return std::malloc(bytes);
  }
  void Deallocate(void* block, size_t bytes, size_t) override {
    live_ -= bytes;
    std::free(block);
  }
  AllocatorStats Stats() const override { return {.held_bytes = live_ + (1 << 20)}; }

 private:
  std::atomic<size_t> live_ = 0;
};

class TraceRecorderTest : public testing::Test {
 protected:
  ~TraceRecorderTest() override { std::remove(path_.c_str()); }

  // Whether `aliquot trace summary --json` prints each of `parts`.
  static testing::AssertionResult Shows(const std::string& path,
                                        std::initializer_list<const char*> parts) {
    setenv("TRACE", path.c_str(), 1);
    // NOLINTNEXTLINE(bugprone-command-processor): the command is fixed.
    std::FILE* pipe = popen(R"("$ALIQUOT_COMMAND" trace summary --json "$TRACE" 2>&1)", "r");
    std::string json;
    for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) json += static_cast<char>(c);
    pclose(pipe);
    for (const char* part : parts) {
      if (!absl::StrContains(json, part)) {
        return testing::AssertionFailure() << "no " << part << " in " << json;
      }
    }
    return testing::AssertionSuccess();
  }

  // Runs `body` in a child, and returns its id and its wait status.
  static std::pair<pid_t, int> InChild(const std::function<int()>& body) {
    const pid_t child = fork();
    if (child == 0) _exit(body());
    int status = 0;
    waitpid(child, &status, 0);
    return {child, status};
  }

  static void Churn(Allocator& allocator, size_t bytes, int times = 1) {
    while (times-- > 0) allocator.Deallocate(allocator.Allocate(bytes, 8), bytes, 8);
  }

  // Puts a new file of the program's own under the number of the trace's descriptor.
  int TakeOverDescriptor(const std::string& own_path) {
    for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd")) {
      if (std::error_code gone; !std::filesystem::equivalent(link, path_, gone)) continue;
      const int own = creat(own_path.c_str(), 0666);
      const int number = dup2(own, std::stoi(link.path().filename()));
      close(own);
      return number;
    }
    return -1;
  }

  const std::string stem_ = Text(testing::TempDir(), "recorder", getpid());
  const std::string path_ = stem_ + ".trace";
  PaddedAllocator upstream_;
};

TEST_F(TraceRecorderTest, KeepsWhatAnEventSays) {
  const auto recorder = Must(TraceRecorder::Open(path_));
  const int64_t shape[] = {2, 3};
  Event event{.kind = EventKind::kAllocate,
              .step = 7,
              .node = "conv1",
              .op = "Conv",
              .tensor = "y",
              .dtype = "float32",
              .shape = shape,
              .address = shape,
              .bytes = 24,
              .place = Place::kArena};
  recorder->Record(event);
  event.kind = EventKind::kCopy;
  event.source_tensor = "x";
  event.reason = Reason::kLayoutDiffers;
  recorder->Record(event);
  Must(recorder->Close());
  recorder->Record(event);
  EXPECT_TRUE(Shows(path_, {R"("events": 2,)", R"("truncated": false)", R"("step": 7,)",
                            R"("live_arena_bytes": 24,)", R"("name": "conv1")", R"("op": "Conv")",
                            R"("largest_tensor": "y")", "float32[2,3]", R"("largest_source": "x")",
                            "the layouts differ"}));
}

TEST_F(TraceRecorderTest, AdaptorRecordsStacksStepsHeldMemoryAndFailures) {
  const auto recorder = Must(TraceRecorder::Open(path_));
  const StackFrame stack[] = {{"/site-packages/nn.py", "linear", 5}, {"train.py", "main", 12}};
  RecordingAllocator allocator(upstream_, *recorder, [&] { return Stack(stack); });
  for (const size_t bytes : {100, 300, 200}) {
    recorder->MarkStep();
    Churn(allocator, bytes);
  }
  EXPECT_EQ(allocator.Allocate(SIZE_MAX, 8), nullptr);
  Must(recorder->Close());
  EXPECT_TRUE(Shows(path_, {R"("steps": 3,)", R"("peak_bytes": 300,)", R"("step": 1,)",
                            R"("held_bytes": 1048876)", R"x("name": "train.py:12 (main)")x",
                            R"("last_bytes": 18446744073709551615)"}));
}

TEST_F(TraceRecorderTest, ThreadsLoseNothing) {
  const auto recorder = Must(TraceRecorder::Open(path_));
  RecordingAllocator allocator(upstream_, *recorder);
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) thread = std::jthread([&] { Churn(allocator, 10, 5000); });
  threads.clear();
  Must(recorder->Close());
  EXPECT_TRUE(Shows(path_, {R"("allocations": 20000,)", R"("end_bytes": 0,)"}));
}

TEST_F(TraceRecorderTest, NamesStayRightWhenTheTablesStartAfresh) {
  const auto recorder = Must(TraceRecorder::Open(path_));
  const char bytes[2] = {};
  recorder->Record({.kind = EventKind::kAllocate, .node = "old", .address = bytes, .bytes = 1});
  for (int i = 0; i < 5000; ++i) {
    recorder->Record({.kind = EventKind::kOpBegin, .node = Text(i, std::string(5000, 'x'))});
  }
  recorder->Record({.kind = EventKind::kAllocate, .node = "old", .address = bytes + 1, .bytes = 1});
  Must(recorder->Close());
  EXPECT_TRUE(Shows(path_, {R"("name": "old")", "\"blocks\": 2,"}));
}

TEST_F(TraceRecorderTest, AKilledRunKeepsItsPeak) {
  const auto [child, status] = InChild([&] {
    const auto recorder = Must(TraceRecorder::Open(path_));
    RecordingAllocator allocator(upstream_, *recorder);
    Churn(allocator, 10, 100);
    return allocator.Allocate(1'000'000, 8) != nullptr ? raise(SIGKILL) : 1;
  });
  EXPECT_EQ(WTERMSIG(status), SIGKILL);
  EXPECT_TRUE(Shows(path_, {R"("truncated": true)", R"("peak_bytes": 1000000,)"}));
}

TEST_F(TraceRecorderTest, AFullDiskIsReportedAndTheProgramGoesOn) {
  const auto [child, status] = InChild([&] {
    const rlimit limit = {1000, 1000};
    setrlimit(RLIMIT_FSIZE, &limit);
    const auto recorder = Must(TraceRecorder::Open(path_));
    RecordingAllocator allocator(upstream_, *recorder);
    Churn(allocator, 10, 20'000);
    return FailsWith(recorder->Close(), path_ + ": cannot write the trace: File too large") ? 0 : 1;
  });
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(Shows(path_, {R"("truncated": true)", R"("peak_bytes": 10,)"}));
}

TEST_F(TraceRecorderTest, AForkedChildWritesItsOwnTrace) {
  const auto recorder = Must(TraceRecorder::Open(path_));
  const StackFrame stack[] = {{"train.py", "main", 12}};
  RecordingAllocator allocator(upstream_, *recorder, [&] { return Stack(stack); });
  Churn(allocator, 100);
  const auto [child, status] = InChild([&] {
    Churn(allocator, 700);
    return 0;
  });
  Churn(allocator, 200);
  Must(recorder->Close());
  const std::string child_path = Text(stem_, '.', child, ".trace");
  EXPECT_TRUE(Shows(path_, {R"("peak_bytes": 200,)", R"("allocations": 2,)"}));
  EXPECT_TRUE(Shows(child_path, {R"("peak_bytes": 700,)", R"("allocations": 1,)", "train.py:12",
                                 R"("held_bytes": 1049276)"}));
  std::remove(child_path.c_str());
}

TEST_F(TraceRecorderTest, AFileThatTakesItsDescriptorIsLeftAloneAndTheTraceGoesOn) {
  const auto recorder = Must(TraceRecorder::Open(path_));
  RecordingAllocator allocator(upstream_, *recorder);
  const int own = TakeOverDescriptor(stem_);
  EXPECT_EQ(InChild([&] { return fcntl(own, F_GETFD); }).second, 0);
  Churn(allocator, 100'000, 3);
  Must(recorder->Close());
  EXPECT_EQ(std::filesystem::file_size(stem_), 0);
  EXPECT_EQ(close(own), 0);
  EXPECT_TRUE(Shows(path_, {R"("truncated": false)", R"("allocations": 3,)"}));
  std::remove(stem_.c_str());
}

TEST_F(TraceRecorderTest, SoIsOneThatAlsoTakesItsPath) {
  const auto recorder = Must(TraceRecorder::Open(path_));
  const int own = TakeOverDescriptor(stem_);
  std::filesystem::rename(stem_, path_);
  EXPECT_TRUE(FailsWith(recorder->Close(), "the program closed it"));
  EXPECT_EQ(std::filesystem::file_size(path_), 0);
  EXPECT_EQ(close(own), 0);
}

TEST_F(TraceRecorderTest, OpenNamesAPathThatItCannotWrite) {
  EXPECT_TRUE(FailsWith(TraceRecorder::Open(stem_ + "/missing/x"), "missing/x: cannot write"));
}

}  // namespace
}  // namespace aliquot
