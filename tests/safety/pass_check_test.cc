// A wrong pass in each phase.
#include <algorithm>
#include <random>

#include <absl/functional/function_ref.h>

#include "aliquot/runtime/pass.h"
#include "aliquot/safety/check.h"
#include "tests/safety/random_graph.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

// Registered for good, so it acts only on graphs whose input has its name.
void PlantPass(const std::string& name, Phase phase, void (*spoil)(Graph&, Node&)) {
  RegisterPass(
      {name, phase, phase == Phase::kLower ? -1 : 5000, [=](Graph& graph, const ModelOptions&) {
         if (!graph.inputs.empty() && graph.values[graph.inputs[0].value].name == name) {
           for (Node& node : graph.nodes) spoil(graph, node);
         }
         return absl::OkStatus();
       }});
}

// Two convolutions with a join between them, and a product, which must be lowered to run.
CheckReport CheckNetwork(const std::string& input, bool as_written = true) {
  std::mt19937_64 random(1);
  const auto tensor = [&](Shape shape) {
    return RandomTensor(random, std::move(shape), DType::kFloat32, -1, 1);
  };
  Graph graph;
  const ValueId x = graph.AddInput(input, DType::kFloat32, {2, 4, 4, 4});
  const ValueId a = graph.AddNode("Conv", {x, graph.AddConstant(tensor({16, 4, 1, 1}))}, {}, "a");
  const ValueId join = graph.AddNode(
      "Concat", {graph.AddNode("Relu", {a}, {}, "relu"), graph.AddNode("Tanh", {a}, {}, "tanh")},
      {{"axis", 1}}, "join");
  const ValueId b =
      graph.AddNode("Conv", {join, graph.AddConstant(tensor({2, 32, 1, 1}))}, {}, "b");
  const ValueId rows = graph.AddNode("Flatten", {b}, {}, "rows");
  const ValueId scores =
      graph.AddNode("Gemm", {rows, graph.AddConstant(tensor({32, 5}))}, {}, "scores");
  graph.outputs = {graph.AddNode("Atan", {scores}, {}, "cost")};
  const Model model = Must(Model::Create(graph));
  const Feeds feeds = {{input, tensor({2, 4, 4, 4})}};
  return Must(as_written ? CheckSharing(model, feeds, graph) : CheckSharing(model, feeds));
}

void ExpectBlamed(const CheckReport& report, const std::string& pass, const std::string& node) {
  ASSERT_EQ(report.findings.size(), 1);
  const Finding& finding = report.findings[0];
  EXPECT_EQ(finding.hazard, Hazard::kWrongPass);
  EXPECT_EQ(finding.pass, pass) << finding;
  EXPECT_EQ(finding.node, node) << finding;
  EXPECT_LT(finding.begin, finding.end);
}

void SwapParts(Graph&, Node& node) {
  if (node.op == "Concat") std::swap(node.inputs[0], node.inputs[1]);
}

TEST(PassCheck, SoundPassesAgreeWithTheGraphAsWritten) {
  const CheckReport report = CheckNetwork("x");
  EXPECT_TRUE(report.findings.empty());
  EXPECT_GT(report.passes_compared, CheckNetwork("x", false).passes_compared);
  EXPECT_FALSE(report.rounding_is_amplified);
}

TEST(PassCheck, NamesAWrongLowering) {
  PlantPass("wrong-lowering", Phase::kLower, SwapParts);
  ExpectBlamed(CheckNetwork("wrong-lowering"), "wrong-lowering", "join");
}

TEST(PassCheck, NamesAWrongFusion) {
  PlantPass("wrong-fusion", Phase::kFuse, [](Graph& graph, Node& node) {
    if (node.name != "tanh") return;
    node.inputs[0] = std::ranges::find(graph.nodes, "relu", &Node::name)->outputs[0];
  });
  ExpectBlamed(CheckNetwork("wrong-fusion", false), "wrong-fusion", "tanh");
}

TEST(PassCheck, NamesAWrongLayout) {
  PlantPass("wrong-layout", Phase::kLayout, SwapParts);
  ExpectBlamed(CheckNetwork("wrong-layout"), "wrong-layout", "join");
}

TEST(PassCheck, NamesAWrongCut) {
  RegisterPass(
      {"wrong-cut", Phase::kCut, 5000, [](Graph& graph, const ModelOptions&) {
         if (graph.inputs.empty() || graph.values[graph.inputs[0].value].name != "wrong-cut") {
           return absl::OkStatus();
         }
         const auto at = std::ranges::find(graph.nodes, "cost", &Node::name) - graph.nodes.begin();
         std::vector<ValueId> pieces =
             graph.AddNodeWithOutputs(2, "Split", graph.nodes[at].inputs, {{"axis", 0}});
         for (ValueId& piece : pieces) piece = graph.AddNode("Atan", {piece});
         graph.nodes[at] = {
             "Concat", {pieces[1], pieces[0]}, graph.nodes[at].outputs, {{"axis", 0}}, "pieces"};
         return absl::OkStatus();
       }});
  ExpectBlamed(CheckNetwork("wrong-cut", false), "wrong-cut", "cost");
}

