#include "aliquot/allocator/arena.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "allocator/arena/block_table.h"
#include "allocator/arena/host_arena.h"
#include "allocator/arena/write_forecast.h"
#include "allocator/system/pages.h"

namespace aliquot {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;

TEST(ArenaTest, TakesTheTightestHoleAndMergesNeighbours) {
  Arena arena;
  std::vector<void*> blocks;
  const size_t sizes[] = {400'000, 81'920, 200'000, 81'920};
  for (const size_t bytes : sizes) blocks.push_back(arena.Allocate(bytes, 1));
  arena.Deallocate(blocks[0], 400'000, 1);
  arena.Deallocate(blocks[2], 200'000, 1);
  EXPECT_EQ(arena.Allocate(190'000, 1), blocks[2]);
  arena.Deallocate(blocks[1], 81'920, 1);
  EXPECT_EQ(arena.Allocate(480'000, 1), blocks[0]);
  EXPECT_FALSE(arena.Owns(&arena));
}

TEST(ArenaTest, HolesCostNoMemory) {
  Arena arena;
  void* first = arena.Allocate(60 * kMebibyte, 1);
  auto* wall = static_cast<char*>(arena.Allocate(2 * kMebibyte, 1));
  wall[0] = 1;
  arena.Deallocate(first, 60 * kMebibyte, 1);
  ASSERT_NE(arena.Allocate(70 * kMebibyte, 1), nullptr);
  EXPECT_EQ(arena.Stats().peak_held_bytes, 72 * kMebibyte);
  EXPECT_EQ(wall[0], 1);
}

TEST(ArenaTest, TrimGivesBackOnlyIdlePages) {
  Arena arena;
  auto* block = static_cast<char*>(arena.Allocate(10 * kMebibyte, 1));
  std::memset(block, 1, 10 * kMebibyte);
  ASSERT_TRUE(arena.Resize(block, 10 * kMebibyte, 3 * kMebibyte, 1));
  EXPECT_EQ(arena.Trim(), 6 * kMebibyte);
  EXPECT_EQ(arena.Trim(), 0);
  ASSERT_TRUE(arena.Resize(block, 3 * kMebibyte, 20 * kMebibyte, 1));
  EXPECT_EQ(block[3 * kMebibyte - 1], 1);
  EXPECT_EQ(block[4 * kMebibyte], 0);
}

TEST(ArenaTest, AThreadMayOutliveIt) {
  std::thread([] {
    for (int i = 0; i < 3; ++i) {
      Arena arena;
      arena.Deallocate(arena.Allocate(8, 1), 8, 1);
      EXPECT_EQ(arena.Stats().releases, 1);
    }
  }).join();
}

TEST(ArenaTest, AForkedChildGoesOnWhileOtherThreadsWereInside) {
  Arena arena;
  std::atomic<bool> running = false;
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      arena.Deallocate(arena.Allocate(100'000, 1), 100'000, 1);
      running = true;
    }
  });
  while (!running) std::this_thread::yield();
  for (int i = 0; i < 20; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(arena.Allocate(100'000, 1) != nullptr ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
}

// Threads that allocate, resize, trim and free one another's blocks at random.
class Churn {
 public:
  Churn(Allocator& arena, int largest_log2) : arena_(arena), largest_log2_(largest_log2) {}

  void Run(uint64_t seed) {
    std::mt19937_64 random(seed);
    for (int i = 0; i < 2000; ++i) {
      const size_t bytes = random() % (size_t{2} << random() % largest_log2_);
      const uint64_t choice = random() % 100;
      if (choice < 47) {
        const size_t alignment = size_t{1} << (choice < 40 ? 6 : random() % (host_ ? 7 : 18));
        const auto wish = static_cast<internal::Wish>(host_ ? random() % 3 : 0);
        auto* data = static_cast<char*>(host_ ? Malloc(bytes, alignment, wish)
                                              : table_.Allocate(arena_, bytes, alignment));
        if (data != nullptr && wish == internal::Wish::kZeros) VerifyZeros(data, bytes);
        EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % alignment, 0);
        if (data != nullptr) Enter({data, bytes, static_cast<char>(random())});
      } else if (choice == 47) {
        arena_.Trim();
      } else if (Block block = Withdraw(random()); block.data != nullptr && choice < 60) {
        if (auto* data = static_cast<char*>(Reallocate(block.data, bytes))) {
          Verify({data, std::min(bytes, block.bytes), block.fill});
          block = {data, bytes, block.fill};
        }
        Enter(block);
      } else if (block.data != nullptr) {
        EXPECT_TRUE(Free(block.data));
      }
    }
  }

  void FreeAll() {
    while (!live_.empty()) Free(Withdraw(0).data);
  }

 private:
  struct Block {
    char* data = nullptr;
    size_t bytes = 0;
    char fill = 0;
  };
  // Filling every byte of the large blocks would leave time for few of them.
  static constexpr size_t kStride = 32 << 10;

  static void Verify(const Block& block) {
    for (size_t i = 0; i < block.bytes; i += kStride) ASSERT_EQ(block.data[i], block.fill);
  }

  static void VerifyZeros(const char* data, size_t bytes) {
    for (size_t i = 0; i < bytes; i += 4096) {
      ASSERT_EQ(data[i] | data[bytes - 1 - i], 0) << i << " of " << bytes;
    }
  }

  void* Malloc(size_t bytes, size_t alignment, internal::Wish wish) {
    void* block = wish == internal::Wish::kNone ? host_->MallocCached(bytes, alignment) : nullptr;
    return block != nullptr ? block : host_->Malloc(bytes, alignment, wish);
  }

  void* Reallocate(void* block, size_t bytes) {
    return host_ ? internal::HostArena::Reallocate(block, bytes) : table_.Reallocate(block, bytes);
  }

  bool Free(void* block) {
    if (host_ == nullptr) return table_.Free(block);
    return internal::HostArena::FreeCached(block) || internal::HostArena::Free(block);
  }

  void Enter(const Block& block) {
    if (block.bytes > 0) block.data[block.bytes - 1] = block.fill;
    for (size_t i = 0; i < block.bytes; i += kStride) block.data[i] = block.fill;
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] = live_.emplace(block.data, block);
    ASSERT_TRUE(is_new);
    const auto apart = [](const auto& low, const auto& high) {
      return low->first + low->second.bytes <= high->first;
    };
    EXPECT_TRUE(entry == live_.begin() || apart(std::prev(entry), entry));
    EXPECT_TRUE(std::next(entry) == live_.end() || apart(entry, std::next(entry)));
  }

  Block Withdraw(uint64_t pick) {
    const std::lock_guard lock(mutex_);
    if (live_.empty()) return {};
    const Block block = live_.extract(std::next(live_.begin(), pick % live_.size())).mapped();
    Verify(block);
    EXPECT_TRUE(block.bytes == 0 || block.data[block.bytes - 1] == block.fill);
    return block;
  }

  Allocator& arena_;
  internal::HostArena* const host_ = dynamic_cast<internal::HostArena*>(&arena_);
  int largest_log2_;
  internal::BlockTable table_;
  std::mutex mutex_;
  std::map<char*, Block> live_;
};

void ExpectBlocksToSurviveChurn(Allocator& arena, size_t limit, int largest_log2) {
  Churn churn(arena, largest_log2);
  {
    std::vector<std::jthread> threads(4);
    for (size_t seed = 0; seed < threads.size(); ++seed) {
      threads[seed] = std::jthread(&Churn::Run, &churn, seed);
    }
  }
  churn.FreeAll();
  arena.Trim();
  const AllocatorStats stats = arena.Stats();
  EXPECT_GT(stats.failures, 0);
  EXPECT_LE(stats.peak_held_bytes, limit);
  EXPECT_EQ(stats.allocations, stats.releases);
  EXPECT_EQ(stats.live_bytes, 0);
  EXPECT_EQ(stats.held_bytes, 0);
}

TEST(ArenaTest, LiveBlocksNeverOverlapOrChange) {
  for (const auto& [limit, largest_log2] : {std::pair(64 * kMebibyte, 24), {4 * kMebibyte, 20}}) {
    Arena arena({.limit = limit});
    ExpectBlocksToSurviveChurn(arena, limit, largest_log2);
    internal::HostArena host({.limit = limit, .frugal = true, .in_size_map = true});
    ExpectBlocksToSurviveChurn(host, limit, largest_log2);
    EXPECT_FALSE(internal::HostArena::Free(&host));
  }
}

TEST(ArenaTest, OnlyAFrugalOneGivesIdleMemoryBackUnasked) {
  Arena keeping, frugal({.frugal = true});
  for (Arena* arena : {&keeping, &frugal}) {
    void* block = std::memset(arena->Allocate(8 * kMebibyte, 1), 1, 8 * kMebibyte);
    arena->Deallocate(block, 8 * kMebibyte, 1);
    EXPECT_EQ(arena->Stats().held_bytes, 8 * kMebibyte);
  }
  for (int i = 0; i < 600 && frugal.Stats().held_bytes > 0; ++i) usleep(100'000);
  EXPECT_EQ(frugal.Stats().held_bytes, 0);
  EXPECT_EQ(keeping.Stats().held_bytes, 8 * kMebibyte);
}

// A program that needs 8 MiB now and then, by a clock of the test's own.
class DecayTest : public testing::Test {
 protected:
  using Milliseconds = std::chrono::milliseconds;
  enum class Meanwhile : uint8_t { kRests, kComputes, kAllocates };

  DecayTest() { decay_.Wake(now_); }

  // Uses the 8 MiB, and says how much is released in the time that follows.
  size_t Step(Milliseconds time, Meanwhile meanwhile) {
    constexpr Milliseconds kTick{100};
    Use(8 * kMebibyte);
    size_t released = 0;
    for (const auto end = now_ + time; now_ < end; now_ += kTick) {
      if (meanwhile == Meanwhile::kAllocates) Use(kMebibyte);
      if (meanwhile != Meanwhile::kRests) work_ += kTick;
      released += pages_.Release(decay_.Surplus(now_, 0, work_));
    }
    return released;
  }

  void ExpectLoopToKeepItsPages(Milliseconds step, Meanwhile meanwhile, int lessons) {
    for (int i = 0; i < 8; ++i) EXPECT_TRUE(Step(step, meanwhile) == 0 || i < lessons) << i;
    EXPECT_EQ(Step(Milliseconds(2100), Meanwhile::kRests), 8 * kMebibyte);
  }

 private:
  void Use(size_t bytes) {
    const auto block = space_.Take(bytes, 1, 1, internal::Residency::kResident).range;
    decay_.NoteUse(bytes);
    space_.Give(block);
  }

  internal::PagePool pages_{SIZE_MAX, true, false};
  internal::BestFit space_{pages_, 16 * kMebibyte};
  internal::Decay decay_{pages_};
  internal::Decay::Clock::time_point now_;
  Milliseconds work_{};
};

TEST_F(DecayTest, AQuickLoopKeepsItsPagesUntilItEnds) {
  ExpectLoopToKeepItsPages(Milliseconds(900), Meanwhile::kAllocates, /*lessons=*/0);
}

TEST_F(DecayTest, ASlowLoopLearnsToKeepThem) {
  ExpectLoopToKeepItsPages(Milliseconds(5000), Meanwhile::kAllocates, /*lessons=*/1);
}

TEST_F(DecayTest, SoDoesALoopOfLongOps) {
  ExpectLoopToKeepItsPages(Milliseconds(12000), Meanwhile::kComputes, /*lessons=*/1);
}

TEST_F(DecayTest, AProgramThatOnlyComputesGivesThemBack) {
  EXPECT_EQ(Step(Milliseconds(2100), Meanwhile::kComputes), 8 * kMebibyte);
}

// A program that takes blocks of one size, each from pages of the test's own.
class WriteForecastTest : public testing::Test {
 protected:
  static constexpr size_t kBytes = 8 * kMebibyte;

  ~WriteForecastTest() override {
    for (void* block : blocks_) internal::UnmapPages(block, kBytes);
  }

  // Says whether it was trusted.
  bool Take(bool writes, size_t bytes = kBytes) {
    const bool trusted = forecast_.Trusts(bytes, /*zeros=*/false);
    void* const block = blocks_.emplace_back(internal::MapPages(kBytes, internal::kHugePageBytes));
    const auto begin = reinterpret_cast<uintptr_t>(block);
    trusted ? forecast_.NoteTrusted({begin, begin + bytes}, false)
            : forecast_.NoteDenied({begin, begin + bytes}, false, true);
    if (writes) std::memset(block, 1, bytes);
    return trusted;
  }

  bool TrustsZeros() { return forecast_.Trusts(kBytes, /*zeros=*/true); }
  bool FreeLast() { return forecast_.Retire(reinterpret_cast<uintptr_t>(blocks_.back())); }

 private:
  internal::WriteForecast forecast_;
  std::vector<void*> blocks_;
};

TEST_F(WriteForecastTest, TrustsASizeOnceABlockOfItWasWritten) {
  EXPECT_FALSE(Take(/*writes=*/true));
  EXPECT_TRUE(FreeLast());
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(Take(true)) << i;
}

TEST_F(WriteForecastTest, LendsNoMoreWhileABlockStaysUnwritten) {
  Take(/*writes=*/true);
  EXPECT_TRUE(Take(false));
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(Take(false)) << i;
  EXPECT_FALSE(FreeLast());  // It has no memory to keep.
}

TEST_F(WriteForecastTest, EachWrittenTrialEarnsOneMoreDebt) {
  for (int credit = 1; credit <= 4; ++credit) {
    EXPECT_FALSE(Take(/*writes=*/true)) << credit;
    EXPECT_TRUE(Take(false)) << credit;
  }
}

TEST_F(WriteForecastTest, WantsALongStreakOnceADebtWasOverdue) {
  Take(/*writes=*/true);
  EXPECT_TRUE(Take(false));
  for (int i = 0; i < 16; ++i) Take(false);
  const size_t other_size = kBytes / 2 + kMebibyte;
  for (int i = 0; i < 8; ++i) EXPECT_FALSE(Take(true, other_size)) << i;
  EXPECT_TRUE(Take(true, other_size));
}

TEST_F(WriteForecastTest, JudgesZerosApart) {
  Take(/*writes=*/true);
  EXPECT_TRUE(Take(true));
  EXPECT_FALSE(TrustsZeros());
}

TEST_F(WriteForecastTest, LendsALittleWithoutCredit) {
  for (int i = 0; i < 4; ++i) EXPECT_TRUE(Take(/*writes=*/false, kMebibyte)) << i;
  EXPECT_FALSE(Take(false, kMebibyte));
}

}  // namespace
}  // namespace aliquot
