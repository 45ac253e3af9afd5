#include "aliquot/runtime/model.h"

#include <algorithm>
#include <thread>

#include <gtest/gtest.h>

#include "aliquot/allocator/limit_allocator.h"
#include "aliquot/runtime/kernel.h"
#include "aliquot/runtime/pass.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using Values = std::vector<float>;

struct Refusals final : EventSink {
  void Record(const Event& event) override {
    if (event.kind == EventKind::kForwardRefused) by_node[std::string(event.node)] = event.reason;
  }
  std::map<std::string, Reason> by_node;
};

// A graph with the input x = [1, -2], from whose last node a copy leaves, so that all else is in
// the arena.
class SmallModel : public testing::Test {
 protected:
  ValueId Add(const std::string& op, std::vector<ValueId> inputs, const std::string& name = "") {
    return graph_.AddNode(op, std::move(inputs),
                          op == "Concat" ? Attributes{{"axis", 0}} : Attributes(), name);
  }
  Model Make(std::vector<ValueId> outputs, ModelOptions options = {}) {
    graph_.outputs = std::move(outputs);
    return Must(Model::Create(graph_, std::move(options)));
  }
  StepResult Run(ValueId output, ModelOptions options = {}) {
    return Must(Make({output}, std::move(options)).Run(feeds_, {.events = &refusals_}));
  }

  Graph graph_;
  ValueId x_ = graph_.AddInput("x", DType::kFloat32, {kAnyDim});
  Feeds feeds_ = {{"x", TensorOf({2}, {1, -2})}};
  Refusals refusals_;
};

TEST_F(SmallModel, AChainRunsInItsOutputButNotOverItsFeed) {
  const StepResult step = Run(Add("Relu", {Add("Neg", {x_}, "first")}));
  EXPECT_EQ(ValuesOf(step.outputs[0]), (Values{0, 2}));
  EXPECT_EQ(step.stats.forwarded, 1);
  EXPECT_EQ(step.stats.arena_bytes, 0);
  EXPECT_EQ(refusals_.by_node.at("first"), Reason::kReadOnly);
  EXPECT_EQ(ValuesOf(feeds_["x"]), (Values{1, -2}));
}

TEST_F(SmallModel, ALaterReaderPreventsAForward) {
  const ValueId a = Add("Neg", {x_});
  const StepResult step = Run(Add("Sub", {Add("Relu", {a}, "relu"), a}));
  EXPECT_EQ(ValuesOf(step.outputs[0]), (Values{1, 0}));
  EXPECT_EQ(refusals_.by_node.at("relu"), Reason::kReadLater);
}

TEST_F(SmallModel, KernelsWorkInPlaceOnAJoinAndOnItsSlices) {
  const ValueId joined = Add("Relu", {Add("Concat", {Add("Neg", {x_}), Add("Abs", {x_})})});
  const std::vector<ValueId> halves = graph_.AddNodeWithOutputs(2, "Split", {joined});
  const ValueId y = Add("Concat", {Add("Neg", {halves[0]}), Add("Neg", {halves[1]})});
  const StepResult shared = Run(y);
  EXPECT_EQ(ValuesOf(shared.outputs[0]), (Values{0, -2, -1, -2}));
  EXPECT_EQ(shared.stats.copied_bytes + shared.stats.output_copied_bytes, 0);
  EXPECT_EQ(shared.stats.forwarded, 3);

  const StepResult apart = Run(y, {.alias = false, .forward = false, .plan = false});
  EXPECT_EQ(ValuesOf(apart.outputs[0]), ValuesOf(shared.outputs[0]));
  EXPECT_EQ(apart.stats.copied_bytes, 48);
  EXPECT_EQ(apart.stats.forwarded, 0);
  EXPECT_EQ(apart.stats.arena_bytes, 0);
  EXPECT_GT(apart.stats.unplanned_bytes, 0);
}

TEST_F(SmallModel, LaterStepsAllocateOnlyTheirOutputs) {
  LimitAllocator allocator(DefaultAllocator(), 1 << 20);
  const ValueId a = Add("Neg", {x_});
  const Model model =
      Make({Add("ReduceSum", {Add("Concat", {a, Add("Exp", {a})})})}, {.allocator = &allocator});
  const size_t arena = Must(model.Run(feeds_)).stats.arena_bytes;
  const uint64_t before = allocator.Stats().allocations;
  EXPECT_EQ(Must(model.Run(feeds_)).stats.unplanned_bytes, 0);
  EXPECT_EQ(allocator.Stats().allocations, before + 1);
  EXPECT_EQ(arena, 16);
  EXPECT_EQ(model.Trim(), arena);
  EXPECT_EQ(allocator.Stats().live_bytes, 0);
}