TEST(PassCheck, NamesAPassThatSpoilsAWeightInPlace) {
  PlantPass("wrong-weight", Phase::kSimplify, [](Graph& graph, Node& node) {
    if (node.op == "Add") graph.values[node.inputs[1]].constant.data<float>()[1] = 7;
  });
  const auto written = [] {
    Graph graph;
    const ValueId x = graph.AddInput("wrong-weight", DType::kFloat32, {2});
    graph.outputs = {
        graph.AddNode("Add", {x, graph.AddConstant(TensorOf({2}, {1.0F, 2.0F}))}, {}, "sum")};
    return graph;
  };
  const CheckReport report = Must(CheckSharing(
      Must(Model::Create(written())), {{"wrong-weight", TensorOf({2}, {1.0F, 2.0F})}}, written()));
  ExpectBlamed(report, "wrong-weight", "sum");
  EXPECT_EQ(report.findings.at(0).begin, 4);
}

// Its pass makes a Tanh of the Sin that has its name. Both rise over the feed.
CheckReport CheckWithWrongSine(const std::string& name, Phase phase,
                               absl::FunctionRef<ValueId(Graph&, ValueId)> build) {
  RegisterPass({name, phase, 5000, [=](Graph& graph, const ModelOptions&) {
                  for (Node& node : graph.nodes) {
                    if (node.op == "Sin" && node.name == name) node.op = "Tanh";
                  }
                  return absl::OkStatus();
                }});
  Graph graph;
  graph.outputs = {build(graph, graph.AddInput("x", DType::kFloat32, {3}))};
  return Must(
      CheckSharing(Must(Model::Create(graph)), {{"x", TensorOf({3}, {0.5F, 0.0F, 1.0F})}}, graph));
}

TEST(PassCheck, SeesAnErrorThatALabelHides) {
  const auto build = [](Graph& graph, ValueId x) {
    return graph.AddNode("ArgMax", {graph.AddNode("Sin", {x}, {}, "under-label")});
  };
  ExpectBlamed(CheckWithWrongSine("under-label", Phase::kFuse, build), "under-label",
               "under-label");
}

TEST(PassCheck, SeesPastShapesThatDependOnValues) {
  const auto build = [](Graph& graph, ValueId x) {
    const ValueId picked = graph.AddNode("Gather", {x, graph.AddNode("NonZero", {x})});
    return graph.AddNode("Sin", {picked}, {}, "second-stage");
  };
  ExpectBlamed(CheckWithWrongSine("second-stage", Phase::kFuse, build), "second-stage",
               "second-stage");
}

TEST(PassCheck, NamesTheNodeInWhoseBodyAPassIsWrong) {
  for (const Phase phase : {Phase::kLower, Phase::kSimplify, Phase::kFuse}) {
    const std::string name = "in-body-" + std::to_string(static_cast<int>(phase));
    const auto build = [&](Graph& graph, ValueId x) {
      auto body = std::make_shared<Graph>();
      body->outputs = {
          body->AddNode("Sin", {body->AddInput("row", DType::kFloat32, {})}, {}, name)};
      const ValueId rows = graph.AddNode("Scan", {x}, {{"num_scan_inputs", 1}}, "scan");
      graph.nodes.back().bodies = {body};
      return rows;
    };
    ExpectBlamed(CheckWithWrongSine(name, phase, build), name, "scan");
  }
}

TEST(PassCheck, AmplifiedRoundingIsNoFault) {
  PlantPass("rounds", Phase::kFuse, [](Graph& graph, Node& node) {
    if (node.op == "Mul") graph.values[node.inputs[1]].constant = TensorOf({}, {0.9999999F});
  });
  Graph graph;
  const ValueId x = graph.AddInput("rounds", DType::kFloat32, {2});
  const ValueId scaled = graph.AddNode("Mul", {x, graph.AddConstant(TensorOf({}, {1.0000001F}))});
  graph.outputs = {graph.AddNode("Floor", {scaled})};
  const CheckReport report =
      Must(CheckSharing(Must(Model::Create(graph)), {{"rounds", TensorOf({2}, {1.0F, 2.0F})}}));
  EXPECT_TRUE(report.findings.empty());
  EXPECT_TRUE(report.rounding_is_amplified);
}

}  // namespace
}  // namespace aliquot
