#include "aliquot/scoped/growing_scope.h"

#include <sys/mman.h>

#include <cstring>
#include <random>
#include <thread>

#include "allocator/system/pages.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

std::string_view TextOf(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.raw()), tensor.bytes()};
}

int64_t ResidentPages(const std::byte* first, int64_t pages) {
  std::vector<unsigned char> resident(pages);
  EXPECT_EQ(
      mincore(const_cast<std::byte*>(first), pages * internal::SystemPageBytes(), resident.data()),
      0);
  return std::ranges::count_if(resident, [](unsigned char page) { return (page & 1) != 0; });
}

TEST(GrowingScope, AppendsInPlaceWhileEarlierViewsLive) {
  GrowingScope scope = Must(GrowingScope::Create(DType::kFloat32, {2}));
  Must(scope.Append(TensorOf({1, 2}, {1.0F, 2.0F})));
  const Tensor first = scope.joined();
  Must(scope.Append(scope.joined()));
  EXPECT_EQ(scope.joined().raw(), first.raw());
  EXPECT_EQ(ValuesOf(scope.joined()), (std::vector<float>{1, 2, 1, 2}));
  EXPECT_EQ(first.shape(), (Shape{1, 2}));
  EXPECT_EQ(scope.copied_bytes(), 0);
}

TEST(GrowingScope, CopiesOnlyWhileAViewCoversTheTail) {
  GrowingScope scope = Must(GrowingScope::Create(DType::kInt32, {}));
  Must(scope.Append(TensorOf<int32_t>({3}, {1, 2, 3})));
  Must(scope.Keep(0, 2));
  Must(scope.Append(TensorOf<int32_t>({1}, {4})));
  EXPECT_EQ(scope.copied_bytes(), 0);
  const Tensor view = scope.joined();
  Must(scope.Keep(0, 2));
  Must(scope.Append(TensorOf<int32_t>({1}, {5})));
  EXPECT_EQ(scope.copied_bytes(), 8);
  EXPECT_EQ(ValuesOf<int32_t>(view), (std::vector{1, 2, 4}));
  EXPECT_EQ(ValuesOf<int32_t>(scope.joined()), (std::vector{1, 2, 5}));
}

TEST(GrowingScope, HoldsOnlyThePagesOfRowsThatAreWrittenAndKept) {
  const auto page = static_cast<int64_t>(internal::SystemPageBytes());
  GrowingScope scope = Must(GrowingScope::Create(DType::kUint8, {page / 4}));
  std::memset(Must(scope.Extend(40)).raw(), 1, 10 * page);
  Must(scope.Extend(40));
  const std::byte* const first = scope.joined().raw();
  EXPECT_EQ(ResidentPages(first, 20), 10);
  Tensor view = Must(scope.joined().Slice(0, 1));
  Must(scope.Keep(4, 32));
  EXPECT_EQ(ResidentPages(first, 20), 8);
  view.Reset();
  for (int row = 0; row < 9; ++row) Must(scope.Keep(1, scope.rows()));
  EXPECT_EQ(ResidentPages(first, 20), 5);
}

TEST(GrowingScope, RefusesMisuseAndStaysWhole) {
  EXPECT_TRUE(FailsWith(GrowingScope::Create(DType::kFloat32, {-1}), "negative"));
  GrowingScope scope = Must(GrowingScope::Create(DType::kFloat32, {1}));
  Must(scope.Append(TensorOf({1, 1}, {7.0F})));
  EXPECT_TRUE(FailsWith(scope.Append(TensorOf({1}, {1.0F})), "float32[1] to float32[1, 1]"));
  EXPECT_TRUE(FailsWith(scope.Append(TensorOf<int32_t>({1, 1}, {1})), "cannot append"));
  EXPECT_TRUE(FailsWith(scope.Append({}), "null"));
  EXPECT_TRUE(FailsWith(scope.Extend(-1), "-1 rows"));
  EXPECT_FALSE(scope.Extend(kMaxTensorBytes).ok());
  EXPECT_TRUE(FailsWith(scope.Keep(0, 2), "[0, 2) of 1"));
  EXPECT_EQ(ValuesOf(scope.joined()), std::vector{7.0F});
}

// Scopes and views beside the bytes that each should have.
class GrowthOracle {
 public:
  static constexpr int64_t kRowBytes = 700;

  GrowthOracle(uint64_t seed, const GrowingScope& scope)
      : random_(seed), scopes_{{scope, std::string(TextOf(scope.joined()))}} {}

  void Run(int actions) {
    for (int action = 0; action < actions; ++action) {
      Act();
      for (const auto& [scope, bytes] : scopes_) ASSERT_TRUE(TextOf(scope.joined()) == bytes);
      for (const auto& [view, bytes] : views_) ASSERT_TRUE(TextOf(view) == bytes);
    }
  }

 private:
  int64_t UpTo(int64_t most) { return static_cast<int64_t>(random_() % (most + 1)); }

  void Act() {
    auto& [scope, bytes] = scopes_[UpTo(std::ssize(scopes_) - 1)];
    const int64_t end = scope.rows() - UpTo(scope.rows()) / (1 + UpTo(5));
    const int64_t begin = UpTo(1) * UpTo(end);
    const std::string some = bytes.substr(begin * kRowBytes, (end - begin) * kRowBytes);
    const int64_t choice = UpTo(9);
    if (choice < 5) {
      Tensor tail = Must(scope.Extend(UpTo(12)));
      for (size_t at = 0; at < tail.bytes(); at += 100) {
        std::memset(tail.raw() + at, static_cast<int>(1 + UpTo(254)), 100);
      }
      bytes += TextOf(tail);
    } else if (choice < 7) {
      Must(scope.Keep(begin, end));
      bytes = some;
    } else if (choice == 7) {
      views_.emplace_back(Must(scope.joined().Slice(begin, end)), some);
    } else if (choice == 8) {
      scopes_.push_back(std::pair(scope, bytes));
    } else {
      views_.clear();
    }
    if (scopes_.size() > 3) scopes_.erase(scopes_.begin() + UpTo(3));
  }

  std::mt19937_64 random_;
  std::vector<std::pair<GrowingScope, std::string>> scopes_;
  std::vector<std::pair<Tensor, std::string>> views_;
};

TEST(GrowingScope, AgreesWithAnOracleOnSeveralThreads) {
  for (const size_t reservation : {size_t{0}, size_t{20'000}, size_t{64} << 20}) {
    GrowingScope prefix =
        Must(GrowingScope::Create(DType::kUint8, {GrowthOracle::kRowBytes}, reservation));
    std::memset(Must(prefix.Extend(1)).raw(), 1, GrowthOracle::kRowBytes);
    std::vector<std::jthread> threads;
    threads.reserve(3);
    for (uint64_t seed = 0; seed < 3; ++seed) {
      threads.emplace_back([=] { GrowthOracle(seed + reservation, prefix).Run(1000); });
    }
  }
}

TEST(GrowingScope, OutgrowsItsReservation) {
  GrowingScope scope = Must(GrowingScope::Create(DType::kUint8, {1000}, /*reservation=*/0));
  std::string bytes;
  for (int row = 1; row < 600; ++row) {
    std::memset(Must(scope.Extend(1)).raw(), row, 1000);
    bytes.append(1000, static_cast<char>(row));
    if (row != 10) continue;
    Must(scope.Keep(3, 10));
    bytes.erase(0, 3000);
  }
  EXPECT_TRUE(TextOf(scope.joined()) == bytes);
}

}  // namespace
}  // namespace aliquot
