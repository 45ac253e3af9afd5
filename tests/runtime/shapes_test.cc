// Models whose shapes change from step to step, or depend on values.
#include <algorithm>
#include <cmath>
#include <random>
#include <thread>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "aliquot/runtime/kernel.h"
#include "aliquot/runtime/model.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using Values = std::vector<float>;

Tensor Noise(Shape shape) {
  Tensor tensor = Must(Tensor::Allocate(DType::kFloat32, std::move(shape)));
  std::minstd_rand random(tensor.elements() + 1);
  for (float& value : tensor.values<float>())
    value = static_cast<float>(random() % 2001) / 1000 - 1;
  return tensor;
}

// Negates, and counts how often it is prepared.
std::atomic<int> preparations = 0;
const bool kCounted = RegisterOp(
    {.name = "CountedNeg", .prepare = [](PrepareContext& node) -> absl::StatusOr<Kernel> {
       ++preparations;
       node.SetOutput(0, DType::kFloat32, node.input(0).shape);
       return [](KernelContext& context) -> absl::Status {
         ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
         std::ranges::transform(context.input(0).values<float>(), y->data<float>(), std::negate());
         return absl::OkStatus();
       };
     }});

class ChangingShapes : public testing::Test {
 protected:
  ValueId Add(const std::string& op, std::vector<ValueId> inputs, Attributes attributes = {}) {
    return graph_.AddNode(op, std::move(inputs), std::move(attributes));
  }
  ValueId List(const Ints& values) {
    return graph_.AddConstant(TensorOf<int64_t>({std::ssize(values)}, values));
  }
  ValueId Weights(Shape shape) { return graph_.AddConstant(Noise(std::move(shape))); }
  ValueId Input(const std::string& name, Shape shape, DType dtype = DType::kFloat32) {
    return graph_.AddInput(name, dtype, std::move(shape));
  }
  Model Make(std::vector<ValueId> outputs, ModelOptions options = {}) {
    graph_.outputs = std::move(outputs);
    return Must(Model::Create(graph_, std::move(options)));
  }

  // Runs `model`, and expects what a new model gives, which plans for these feeds alone.
  StepStats RunLikeNew(const Model& model, const Feeds& feeds) {
    const StepResult result = Must(model.Run(feeds));
    const StepResult expected = Must(Must(Model::Create(graph_)).Run(feeds));
    for (size_t i = 0; i < result.outputs.size(); ++i) {
      EXPECT_EQ(result.outputs[i].shape(), expected.outputs[i].shape());
      EXPECT_THAT(ValuesOf(result.outputs[i]),
                  testing::Pointwise(testing::FloatNear(1e-6), ValuesOf(expected.outputs[i])));
    }
    return result.stats;
  }

  Graph graph_;
};

TEST_F(ChangingShapes, OnlyNodesWhoseInputsChangeArePreparedAgain) {
  const ValueId growing = Add("CountedNeg", {Input("growing", {kAnyDim})});
  const ValueId fixed = Add("CountedNeg", {Input("fixed", {3})});
  const Model model = Make({Add("Add", {Add("ReduceSum", {growing}), fixed})});
  const auto run = [&](int64_t size) {
    const StepResult result = Must(model.Run(
        {{"growing", TensorOf({size}, Values(size, 1))}, {"fixed", TensorOf({3}, {0, 0, 1})}}));
    const auto sum = static_cast<float>(-size);
    EXPECT_EQ(ValuesOf(result.outputs[0]), (Values{sum, sum, sum - 1}));
    return result.stats;
  };
  const size_t arena = run(1000).arena_bytes;
  preparations = 0;
  for (int size = 900; size < 910; ++size) EXPECT_EQ(run(size).arena_bytes, arena);
  EXPECT_EQ(preparations, 10);

  // What outgrows its place gets room for more.
  const size_t grown = run(1001).arena_bytes;
  EXPECT_GT(grown, arena);
  EXPECT_EQ(run(1200).arena_bytes, grown);
  EXPECT_EQ(run(1200).plan_ms, 0);
  EXPECT_EQ(run(5000).unplanned_bytes, 0);
  EXPECT_EQ(preparations, 13);
}

