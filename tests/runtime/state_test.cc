#include "aliquot/runtime/state.h"

#include <numeric>
#include <random>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "aliquot/runtime/kernel.h"
#include "runtime/state/contents.h"

namespace aliquot {
namespace {

constexpr int64_t kRowWidth = 300;

// Adds the negated rows to a list, and gives one row of that, by an index that may be wrong.
Model ListModel() {
  Graph graph;
  const ValueId past = graph.AddInput("past", DType::kFloat32, {1, kAnyDim, kRowWidth});
  const ValueId rows = graph.AddInput("rows", DType::kFloat32, {1, kAnyDim, kRowWidth});
  const ValueId pick = graph.AddInput("pick", DType::kInt64, {});
  const ValueId present =
      graph.AddNode("Concat", {past, graph.AddNode("Neg", {rows})}, {{"axis", 1}}, "present");
  graph.outputs = {graph.AddNode("Gather", {present, pick}, {{"axis", 1}}, "picked"), present};
  return *Model::Create(std::move(graph));
}

absl::StatusOr<StepResult> AddRows(State& state, const std::vector<float>& rows, int64_t pick) {
  return state.Run(
      {{"rows", *Tensor::FromValues<float>({1, std::ssize(rows) / kRowWidth, kRowWidth}, rows)},
       {"pick", *Tensor::FromValues<int64_t>({}, {pick})}});
}

TEST(State, NeverMovesAnOldRow) {
  const Model model = ListModel();
  State state = *State::Create(model);
  EXPECT_EQ(state.pairs(), (StatePairs{{"present", "past"}}));
  const auto first_row = [&] { return internal::StateContents::Of(state).parts[0].tensor().raw(); };
  const std::vector<float> rows(100 * kRowWidth, 1);
  ASSERT_TRUE(AddRows(state, rows, 0).ok());
  const std::byte* const start = first_row();
  for (int step = 0; step < 10; ++step) {
    ASSERT_TRUE(state.Truncate(state.length() - 7).ok());
    ASSERT_TRUE(AddRows(state, rows, 0).ok());
    EXPECT_EQ(first_row(), start);
  }
  EXPECT_EQ(state.bytes(), 1030 * kRowWidth * sizeof(float));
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
