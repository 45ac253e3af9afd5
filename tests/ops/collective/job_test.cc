// These tests run alone, and on several ranks under mpirun.
#include "aliquot/ops/collective/job.h"

#include <cstring>

#include "aliquot/runtime/model.h"
#include "aliquot/scoped/scoped_allocator.h"
#include "ops/collective/peers.h"
#include "ops/collective/window_allocator.h"
#include "tests/fake_device.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

constexpr size_t kWindowBytes = size_t{8} << 20;

// MPI starts once in a process. These peers keep it up, so that each test can have its own job.
class JobTest : public testing::TestWithParam<size_t> {
 protected:
  class KeepMpi : public testing::Environment {
    void SetUp() override { peers_ = Must(internal::JoinPeers({.window_bytes = 0})); }
    void TearDown() override { peers_.reset(); }
    std::unique_ptr<internal::Peers> peers_;
  };
  static inline const auto* const kKeepMpi = testing::AddGlobalTestEnvironment(new KeepMpi);

  // Element i is `rank + 1 + i % 7`.
  template <typename T>
  Tensor Ramp(int64_t count, Allocator& allocator) {
    Tensor tensor = Must(Tensor::Allocate(DTypeOf<T>(), {count}, allocator));
    T* values = tensor.data<T>();
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(rank_ + 1 + i % 7);
    return tensor;
  }

  template <typename T>
  void ExpectReduced(const Tensor& tensor, Reduction reduction) const {
    T expected[7];
    for (int i = 0; i < 7; ++i) {
      T sum = 0;
      T product = 1;
      for (int rank = 0; rank < size_; ++rank) {
        sum += rank + 1 + i;
        product *= rank + 1 + i;
      }
      const T results[] = {sum, product, T(1 + i), T(size_ + i)};
      expected[i] = results[static_cast<int>(reduction.merge)] / (reduction.average ? size_ : 1);
    }
    int64_t at = 0;
    int64_t wrong = 0;
    for (const T value : tensor.values<T>()) wrong += value != expected[at++ % 7];
    EXPECT_EQ(wrong, 0) << tensor.dtype() << tensor.shape();
  }

  template <typename T>
  void ReduceEveryWay() {
    for (const MergeOp merge : {MergeOp::kAdd, MergeOp::kMul, MergeOp::kMin, MergeOp::kMax}) {
      for (const int64_t count : {0, 1, 17, 5003}) {
        const Reduction reduction = {.merge = merge, .average = count == 17};
        Tensor tensor = Ramp<T>(count, job_->allocator());
        Must(job_->AllReduce(tensor, reduction));
        ExpectReduced<T>(tensor, reduction);
      }
    }
  }

  std::unique_ptr<Job> job_ = Must(Job::Start({.window_bytes = GetParam()}));
  const int rank_ = job_->rank();
  const int size_ = job_->size();
};

TEST_P(JobTest, ReducesEveryTypeWithEveryOp) {
  EXPECT_EQ(job_->has_window(), size_ > 1 && GetParam() > 0);
  ReduceEveryWay<float>();
  ReduceEveryWay<double>();
  ReduceEveryWay<int32_t>();
  ReduceEveryWay<int64_t>();
}

