// What `coefficient_wise` gains the op of twice.cc, beside a copy that does not declare it.
#include <aliquot/runtime/kernel.h>
#include <aliquot/safety/testing.h>

namespace {

using namespace aliquot;
using testing::Each;
using testing::ElementsAre;
using testing::Gt;
using testing::SizeIs;

constexpr int64_t kChannels = 128;
constexpr int64_t kSide = 32;

Tensor Ones(const Shape& shape) {
  Tensor ones = *Tensor::Allocate(DType::kFloat32, shape);
  std::fill_n(ones.data<float>(), ones.elements(), 1.0f);
  return ones;
}

// The rank of each tensor that the op makes. A blocked image has five axes.
struct RankLog final : EventSink {
  void Record(const Event& event) override {
    if (event.kind == EventKind::kOutput && event.op.ends_with("Twice")) {
      ranks.push_back(event.shape.size());
    }
  }
  std::vector<size_t> ranks;
};

// Runs Conv, the op, MaxPool and Conv, checks the values, and gives the size of the arena.
size_t RunBetweenConvolutions(const std::string& op, RankLog& log) {
  Graph graph;
  ValueId value = graph.AddInput("x", DType::kFloat32, {1, 3, kSide, kSide});
  value = graph.AddNode("Conv", {value, graph.AddConstant(Ones({kChannels, 3, 1, 1}))});
  value = graph.AddNode(op, {value});
  const std::vector<int64_t> window = {4, 4};
  value = graph.AddNode("MaxPool", {value}, {{"kernel_shape", window}, {"strides", window}});
  graph.outputs = {graph.AddNode("Conv", {value, graph.AddConstant(Ones({1, kChannels, 1, 1}))})};

  const Model model = *Model::Create(graph, {.prefer = Prefer::kMemory});
  const StepResult result = *model.Run({{"x", Ones({1, 3, kSide, kSide})}}, {.events = &log});
  const float* y = result.outputs[0].data<float>();
  EXPECT_THAT(std::vector(y, y + result.outputs[0].elements()), Each(3 * 2 * kChannels));
  return result.stats.arena_bytes;
}

TEST(Twice, IsCutAndStaysBlocked) {
  constexpr size_t kWideImageBytes = kChannels * kSide * kSide * sizeof(float);
  RankLog log;
  EXPECT_LT(RunBetweenConvolutions("Twice", log), kWideImageBytes / 2);
  EXPECT_THAT(log.ranks, SizeIs(Gt(1)));
  EXPECT_THAT(log.ranks, Each(5));

  OpDef undeclared = *FindOp("Twice");
  undeclared.name = "UndeclaredTwice";
  undeclared.coefficient_wise = false;
  ASSERT_TRUE(RegisterOp(undeclared));
  RankLog undeclared_log;
  EXPECT_GE(RunBetweenConvolutions(undeclared.name, undeclared_log), kWideImageBytes);
  EXPECT_THAT(undeclared_log.ranks, ElementsAre(4));
}

TEST(Twice, IsAliasingSafe) { EXPECT_TRUE(IsAliasingSafe({.op = "Twice", .inputs = {Ones({5})}})); }

}  // namespace
