#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <thread>

#include "aliquot/allocator/guard/guard_allocator.h"
#include "aliquot/scoped/red_zones.h"
#include "allocator/guard/poison.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using Kind = GuardFault::Kind;

// A memory tool would stop at these writes before the guard could see them.
void Scribble(void* block, ptrdiff_t offset, size_t bytes = 4) {
  std::byte* at = static_cast<std::byte*>(block) + offset;
  internal::Reveal(at, bytes);
  std::memset(at, 0, bytes);
}

template <typename T>
bool IsAllNan(const void* data, size_t count) {
  internal::Reveal(data, count * sizeof(T));
  return std::ranges::all_of(std::span(static_cast<const T*>(data), count),
                             [](T value) { return std::isnan(value); });
}

class GuardTest : public testing::Test {
 protected:
  GuardAllocator& Start(GuardOptions options = {}) {
    options.on_fault = [this](const GuardFault& fault) { faults.push_back(fault); };
    return guard.emplace(DefaultAllocator(), std::move(options));
  }

  void ExpectOnly(Kind kind, ptrdiff_t begin = 0, ptrdiff_t end = 0) {
    ASSERT_EQ(faults.size(), 1);
    EXPECT_EQ(faults[0].kind, kind) << faults[0];
    EXPECT_EQ(faults[0].begin, begin);
    EXPECT_EQ(faults[0].end, end);
    faults.clear();
  }

  std::vector<GuardFault> faults;
  std::optional<GuardAllocator> guard;
};

