#include "aliquot/scoped/tensor.h"

#include <gtest/gtest.h>

#include "aliquot/allocator/limit_allocator.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

TEST(Tensor, HoldsItsValuesAndRefusesAnotherType) {
  Tensor tensor = TensorOf<int32_t>({2, 2}, {1, 2, 3, 4});
  EXPECT_EQ(ValuesOf<int32_t>(tensor), (std::vector{1, 2, 3, 4}));
  EXPECT_EQ(tensor.bytes(), 16);
  EXPECT_EQ(tensor.data<float>(), nullptr);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.raw()) % kAlignment, 0);
}

TEST(Tensor, RefusesBadShapes) {
  EXPECT_TRUE(FailsWith(Tensor::Allocate(DType::kFloat32, {2, -1}), "negative"));
  EXPECT_TRUE(FailsWith(Tensor::Allocate(DType::kFloat32, {1LL << 40, 1LL << 40}), "overflow"));
  EXPECT_TRUE(FailsWith(Tensor::Allocate(DType::kFloat32, Shape(kMaxRank + 1, 1)), "rank"));
  EXPECT_TRUE(FailsWith(Tensor::FromValues<float>({3}, {1, 2}), "do not fill"));
  const Tensor four = TensorOf({4}, {1, 2, 3, 4});
  EXPECT_TRUE(FailsWith(four.Slice(3, 5), "leaves"));
  EXPECT_TRUE(FailsWith(four.View(2, {3}), "leaves"));
  EXPECT_TRUE(FailsWith(four.Reshape({3}), "cannot reshape"));
}

TEST(Tensor, SurvivesSelfAssignment) {
  Tensor tensor = TensorOf({2}, {1, 2});
  Tensor& same = tensor;
  tensor = same;
  tensor = std::move(same);
  EXPECT_EQ(ValuesOf(tensor), (std::vector<float>{1, 2}));
  EXPECT_TRUE(tensor.IsExclusive());
}

TEST(Tensor, IsExclusiveByByteRange) {
  Tensor whole = TensorOf({4}, {1, 2, 3, 4});
  const Tensor front = Must(whole.Slice(0, 2));
  const Tensor back = Must(whole.Slice(2, 4));
  EXPECT_EQ(front.WhyNotExclusive(), Reason::kOverlapsLiveView);
  EXPECT_EQ(whole.WhyNotExclusive(), Reason::kOverlapsLiveView);

  Tensor middle = Must(whole.Slice(1, 2));
  whole.Reset();
  EXPECT_FALSE(front.IsExclusive());
  EXPECT_TRUE(back.IsExclusive());
  middle.Reset();
  EXPECT_TRUE(front.IsExclusive());

  const Tensor reshaped = Must(front.Reshape({1, 2}));
  EXPECT_EQ(front.WhyNotExclusive(), Reason::kOtherHandle);
}

TEST(Tensor, NeverOwnsBorrowedMemory) {
  const auto values = std::make_shared<std::vector<float>>(4, 1.0f);
  Tensor slice =
      Must(Must(Tensor::Borrow(DType::kFloat32, {4}, values->data(), values)).Slice(1, 2));
  EXPECT_EQ(slice.WhyNotExclusive(), Reason::kReadOnly);
  EXPECT_EQ(values.use_count(), 2);
  slice.Reset();
  EXPECT_EQ(values.use_count(), 1);
}

TEST(Tensor, KeepsItsBlockUntilTheLastSliceGoes) {
  LimitAllocator allocator(DefaultAllocator(), 1024);
  Tensor slice = Must(Must(Tensor::Allocate(DType::kFloat16, {256}, allocator)).Slice(8, 9));
  EXPECT_EQ(allocator.Stats().live_bytes, 512);
  EXPECT_TRUE(
      absl::IsResourceExhausted(Tensor::Allocate(DType::kUint8, {513}, allocator).status()));
  slice.Reset();
  EXPECT_EQ(allocator.Stats().live_bytes, 0);
}

}  // namespace
}  // namespace aliquot
