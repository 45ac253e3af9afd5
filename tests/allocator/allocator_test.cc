#include "aliquot/allocator/allocator.h"

#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "aliquot/allocator/arena.h"
#include "aliquot/allocator/limit_allocator.h"
#include "aliquot/allocator/pmr.h"
#include "allocator/guard/poison.h"
#include "tests/test_util.h"

#ifdef ALIQUOT_JEMALLOC
#include "aliquot/allocator/jemalloc/jemalloc_allocator.h"
#endif

namespace aliquot {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

void ExpectContractIsKept(Allocator& allocator) {
  struct Block {
    void* data;
    size_t bytes, alignment;
  };
  std::vector<Block> blocks;
  size_t total = 0;
  for (const size_t bytes : {size_t{0}, size_t{1}, size_t{4097}, kMiB / 8, 3 * kMiB + 1}) {
    for (const size_t alignment : {size_t{1}, kAlignment, size_t{8192}, 2 * kMiB}) {
      void* data = allocator.Allocate(bytes, alignment);
      ASSERT_NE(data, nullptr);
      EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % alignment, 0);
      std::memset(data, static_cast<int>(blocks.size()), bytes);
      blocks.push_back({data, bytes, alignment});
      total += bytes;
    }
  }
  EXPECT_EQ(allocator.Allocate(SIZE_MAX, kAlignment), nullptr);
  EXPECT_EQ(allocator.Allocate(1, size_t{1} << 63), nullptr);

  AllocatorStats stats = allocator.Stats();
  EXPECT_EQ(stats.live_bytes, total);
  EXPECT_GE(stats.held_bytes, total);
  EXPECT_EQ(stats.allocations, blocks.size());
  EXPECT_EQ(stats.failures, 2);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const auto [data, bytes, alignment] = blocks[i];
    EXPECT_EQ(std::memcmp(data, std::string(bytes + 1, static_cast<char>(i)).data(), bytes), 0);
    allocator.Deallocate(data, bytes, alignment);
  }
  allocator.Trim();
  stats = allocator.Stats();
  EXPECT_EQ(stats.held_bytes, 0);
  EXPECT_EQ(stats.live_bytes, 0);
  EXPECT_EQ(stats.peak_live_bytes, total);
  EXPECT_GE(stats.peak_held_bytes, total);
  EXPECT_EQ(stats.releases, blocks.size());
}

TEST(AllocatorContract, DefaultUnderALimit) {
  LimitAllocator allocator(DefaultAllocator(), SIZE_MAX);
  ExpectContractIsKept(allocator);
}

TEST(AllocatorContract, Arena) {
  Arena arena;
  ExpectContractIsKept(arena);
}

#ifdef ALIQUOT_JEMALLOC
TEST(AllocatorContract, Jemalloc) { ExpectContractIsKept(*Must(MakeJemallocAllocator())); }

TEST(JemallocAllocator, KeepsPagesUntilTrimmed) {
  const auto allocator = Must(MakeJemallocAllocator());
  Must(Tensor::Allocate(DType::kUint8, {64 * kMiB}, *allocator));
  EXPECT_GE(allocator->Stats().held_bytes, 64 * kMiB);
  EXPECT_GE(allocator->Trim(), 64 * kMiB);
}
#endif

TEST(DefaultAllocatorTest, UnmapsALargeBlockAtOnce) {
  // Memory tools get such blocks from malloc, unless they are larger still.
  const size_t bytes = internal::kMemoryToolIsWatching ? 1024 * kMiB : 8 * kMiB;
  void* block = DefaultAllocator().Allocate(bytes, kAlignment);
  unsigned char resident = 0;
  EXPECT_EQ(mincore(block, 1, &resident), 0);
  DefaultAllocator().Deallocate(block, bytes, kAlignment);
  EXPECT_EQ(mincore(block, 1, &resident), -1);
}

TEST(LimitAllocatorTest, HoldsToTheByte) {
  LimitAllocator allocator(DefaultAllocator(), 100);
  Tensor first = Must(Tensor::Allocate(DType::kUint8, {60}, allocator));
  EXPECT_TRUE(FailsWith(Tensor::Allocate(DType::kUint8, {41}, allocator), "out of memory"));
  EXPECT_TRUE(Tensor::Allocate(DType::kUint8, {40}, allocator).ok());
  first.Reset();
  EXPECT_TRUE(Tensor::Allocate(DType::kUint8, {100}, allocator).ok());
}

TEST(Pmr, ContainersGetBadAllocAtTheLimitAndCarryOn) {
  Arena arena({.limit = kMiB});
  MemoryResource resource(arena);
  std::pmr::vector<int> values(1000, 7, &resource);
  EXPECT_THROW(values.resize(kMiB), std::bad_alloc);
  values.resize(2000);
  EXPECT_EQ(values[999], 7);
  EXPECT_TRUE(arena.Owns(values.data()));
  EXPECT_TRUE(resource == MemoryResource(arena));
  EXPECT_FALSE(resource == MemoryResource(DefaultAllocator()));
}

TEST(Pmr, TensorsComeFromAResource) {
  alignas(kAlignment) std::byte memory[256];
  std::pmr::monotonic_buffer_resource resource(memory, 256, std::pmr::null_memory_resource());
  ResourceAllocator allocator(resource);
  EXPECT_EQ(Must(Tensor::Allocate(DType::kFloat32, {50}, allocator)).raw(), memory);
  EXPECT_TRUE(FailsWith(Tensor::Allocate(DType::kFloat32, {50}, allocator), "out of memory"));
}

}  // namespace
}  // namespace aliquot