TEST_F(SmallModel, WritesIntoTheCallersBuffersUnlessTheyOverlap) {
  const ValueId a = Add("Neg", {x_});
  const Model model = Make({a, x_});
  const Tensor both = TensorOf({4}, {0, 0, 0, 0});
  Must(model.Run(feeds_, {.outputs = {Must(both.Slice(0, 2)), Must(both.Slice(2, 4))}}));
  EXPECT_EQ(ValuesOf(both), (Values{-1, 2, 1, -2}));
  EXPECT_TRUE(FailsWith(
      model.Run(feeds_, {.outputs = {Must(both.Slice(0, 2)), Must(both.Slice(1, 3))}}), "overlap"));
  EXPECT_TRUE(
      FailsWith(model.Run(feeds_, {.outputs = {feeds_["x"], Tensor()}}), "overlaps the input"));
  EXPECT_TRUE(
      FailsWith(model.Run(feeds_, {.outputs = {both, Tensor()}}), "its buffer is float32[4]"));
}

TEST_F(SmallModel, ThreadsShareAModelAcrossMoreShapesThanItCaches) {
  const ValueId joined = Add("Concat", {Add("Neg", {x_}), Add("Add", {x_, x_})});
  const Model model = Make({Add("ReduceSum", {joined})}, {.max_cached_plans = 2});
  std::vector<std::jthread> threads;
  for (int thread = 1; thread <= 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (int size = 1; size <= 20; ++size) {
        const Feeds feeds = {{"x", TensorOf({size % 5}, Values(size % 5, thread))}};
        EXPECT_EQ(ValuesOf(Must(model.Run(feeds)).outputs[0]), Values(1, thread * (size % 5)));
      }
    });
  }
}

TEST_F(SmallModel, AKernelThatKeepsItsOutputCostsMemoryButNoWrongValue) {
  static auto* const kept = new std::vector<Tensor>;
  RegisterOp({.name = "KeepOnes", .prepare = [](PrepareContext& node) -> absl::StatusOr<Kernel> {
                node.SetOutput(0, DType::kFloat32, node.input(0).shape);
                return [](KernelContext& context) -> absl::Status {
                  ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
                  std::ranges::fill(y->values<float>(), 1.0f);
                  kept->push_back(*y);
                  return absl::OkStatus();
                };
              }});
  const ValueId joined =
      Add("Concat", {Add("Neg", {Add("KeepOnes", {x_})}, "neg"), Add("Abs", {x_})});
  const Model model = Make({Add("ReduceSum", {joined})});
  for (int step = 0; step < 2; ++step) {
    const StepResult result = Must(model.Run(feeds_, {.events = &refusals_}));
    EXPECT_EQ(ValuesOf(result.outputs[0]), Values{1});
    EXPECT_GT(result.stats.unplanned_bytes, 0);
    EXPECT_EQ(refusals_.by_node.at("neg"), Reason::kOtherHandle);
  }
  for (const Tensor& tensor : std::exchange(*kept, {})) EXPECT_EQ(ValuesOf(tensor), (Values{1, 1}));
}

TEST_F(SmallModel, AUsersPassLowersAnOpThatHasNoKernel) {
  RegisterPass({"lower-minus", Phase::kLower, 0, [](Graph& graph, const ModelOptions&) {
                  for (Node& node : graph.nodes) {
                    if (node.op == "Minus") node.op = "Neg";
                  }
                  return absl::OkStatus();
                }});
  EXPECT_EQ(ValuesOf(Run(Add("Minus", {x_})).outputs[0]), (Values{-1, 2}));
}

TEST_F(SmallModel, NamesWhatIsWrongWithAGraph) {
  const auto create = [&](ValueId output) {
    graph_.outputs = {output};
    return Model::Create(graph_);
  };
  EXPECT_TRUE(FailsWith(create(Add("Foo", {Add("Bar", {x_})})), "unsupported ops: Bar, Foo"));
  EXPECT_TRUE(
      FailsWith(create(graph_.AddNode("Relu", {x_}, {{"slope", 1}})), "'slope' is not supported"));
  EXPECT_TRUE(FailsWith(create(graph_.AddNode("Gemm", {x_, x_}, {{"alpha", "two"}})), "'alpha'"));
  EXPECT_TRUE(FailsWith(create(Add("Add", {x_})), "it has 1 inputs"));
  const ValueId loop = Add("Add", {x_, x_});
  graph_.nodes.back().inputs[1] = loop;
  EXPECT_TRUE(FailsWith(create(loop), "cycle"));
}

TEST_F(SmallModel, NamesWhatIsWrongWithAStep) {
  const Model model = Make({Add("ReduceSum", {Add("Neg", {x_}, "held")})}, {.memory_limit = 7});
  EXPECT_TRUE(FailsWith(model.Run({}), "'x' was not given"));
  EXPECT_TRUE(FailsWith(model.Run({{"x", TensorOf<double>({1}, {1})}}), "has the type float32"));
  EXPECT_TRUE(FailsWith(model.Run({{"x", TensorOf({1, 1}, {1})}}), "was given [1, 1]"));
  EXPECT_TRUE(FailsWith(model.Run(feeds_), "needs at least 8 bytes"));
  EXPECT_TRUE(FailsWith(model.Run(feeds_), "8 bytes  held"));
  EXPECT_TRUE(model.Run({{"x", TensorOf({1}, {1})}}).ok());
}

}  // namespace
}  // namespace aliquot