TEST_F(GuardTest, ProperUseRaisesNothing) {
  for (const bool pages : {false, true}) {
    Start({.quarantine_bytes = 20'000, .guard_pages = pages});
    for (const size_t alignment : {1, 8, 64, 4096, 65536}) {
      for (const size_t bytes : {0, 1, 63, 4096, 10'001}) {
        void* block = guard->Allocate(bytes, alignment);
        ASSERT_NE(block, nullptr);
        EXPECT_EQ(reinterpret_cast<uintptr_t>(block) % alignment, 0);
        std::memset(block, 1, bytes);
        EXPECT_EQ(guard->Stats().live_bytes, bytes);
        guard->Deallocate(block, bytes, alignment);
        EXPECT_LE(guard->Stats().held_bytes, 20'000);
      }
    }
    EXPECT_EQ(guard->Allocate(SIZE_MAX - 8, 64), nullptr);
    EXPECT_EQ(guard->Stats().failures, 1);
    guard->Trim();
    EXPECT_EQ(guard->Stats().held_bytes, 0);
  }
  guard.reset();
  EXPECT_TRUE(faults.empty());
}

TEST_F(GuardTest, FreshAndReleasedMemoryIsNan) {
  void* block = Start().Allocate(8000, 64);
  EXPECT_TRUE(IsAllNan<float>(block, 2000) && IsAllNan<double>(block, 1000));
  std::memset(block, 0, 8000);
  guard->Deallocate(block, 8000, 64);
  EXPECT_TRUE(IsAllNan<float>(block, 2000) && IsAllNan<double>(block, 1000));
}

TEST_F(GuardTest, NamesWhereAnOverrunBlockCameFrom) {
  void* block = Start({.origin = [] { return "net.py:12"; }}).Allocate(10, 64);
  Scribble(block, 10, 1);
  guard->Deallocate(block, 10, 64);
  ASSERT_EQ(faults.size(), 1);
  EXPECT_EQ(Text(faults[0]), Text("overrun: bytes [10, 11) of a block of 10 bytes at ", block,
                                  ", allocated at net.py:12, were written"));
}

TEST_F(GuardTest, VerifyReportsALiveBlockOnce) {
  void* block = Start().Allocate(16, 8);
  Scribble(block, -4);
  EXPECT_EQ(guard->Verify(), 1);
  guard->Deallocate(block, 16, 8);
  ExpectOnly(Kind::kUnderrun, -4, 0);
  EXPECT_EQ(guard->fault_count(), 1);
}

TEST_F(GuardTest, FindsAWriteAfterFreeWhenTheBlockLeavesQuarantine) {
  void* block = Start({.quarantine_bytes = 1000}).Allocate(100, 8);
  guard->Deallocate(block, 100, 8);
  Scribble(block, 40);
  guard->Deallocate(guard->Allocate(100, 8), 100, 8);
  ExpectOnly(Kind::kWriteAfterFree, 40, 44);
}

TEST_F(GuardTest, KeepsTheLastBlockThatIsLargerThanTheQuarantine) {
  void* block = Start({.quarantine_bytes = 1000, .large_quarantine_bytes = 1}).Allocate(5000, 8);
  guard->Deallocate(block, 5000, 8);
  for (int i = 0; i < 10; ++i) guard->Deallocate(guard->Allocate(100, 8), 100, 8);
  Scribble(block, 4000);
  guard->Deallocate(guard->Allocate(5000, 8), 5000, 8);
  ExpectOnly(Kind::kWriteAfterFree, 4000, 4004);
  EXPECT_LT(guard->Stats().held_bytes, 7000);
}

TEST_F(GuardTest, ReportsBadAndMissingFrees) {
  void* block = Start().Allocate(16, 8);
  guard->Deallocate(block, 32, 8);
  ExpectOnly(Kind::kWrongSize);
  guard->Deallocate(block, 16, 8);
  ExpectOnly(Kind::kDoubleFree);
  int elsewhere = 0;
  guard->Deallocate(&elsewhere, 4, 4);
  ExpectOnly(Kind::kForeignFree);
  ASSERT_NE(guard->Allocate(24, 8), nullptr);
  guard.reset();
  ExpectOnly(Kind::kLeak);
}

TEST_F(GuardTest, GuardPagesStopAStrayReadAtOnce) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  auto* block = static_cast<volatile char*>(Start({.guard_pages = true}).Allocate(64, 64));
  block[63] = 1;
  EXPECT_DEATH(static_cast<void>(block[64]), "");
  guard->Deallocate(const_cast<char*>(block), 64, 64);
  EXPECT_DEATH(static_cast<void>(block[0]), "");
}

TEST_F(GuardTest, ThreadsShareAGuard) {
  Start({.quarantine_bytes = 4096});
  const auto churn = [&] {
    for (size_t bytes = 0; bytes < 500; ++bytes) {
      guard->Deallocate(guard->Allocate(bytes, 16), bytes, 16);
    }
  };
  std::thread other(churn);
  churn();
  other.join();
  EXPECT_EQ(guard->Stats().releases, 1000);
  EXPECT_EQ(guard->fault_count(), 0);
}

TEST_F(GuardTest, AChildCanUseItWhateverAnotherThreadWasDoing) {
  void* block = Start({.red_zone_bytes = 1 << 20}).Allocate(16, 8);
  std::atomic<bool> done = false;
  std::thread other([&] {
    while (!done) {
      guard->Verify();
      std::this_thread::yield();
    }
  });
  for (int i = 0; i < 10; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(10);
      _exit(guard->Stats().live_bytes == 16 ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  done = true;
  other.join();
  guard->Deallocate(block, 16, 8);
}

TEST_F(GuardTest, PaddingIsWatchedUntilItIsJoined) {
  ScopedAllocatorContainer step(Start());
  Must(step.AddScope(0, Must(ScopeLayout::Padded(DType::kFloat32, {{3}, {4}}))));
  Tensor a = Must(step.AllocateField(1));
  Tensor b = Must(step.AllocateField(2));
  EXPECT_EQ(b.raw() - a.raw(), 64);
  EXPECT_TRUE(IsAllNan<float>(a.raw(), 3));
  Scribble(a.raw(), 12);
  Tensor joined = Must(step.Concat(0, {a, b}));
  ExpectOnly(Kind::kWriteBetweenSlices, 12, 16);
  EXPECT_EQ(joined.raw(), a.raw());
  EXPECT_EQ(joined.data<float>()[3], 0);
  std::ranges::fill(joined.values<float>(), 1);
  a = b = joined = {};
  EXPECT_TRUE(faults.empty());
}

TEST_F(GuardTest, ADeadSliceIsNanAndWatched) {
  ScopedAllocatorContainer step(Start());
  Must(step.AddScope(0, Must(ScopeLayout::Unpadded(DType::kFloat32, {{4}, {4}}))));
  Tensor a = Must(step.AllocateField(1));
  std::ranges::fill(Must(step.AllocateField(2)).values<float>(), 1);
  EXPECT_TRUE(IsAllNan<float>(a.raw() + 16, 4));
  Scribble(a.raw(), 16);
  a = {};
  ExpectOnly(Kind::kWriteBetweenSlices, 16, 20);
}

TEST_F(GuardTest, RedZonesPartFieldsThatWouldTouch) {
  const ScopeLayout tight = Must(ScopeLayout::Padded(DType::kFloat32, {{16}, {16}}));
  ScopedAllocatorContainer step(Start());
  Must(step.AddScope(0, Must(WithRedZones(tight))));
  Tensor a = Must(step.AllocateField(1));
  Tensor b = Must(step.AllocateField(2));
  EXPECT_EQ(b.raw() - a.raw(), 128);
  Scribble(a.raw(), 64);
  a = b = {};
  ExpectOnly(Kind::kWriteBetweenSlices, 64, 68);
  EXPECT_TRUE(FailsWith(WithRedZones(tight, SIZE_MAX), "past the limit"));
}

}  // namespace
}  // namespace aliquot
