#include "aliquot/scoped/scoped_allocator.h"

#include <algorithm>
#include <thread>

#include <gtest/gtest.h>

#include "aliquot/allocator/limit_allocator.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using Values = std::vector<float>;

class Scopes : public testing::Test {
 protected:
  void TearDown() override {
    manager_.Cleanup(1);
    EXPECT_EQ(allocator_.Stats().live_bytes, 0);
  }

  static ScopeLayout Unpadded(const std::vector<Shape>& shapes) {
    return Must(ScopeLayout::Unpadded(DType::kFloat32, shapes));
  }

  Tensor Filled(int64_t field_id, float value) {
    Tensor field = Must(step_->AllocateField(field_id));
    std::ranges::fill(field.values<float>(), value);
    return field;
  }

  LimitAllocator allocator_{DefaultAllocator(), 1 << 20};
  ScopedAllocatorMgr manager_{allocator_};
  std::shared_ptr<ScopedAllocatorContainer> step_ = manager_.GetContainer(1);
};

TEST_F(Scopes, JoinAndSplitCopyNothing) {
  Must(step_->AddScope(10, Unpadded({{2}, {0}, {1, 3}})));
  const Tensor a = Filled(11, 1);
  const Tensor b = Filled(13, 2);
  const Tensor joined = Must(step_->Concat(10, {a, Filled(12, 0), b}));
  EXPECT_EQ(ValuesOf(joined), (Values{1, 1, 2, 2, 2}));
  EXPECT_EQ(joined.raw(), a.raw());
  const std::vector<Tensor> parts = Must(step_->Split(10, joined));
  EXPECT_EQ(parts[2].raw(), b.raw());
  EXPECT_EQ(parts[2].shape(), (Shape{1, 3}));
  EXPECT_EQ(step_->copied_bytes(), 0);
  EXPECT_EQ(allocator_.Stats().allocations, 1);
}

TEST_F(Scopes, PaddingIsAlignedAndZero) {
  Must(step_->AddScope(0, Must(ScopeLayout::Padded(DType::kFloat32, {{1}, {1}}))));
  Values expected(32, 0);
  expected[0] = 1;
  expected[16] = 2;
  EXPECT_EQ(ValuesOf(Must(step_->Concat(0, {Filled(1, 1), Filled(2, 2)}))), expected);
}

TEST_F(Scopes, NestedFieldsLieInTheOuterBacking) {
  Must(step_->AddScope(0, Unpadded({{1}, {3}})));
  Must(step_->AddScope(10, Unpadded({{1}, {2}}), {.parent_field = 2}));
  const Tensor inner = Must(step_->Concat(10, {Filled(11, 2), Filled(12, 3)}));
  EXPECT_EQ(ValuesOf(Must(step_->Concat(0, {Filled(1, 1), inner}))), (Values{1, 2, 3, 3}));
  EXPECT_EQ(step_->copied_bytes(), 0);
  EXPECT_EQ(allocator_.Stats().allocations, 1);
}

TEST_F(Scopes, NeitherAFieldNorTheJoinIsExclusiveWhileTheOtherLives) {
  Must(step_->AddScope(0, Unpadded({{1}, {1}})));
  Tensor a = Filled(1, 1);
  Tensor b = Filled(2, 2);
  EXPECT_TRUE(a.IsExclusive());
  const Tensor joined = Must(step_->Concat(0, {a, b}));
  b.Reset();
  EXPECT_FALSE(a.IsExclusive());
  EXPECT_FALSE(joined.IsExclusive());
  a.Reset();
  EXPECT_TRUE(joined.IsExclusive());
}

TEST_F(Scopes, PartsFromElsewhereOrOutOfOrderAreCopied) {
  Must(step_->AddScope(0, Unpadded({{1}, {1}})));
  const Tensor a = Filled(1, 1);
  const Tensor b = Filled(2, 2);
  EXPECT_EQ(ValuesOf(Must(step_->Concat(0, {b, a}))), (Values{2, 1}));
  EXPECT_EQ(ValuesOf(Must(step_->Concat(0, {a, TensorOf({1}, {7})}))), (Values{1, 7}));
  EXPECT_EQ(ValuesOf(b), Values{2});
  EXPECT_EQ(step_->copied_bytes(), 16);
  EXPECT_EQ(ValuesOf(Must(step_->Split(0, TensorOf({2}, {8, 9})))[1]), Values{9});
}

TEST_F(Scopes, MisuseIsAnError) {
  EXPECT_TRUE(FailsWith(ScopeLayout::Padded(DType::kFloat32, {}), "at least one field"));
  Must(step_->AddScope(10, Unpadded({{2}, {2}, {2}}), {.expected_call_count = 2}));
  EXPECT_TRUE(FailsWith(step_->AddScope(10, Unpadded({{1}})), "already registered"));
  EXPECT_TRUE(FailsWith(step_->AddScope(9, Unpadded({{1}})), "already registered"));
  EXPECT_TRUE(FailsWith(step_->AddScope(20, Unpadded({{1}}), {.parent_field = 11}), "has 8"));
  EXPECT_TRUE(FailsWith(step_->AllocateField(14), "no scope has the field id 14"));
  EXPECT_TRUE(FailsWith(step_->AllocateField(10), "not of a field"));
  EXPECT_TRUE(FailsWith(step_->AllocateField(11, {3}), "needs 12"));
  const Tensor a = Filled(11, 1);
  EXPECT_TRUE(FailsWith(step_->AllocateField(11), "already handed out"));
  const Tensor b = Filled(12, 2);
  EXPECT_TRUE(FailsWith(step_->AllocateField(13), "expected call count"));
  EXPECT_TRUE(FailsWith(step_->Concat(10, {a, b}), "has 3 fields"));
  EXPECT_TRUE(FailsWith(step_->Concat(10, {a, b, Tensor()}), "null"));
  EXPECT_TRUE(FailsWith(step_->Split(10, a), "has 6 elements"));
}

TEST_F(Scopes, ACountThatIsTooHighLeaksNothing) {
  Must(step_->AddScope(0, Unpadded({{2}, {2}}), {.expected_call_count = 5}));
  Tensor field = Filled(1, 3);
  manager_.Cleanup(1);
  EXPECT_EQ(ValuesOf(field), (Values{3, 3}));
  field.Reset();
  EXPECT_EQ(allocator_.Stats().live_bytes, 0);
}

TEST_F(Scopes, ThreadsFillOneScopeWhileOtherStepsUseTheSameIds) {
  constexpr int kThreads = 8;
  Must(step_->AddScope(0, Unpadded(std::vector<Shape>(kThreads, Shape{1}))));
  std::vector<Tensor> fields(kThreads);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      Must(manager_.GetContainer(100 + i)->AddScope(0, Unpadded({{4}})));
      const Tensor own = Must(manager_.GetContainer(100 + i)->AllocateField(1));
      fields[i] = Filled(1 + i, static_cast<float>(i));
      manager_.Cleanup(100 + i);
    });
  }
  threads.clear();
  EXPECT_EQ(ValuesOf(Must(step_->Concat(0, std::move(fields)))), (Values{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(step_->copied_bytes(), 0);
}

}  // namespace
}  // namespace aliquot