TEST_P(JobTest, ReducesTensorsThatSomeRanksKeepOutsideTheWindow) {
  Tensor mixed = Ramp<float>(300'001, rank_ == 1 ? DefaultAllocator() : job_->allocator());
  Tensor too_large = Ramp<double>(kWindowBytes / sizeof(double) + 1, job_->allocator());
  Must(job_->AllReduce(mixed, {.average = true}));
  Must(job_->AllReduce(too_large));
  ExpectReduced<float>(mixed, {.average = true});
  ExpectReduced<double>(too_large, {});
}

TEST_P(JobTest, ReducesTheFieldsOfAScopeWithoutAGraph) {
  ScopedAllocatorContainer scopes(job_->allocator());
  Must(scopes.AddScope(1, Must(ScopeLayout::Padded(DType::kFloat32, {{3}, {40}}))));
  std::vector<Tensor> fields = {Must(scopes.AllocateField(2)), Must(scopes.AllocateField(3))};
  for (Tensor& field : fields) {
    std::memcpy(field.raw(), Ramp<float>(field.elements(), DefaultAllocator()).raw(),
                field.bytes());
  }
  Tensor all = Must(scopes.Concat(1, fields));
  Must(job_->AllReduce(all));
  for (const Tensor& field : fields) ExpectReduced<float>(field, {});
  EXPECT_EQ(scopes.copied_bytes(), 0);
}

TEST_P(JobTest, AHundredReductionsAreOneCollectiveWithoutACopy) {
  Graph graph;
  Feeds feeds;
  for (int i = 0; i < 100; ++i) {
    feeds[Text("x", i)] = Ramp<float>(1 + i, DefaultAllocator());
    const ValueId x = graph.AddInput(Text("x", i), DType::kFloat32, {1 + i});
    graph.outputs.push_back(graph.AddNode("CollectiveReduce", {graph.AddNode("Abs", {x})},
                                          {{"group_size", size_}, {"instance_key", i}}));
  }
  const Model model = Must(Model::Create(graph, {.allocator = &job_->allocator()}));
  const StepResult result = Must(model.Run(feeds));
  EXPECT_EQ(result.stats.collectives, 1);
  EXPECT_EQ(result.stats.copied_bytes, 0);
  for (const Tensor& output : result.outputs) ExpectReduced<float>(output, {});
}

TEST_P(JobTest, RanksThatDisagreeAllFail) {
  if (size_ == 1) GTEST_SKIP() << "needs mpirun";
  Tensor tensor = Ramp<float>(rank_ == 1 ? 5 : 4, job_->allocator());
  EXPECT_TRUE(FailsWith(job_->AllReduce(tensor), "but rank 1 reduces float32[5] with Add"));
  EXPECT_TRUE(FailsWith(job_->AllReduce(tensor), "disagree"));
  EXPECT_TRUE(FailsWith(job_->Finish(), "disagree"));
}

TEST_P(JobTest, ARankThatLeavesEarlyFailsTheOthers) {
  if (size_ == 1) GTEST_SKIP() << "needs mpirun";
  Tensor tensor = Ramp<float>(4, job_->allocator());
  EXPECT_TRUE(FailsWith(rank_ == 1 ? job_->Finish() : job_->AllReduce(tensor), "1 has finished"));
}

TEST_P(JobTest, EveryRankLearnsWhyOneFailed) {
  Tensor tensor = Ramp<float>(4, job_->allocator());
  const bool last = rank_ == size_ - 1;
  EXPECT_TRUE(FailsWith(last ? job_->Finish(Invalid("no data")) : job_->AllReduce(tensor),
                        last ? "no data" : Text("rank ", size_ - 1, " failed: no data")));
}

TEST_P(JobTest, RefusesMisuse) {
  Tensor null;
  Tensor flags = TensorOf<bool>({1}, {true});
  Tensor fine = TensorOf({1}, {1});
  EXPECT_TRUE(FailsWith(job_->AllReduce(null), "null"));
  EXPECT_TRUE(FailsWith(job_->AllReduce(flags), "cannot reduce bool"));
  FakeDevice device;
  Tensor on_device = Must(fine.Clone(device));
  EXPECT_TRUE(FailsWith(job_->AllReduce(on_device), "a device's memory"));
  EXPECT_TRUE(FailsWith(Job::Start(), "has a job already"));
  Must(job_->Finish());
  EXPECT_TRUE(FailsWith(job_->AllReduce(fine), "has finished"));
}

INSTANTIATE_TEST_SUITE_P(WindowBytes, JobTest, testing::Values(kWindowBytes, 0));

TEST(WindowAllocatorTest, MergesGapsAndOverflowsToTheDefaultAllocator) {
  alignas(4096) static std::byte memory[4096];
  internal::WindowAllocator window(memory);
  void* first = window.Allocate(1000, 64);
  void* second = window.Allocate(0, 8);
  void* third = window.Allocate(1024, 512);
  void* outside = window.Allocate(3000, 64);
  EXPECT_EQ(window.OffsetOf(first), 0);
  EXPECT_EQ(window.OffsetOf(second), 1024);
  EXPECT_EQ(window.OffsetOf(third), 1536);
  EXPECT_EQ(window.OffsetOf(outside), -1);
  EXPECT_EQ(window.Stats().live_bytes, 2024);
  window.Deallocate(first, 1000, 64);
  window.Deallocate(third, 1024, 512);
  window.Deallocate(second, 0, 8);
  window.Deallocate(outside, 3000, 64);
  EXPECT_EQ(window.Allocate(4096, 64), memory);
}

}  // namespace
}  // namespace aliquot
