#include "aliquot/runtime/state.h"

#include <numeric>
#include <random>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "aliquot/allocator/arena.h"
#include "aliquot/runtime/kernel.h"

namespace aliquot {
namespace {

constexpr int64_t kRowWidth = 300;

// Adds the negated rows to a list, and gives one row of that, by an index that may be wrong.
Model ListModel(ModelOptions options = {}) {
  Graph graph;
  const ValueId past = graph.AddInput("past", DType::kFloat32, {1, kAnyDim, kRowWidth});
  const ValueId rows = graph.AddInput("rows", DType::kFloat32, {1, kAnyDim, kRowWidth});
  const ValueId pick = graph.AddInput("pick", DType::kInt64, {});
  const ValueId present =
      graph.AddNode("Concat", {past, graph.AddNode("Neg", {rows})}, {{"axis", 1}}, "present");
  graph.outputs = {graph.AddNode("Gather", {present, pick}, {{"axis", 1}}, "picked"), present};
  return *Model::Create(std::move(graph), std::move(options));
}

absl::StatusOr<StepResult> AddRows(State& state, const std::vector<float>& rows, int64_t pick) {
  return state.Run(
      {{"rows", *Tensor::FromValues<float>({1, std::ssize(rows) / kRowWidth, kRowWidth}, rows)},
       {"pick", *Tensor::FromValues<int64_t>({}, {pick})}});
}

TEST(State, BranchesShareTheirPast) {
  Arena arena;
  const Model model = ListModel({.allocator = &arena});
  State prompt = *State::Create(model);
  EXPECT_EQ(prompt.pairs(), (StatePairs{{"present", "past"}}));
  ASSERT_TRUE(AddRows(prompt, std::vector<float>(1000 * kRowWidth, 1), 0).ok());
  EXPECT_EQ(prompt.bytes(), 1000 * kRowWidth * sizeof(float));
  model.Trim();
  const size_t before = arena.Stats().live_bytes;
  std::vector<State> branches;
  for (int i = 0; i < 8; ++i) {
    ASSERT_TRUE(
        AddRows(branches.emplace_back(prompt.Clone()), std::vector<float>(kRowWidth), 0).ok());
  }
  model.Trim();
  EXPECT_LT(arena.Stats().live_bytes - before, prompt.bytes() / 2);
}

TEST(State, AgreesWithAnOracleThroughClonesTruncationsAndFailedSteps) {
  const Model model = ListModel();
  std::vector<std::pair<State, std::vector<float>>> all;
  all.emplace_back(*State::Create(model), std::vector<float>());
  std::mt19937 random(7);
  for (int turn = 0; turn < 150; ++turn) {
    auto& [state, oracle] = all[random() % all.size()];
    std::vector<float> rows((1 + random() % 3) * kRowWidth);
    std::iota(rows.begin(), rows.end(), static_cast<float>(1000 * turn));
    const unsigned action = random() % 6;
    if (action == 0) {
      const auto length = static_cast<int64_t>(random() % (state.length() + 1));
      ASSERT_TRUE(state.Truncate(length).ok());
      oracle.resize(length * kRowWidth);
    } else if (action == 1) {
      EXPECT_FALSE(AddRows(state, rows, 9999).ok());
    } else if (action == 2) {
      all.emplace_back(state.Clone(), std::vector(oracle));
      if (all.size() > 4) all.erase(all.begin());
    } else {
      const absl::StatusOr<StepResult> result = AddRows(state, rows, 0);
      ASSERT_TRUE(result.ok()) << result.status();
      for (const float value : rows) oracle.push_back(-value);
      EXPECT_EQ(result->outputs[0].data<float>()[1], oracle[1]);
    }
    for (const auto& [each, wanted] : all) {
      const Tensor held = *each.Get("past");
      ASSERT_TRUE(std::ranges::equal(held.values<float>(), wanted)) << "turn " << turn;
    }
  }
}

// Gives its input, and counts how often it is prepared.
int view_preparations = 0;
const bool kCountedView =
    RegisterOp({.name = "CountedView",
                .views = Views::kRelabels,
                .prepare = [](PrepareContext& node) -> absl::StatusOr<Kernel> {
                  ++view_preparations;
                  node.SetOutput(0, node.input(0).dtype, node.input(0).shape);
                  node.SetView(0, 0);
                  return Kernel();
                }});

TEST(PlainLoop, ResizesTheBranchOfAMergedDecoder) {
  const auto branch = [](bool reads_past) {
    auto body = std::make_shared<Graph>();
    const ValueId past = body->AddInput("past", DType::kFloat32, {kAnyDim});
    const ValueId row = body->AddNode("CountedView", {body->AddInput("row", DType::kFloat32, {1})});
    body->outputs = {reads_past ? body->AddNode("Concat", {past, row}, {{"axis", 0}}) : row};
    return body;
  };
  Graph graph;
  const std::vector<ValueId> inputs = {graph.AddInput("choice", DType::kBool, {1}),
                                       graph.AddInput("past", DType::kFloat32, {kAnyDim}),
                                       graph.AddInput("row", DType::kFloat32, {1})};
  graph.outputs = {graph.AddNode("If", inputs, {{"captured", 2}}, "present")};
  graph.nodes.back().bodies = {branch(true), branch(false)};
  const Model model = *Model::Create(std::move(graph));
  Feeds feeds = {{"choice", *Tensor::FromValues<bool>({1}, {true})},
                 {"past", *Tensor::FromValues<float>({3}, {1, 1, 1})},
                 {"row", *Tensor::FromValues<float>({1}, {2})}};
  for (int step = 0; step < 4; ++step) {
    if (step == 1) view_preparations = 0;
    feeds["past"] = model.Run(feeds)->outputs[0];
  }
  EXPECT_EQ(view_preparations, 0);
  EXPECT_THAT(feeds["past"].values<float>(), testing::ElementsAre(1, 1, 1, 2, 2, 2, 2));
}

}  // namespace
}  // namespace aliquot