TEST_F(ChangingShapes, WhatNoCutHelpsIsSeldomPlannedFromScratchAsItGrows) {
  const ValueId fixed = Add("CountedNeg", {Input("fixed", {3})});
  const ValueId sum = Add("ReduceSum", {Add("CountedNeg", {Input("x", {kAnyDim})})});
  const Model model = Make({Add("Add", {sum, fixed})}, {.prefer = Prefer::kMemory});
  for (int step = 0; step < 15; ++step) {
    if (step == 5) preparations = 0;
    Must(model.Run({{"x", Noise({100'000 + 100 * step})}, {"fixed", Noise({3})}}));
  }
  EXPECT_EQ(preparations, 10);
}

TEST_F(ChangingShapes, ShapesThatComeBackGetPlansOfTheirOwn) {
  const Model model = Make({Add("CountedNeg", {Input("x", {kAnyDim})})});
  for (int step = 0; step < 12; ++step) {
    if (step == 6) preparations = 0;
    Must(model.Run({{"x", Noise({5 + step % 3})}}));
  }
  EXPECT_EQ(preparations, 0);
}

TEST_F(ChangingShapes, JoinsSlicesAndShapeArithmeticFollowTheSizes) {
  const ValueId x = Input("x", {kAnyDim, 4});
  const ValueId y = Input("y", {kAnyDim, 4});
  const ValueId joined = Add("Concat", {Add("Neg", {x}), Add("Abs", {y})}, {{"axis", 0}});
  const ValueId rows = Add("Shape", {y}, {{"end", 1}});
  const ValueId head = Add("Slice", {Add("Relu", {joined}), List({0}), rows});
  const ValueId flat = Add("Reshape", {head, Add("Mul", {rows, List({4})})});
  const Model model = Make({Add("Mul", {flat, Add("Cast", {rows}, {{"to", 1}})}), Add("Exp", {x})});
  for (const auto& [a, b] : {std::pair(5, 7),
                             {9, 3},
                             {3, 3},
                             {1, 6},
                             {0, 2},
                             {40, 50},
                             {6, 0},
                             {7, 5},
                             {4, 4},
                             {2, 9}}) {
    const StepStats stats = RunLikeNew(model, {{"x", Noise({a, 4})}, {"y", Noise({b, 4})}});
    EXPECT_EQ(stats.unplanned_bytes, 0);
    EXPECT_EQ(stats.copied_bytes, 0);
  }
}

// At the first size the Slice takes all of the image, and the layout pass leaves it out.
TEST_F(ChangingShapes, ARewriteThatRestedOnEqualSizesIsNotKept) {
  const ValueId image = Add("Conv", {Input("x", {1, 3, kAnyDim, 5}), Weights({16, 3, 1, 1})});
  const ValueId top = Add("Slice", {image, List({0}), List({9}), List({2})});
  const Model model = Make({Add("GlobalAveragePool", {top})});
  for (const int height : {7, 12, 6, 14}) RunLikeNew(model, {{"x", Noise({1, 3, height, 5})}});
}

// The layout pass builds the sizes of the Resize into a constant of its own.
TEST_F(ChangingShapes, ARewriteThatAbsorbedAConstantIsNotKept) {
  const ValueId image = Add("Conv", {Input("x", {1, 3, 5, 5}), Weights({16, 3, 1, 1})});
  const ValueId like = Input("like", {1, 16, kAnyDim, kAnyDim});
  const ValueId resized = Add("Resize", {image, kNoValue, kNoValue, Add("Shape", {like})});
  const Model model = Make({Add("GlobalAveragePool", {resized})});
  for (const int size : {7, 9, 12}) {
    RunLikeNew(model, {{"x", Noise({1, 3, 5, 5})}, {"like", Noise({1, 16, size, size + 11})}});
  }
}

TEST_F(ChangingShapes, AShapeThatDoesNotFitFailsAndSpoilsNothing) {
  const Model model = Make({Add("Add", {Input("x", {kAnyDim}), Input("y", {kAnyDim})})});
  RunLikeNew(model, {{"x", Noise({5})}, {"y", Noise({5})}});
  EXPECT_TRUE(FailsWith(model.Run({{"x", Noise({6})}, {"y", Noise({7})}}), "broadcast"));
  RunLikeNew(model, {{"x", Noise({8})}, {"y", Noise({8})}});
}

TEST_F(ChangingShapes, PlansStayWithinTheirBoundAndGoWithTrim) {
  const ValueId x = Input("x", {kAnyDim, kAnyDim, kAnyDim});
  const std::vector<ValueId> outputs = {Add("Relu", {Add("Neg", {x})})};
  // No plan can be resized for another pattern of ones.
  const auto run = [&](const Model& model, int pattern) {
    return Must(model.Run({{"x", Noise({1 + pattern % 2, 1 + pattern / 2 % 2, 1 + pattern / 4})}}))
        .stats;
  };
  const size_t one_plan = run(Make(outputs), 0).cache_bytes;
  const Model model = Make(outputs, {.max_cache_bytes = 3 * one_plan});
  size_t most = 0;
  for (int pattern = 0; pattern < 8; ++pattern)
    most = std::max(most, run(model, pattern).cache_bytes);
  EXPECT_GT(most, one_plan);
  EXPECT_LE(most, 3 * one_plan);
  model.Trim();
  const StepStats again = run(model, 0);
  EXPECT_GT(again.plan_ms, 0);
  EXPECT_EQ(again.cache_bytes, one_plan);
}

TEST_F(ChangingShapes, TheLimitHoldsAtEverySize) {
  const ValueId x = Input("x", {kAnyDim});
  const Model model = Make({Add("ReduceSum", {Add("CountedNeg", {x})})}, {.memory_limit = 4096});
  for (const int size : {100, 900, 1024, 10}) {
    EXPECT_LE(RunLikeNew(model, {{"x", Noise({size})}}).arena_bytes, 4096);
    EXPECT_TRUE(FailsWith(model.Run({{"x", Noise({1025 + size})}}), "past the memory limit"));
  }
}

TEST_F(ChangingShapes, ProductsOfAnySizeAreRightAndEachRowStandsAlone) {
  for (const auto& [k, n] : {std::pair(1, 1), {7, 19}, {300, 70}, {20, 145}}) {
    graph_ = {};
    const Tensor b = Noise({k, n});
    const ValueId a = Input("a", {kAnyDim, k});
    const Model model =
        Make({Add("MatMul", {a, graph_.AddConstant(b)}), Add("MatMul", {a, Input("b", {k, n})})});
    const Tensor all = Noise({26, k});
    Values expected(26 * static_cast<size_t>(n));
    for (int at = 0; at < std::ssize(expected); ++at) {
      double sum = 0;
      for (int i = 0; i < k; ++i) {
        sum += double{all.data<float>()[at / n * k + i]} * b.data<float>()[i * n + at % n];
      }
      expected[at] = static_cast<float>(sum);
    }
    Values whole;
    for (const int m : {26, 1, 2, 7}) {
      const StepResult result = Must(model.Run({{"a", Must(all.Slice(0, m))}, {"b", b}}));
      if (whole.empty()) whole = ValuesOf(result.outputs[0]);
      const Values rows(whole.begin(), whole.begin() + int64_t{m} * n);
      EXPECT_EQ(ValuesOf(result.outputs[0]), rows);
      EXPECT_EQ(ValuesOf(result.outputs[1]), rows);
    }
    for (size_t at = 0; at < whole.size(); ++at) ASSERT_NEAR(whole[at], expected[at], 1e-4);
  }
}

TEST_F(ChangingShapes, ASmallFeedThatGivesAShapeIsPlannedFor) {
  const ValueId times = Add("Add", {Input("times", {1}, DType::kInt64), List({1})});
  const Model model = Make({Add("ReduceSum", {Add("Tile", {Input("x", {2}), times})})});
  Tensor feed = TensorOf<int64_t>({1}, {0});
  for (const int count : {100, 7, 300, 7, 0}) {
    *feed.data<int64_t>() = count;  // The plan must not have kept the caller's tensor.
    const StepResult step = Must(model.Run({{"x", TensorOf({2}, {1, -2})}, {"times", feed}}));
    EXPECT_EQ(ValuesOf(step.outputs[0]), Values(1, -1 - count));
    EXPECT_EQ(step.stats.unplanned_bytes, 0);
  }
}

// y has twice the largest element of x as its length, and all after it depends on that.
class ValueDependentShapes : public ChangingShapes {
 protected:
  Model MakeInTwoStages(ModelOptions options = {}) {
    const ValueId x = Input("x", {kAnyDim});
    const ValueId doubled = Add("Add", {x, x});
    const ValueId length = Add("Cast", {Add("ReduceMax", {doubled})}, {{"to", 7}});
    const ValueId y = Add("Expand", {Add("ReduceSum", {doubled}), length});
    const ValueId size = Add("Cast", {Add("Shape", {doubled})}, {{"to", 1}});
    return Make({Add("ReduceSum", {Add("Add", {Add("CountedNeg", {y}), size})}), doubled},
                std::move(options));
  }
  static Feeds FeedsFor(int most) {
    Values x(100, 0);
    x[50] = static_cast<float>(most);
    return {{"x", TensorOf({100}, x)}};
  }
  static Values SumFor(int most) { return Values(1, 2 * most * (100 - 2 * most)); }
};

TEST_F(ValueDependentShapes, TheRestIsPlannedOnceTheValuesAreKnown) {
  const Model model = MakeInTwoStages();
  for (const int most : {500, 20, 0, 900, 900}) {
    const StepResult step = Must(model.Run(FeedsFor(most)));
    EXPECT_EQ(ValuesOf(step.outputs[0]), SumFor(most));
    EXPECT_EQ(ValuesOf(step.outputs[1])[50], 2 * most);
    EXPECT_GE(step.stats.arena_bytes, 16 * most);
    EXPECT_LT(step.stats.unplanned_bytes, 450);  // Just what passes between the stages.
  }
  EXPECT_EQ(Must(model.Run(FeedsFor(900))).stats.plan_ms, 0);
}

TEST_F(ValueDependentShapes, TheStagesAreOneStepWithOneLimit) {
  struct Steps final : EventSink {
    void Record(const Event& event) override {
      if (event.kind == EventKind::kStepBegin || event.kind == EventKind::kStepEnd) ++edges;
    }
    int edges = 0;
  } steps;
  const Model model = MakeInTwoStages({.memory_limit = 8000});
  const Tensor sum = TensorOf({1}, {0});
  Must(model.Run(FeedsFor(30), {.outputs = {sum, Tensor()}, .events = &steps}));
  EXPECT_EQ(ValuesOf(sum), SumFor(30));
  EXPECT_EQ(steps.edges, 2);
  EXPECT_TRUE(FailsWith(model.Run(FeedsFor(490)), "past the memory limit"));
  EXPECT_EQ(ValuesOf(Must(model.Run(FeedsFor(400))).outputs[0]), SumFor(400));
}

TEST_F(ValueDependentShapes, ThreadsFindAndResizeThePlansAtOnce) {
  const Model model = MakeInTwoStages({.max_cached_plans = 2});
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (int most = thread; most < 40; most += 3) {
        EXPECT_EQ(ValuesOf(Must(model.Run(FeedsFor(most))).outputs[0]), SumFor(most));
      }
    });
  }
}

}  // namespace
}  // namespace aliquot
