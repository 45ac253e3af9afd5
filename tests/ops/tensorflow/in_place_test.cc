#include <cstring>
#include <map>

#include "aliquot/runtime/model.h"
#include "tests/ops/tensorflow/samples.h"

namespace aliquot {
namespace {

// Where each tensor was made, and why forwards were refused.
struct Placements final : EventSink {
  void Record(const Event& event) override {
    const std::string tensor(event.tensor);
    if (event.kind == EventKind::kOutput) address[tensor] = event.address;
    if (event.kind == EventKind::kForwardRefused) refusals.emplace(event.op, event.reason);
    if (event.kind == EventKind::kForward)
      forwarded_rank[std::string(event.op)] = event.shape.size();
  }

  bool OutputTookAnInput() const {
    for (const auto& [output, at] : address) {
      for (const auto& [input, from] : address) {
        if (output.starts_with("op") && input.starts_with("in") && at == from) return true;
      }
    }
    return false;
  }
  bool Refused(const std::string& op, Reason reason) const {
    const auto [begin, end] = refusals.equal_range(op);
    return std::any_of(begin, end, [&](const auto& each) { return each.second == reason; });
  }

  std::map<std::string, const void*> address;
  std::multimap<std::string, Reason> refusals;
  std::map<std::string, size_t> forwarded_rank;
};

// The op on computed inputs. With `read_again`, each of those has a second reader, which runs
// later.
std::vector<Tensor> RunSample(const KernelSample& sample, bool read_again, Placements& placements) {
  Graph graph;
  Feeds feeds;
  std::vector<ValueId> inputs;
  std::vector<ValueId> computed;
  for (const Tensor& tensor : sample.inputs) {
    if (tensor.dtype() != DType::kFloat32) {
      inputs.push_back(graph.AddConstant(tensor));
      continue;
    }
    const std::string name = Text("feed", inputs.size());
    feeds[name] = tensor;
    const ValueId feed = graph.AddInput(name, tensor.dtype(), tensor.shape());
    computed.push_back(graph.AddNode("AddN", {feed}, {}, Text("in", inputs.size())));
    inputs.push_back(computed.back());
  }
  graph.outputs =
      graph.AddNodeWithOutputs(sample.outputs, sample.op, inputs, sample.attributes, "op");
  for (const ValueId input : read_again ? computed : std::vector<ValueId>()) {
    graph.outputs.push_back(graph.AddNode("Neg", {input}));
    graph.nodes.back().after = {graph.outputs[0]};
  }
  return Must(Must(Model::Create(graph)).Run(feeds, {.events = &placements})).outputs;
}

std::vector<KernelSample> Families() {
  std::vector<KernelSample> samples = TrainingSamples();
  const Tensor x = TensorOf({2, 2}, {1, -2, 3, 0.5});
  for (const char* op : {"Exp", "Relu", "Elu", "Softmax", "LogSoftmax"})
    samples.push_back({op, {x}});
  samples.push_back({"Sub", {TensorOf({2}, {1, 2}), x}});
  samples.push_back({"CollectiveReduce", {x}, {{"group_size", 1}}});
  return samples;
}

class TrainingFamily : public testing::TestWithParam<KernelSample> {};

TEST_P(TrainingFamily, TakesItsInputUnlessASecondReaderPreventsIt) {
  Placements alone;
  Placements shared;
  const std::vector<Tensor> in_place = RunSample(GetParam(), /*read_again=*/false, alone);
  const std::vector<Tensor> apart = RunSample(GetParam(), /*read_again=*/true, shared);
  EXPECT_TRUE(alone.OutputTookAnInput());
  EXPECT_FALSE(shared.OutputTookAnInput());
  EXPECT_TRUE(shared.Refused(GetParam().op, Reason::kReadLater));
  for (size_t i = 0; i < in_place.size(); ++i) {
    ASSERT_EQ(in_place[i].shape(), apart[i].shape());
    EXPECT_EQ(std::memcmp(in_place[i].raw(), apart[i].raw(), apart[i].bytes()), 0) << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, TrainingFamily, testing::ValuesIn(Families()),
                         [](const auto& each) { return Text(each.param.op, "_", each.index); });

Tensor Filled(const Shape& shape, float value) {
  return TensorOf(shape, std::vector(shape.elements(), value));
}

TEST(BlockedGradientTest, WorksInPlaceOnBlocksButNotAcrossLayouts) {
  const Shape shape = {1, 16, 2, 2};
  Graph graph;
  const ValueId x = graph.AddInput("x", DType::kFloat32, shape);
  const ValueId plain = graph.AddNode("Neg", {x});
  const ValueId y = graph.AddNode("Conv", {plain, graph.AddConstant(Filled({16, 16, 1, 1}, -1))});
  const ValueId dy = graph.AddNode("Conv", {x, graph.AddConstant(Filled({16, 16, 1, 1}, 2))});
  graph.outputs = {graph.AddNode("ReluGrad", {dy, y})};

  Tensor image = Filled(shape, 1);
  for (int64_t i = 0; i < image.elements(); i += 4) image.data<float>()[i] = -1;
  Placements placements;
  const StepResult result =
      Must(Must(Model::Create(graph)).Run({{"x", image}}, {.events = &placements}));
  EXPECT_EQ(placements.forwarded_rank["ReluGrad"], 5);
  EXPECT_FALSE(placements.forwarded_rank.contains("_ToBlocked"));
  EXPECT_FALSE(placements.forwarded_rank.contains("_FromBlocked"));
  for (int i = 0; i < 64; ++i) EXPECT_EQ(ValuesOf(result.outputs[0])[i], i % 4 == 0 ? 0 : 32);
}

TEST(BlockedGradientTest, RefusesAnInputOfTheSameSizeInAnotherLayout) {
  Graph graph;
  const ValueId x = graph.AddNode("Neg", {graph.AddInput("x", DType::kFloat32, {1, 1, 1, 1, 16})});
  const ValueId blocked = graph.AddNode("Neg", {graph.AddNode("Abs", {x})});
  graph.nodes.back().layout = Layout::kBlocked;
  graph.outputs = {graph.AddNode("ReluGrad", {blocked, x})};
  Placements placements;
  Must(Must(Model::Create(graph))
           .Run({{"x", Filled({1, 1, 1, 1, 16}, 1)}}, {.events = &placements}));
  EXPECT_TRUE(placements.Refused("ReluGrad", Reason::kLayoutDiffers));
}

TEST(AccumulateTest, SixtyFourTermsNeedRoomForThree) {
  constexpr int64_t kMiB = 1 << 20;
  Graph graph;
  const ValueId x = graph.AddInput("x", DType::kFloat32, {kMiB / 4});
  std::vector<ValueId> terms(64);
  for (int i = 0; i < 64; ++i) {
    terms[i] = graph.AddNode("Mul", {x, graph.AddConstant(Filled({}, i + 1))});
  }
  graph.outputs = {graph.AddNode("ReduceMax", {graph.AddNode("AccumulateNV2", terms)})};
  const StepResult result = Must(Must(Model::Create(graph)).Run({{"x", Filled({kMiB / 4}, 1)}}));
  EXPECT_LE(result.stats.arena_bytes, 3 * kMiB);
  EXPECT_EQ(result.stats.unplanned_bytes, 0);
  EXPECT_EQ(ValuesOf(result.outputs[0]), std::vector<float>{64 * 65 / 2.0});
}

TEST(AccumulateTest, SumsFromFirstToLastWhicheverTermIsOverwritten) {
  for (const char* op : {"AddN", "AccumulateNV2"}) {
    Graph graph;
    const ValueId big = graph.AddInput("big", DType::kFloat32, {1});
    const ValueId one = graph.AddInput("one", DType::kFloat32, {1});
    graph.outputs = {graph.AddNode(op, {big, one, graph.AddNode("Neg", {big})}, {}, "sum")};
    const Model model = Must(Model::Create(graph));
    const StepResult result = Must(model.Run({{"big", Filled({1}, 1e9)}, {"one", Filled({1}, 1)}}));
    EXPECT_EQ(ValuesOf(result.outputs[0]), std::vector<float>{0}) << op;
    EXPECT_EQ(model.output_names()[0], "sum");
  }
}

TEST(TrainingOpsTest, NameWhatIsWrongWithTheirInputs) {
  const auto fault = [](const KernelSample& sample) {
    Graph graph;
    std::vector<ValueId> inputs;
    inputs.reserve(sample.inputs.size());
    for (const Tensor& tensor : sample.inputs) inputs.push_back(graph.AddConstant(tensor));
    graph.outputs = graph.AddNodeWithOutputs(sample.outputs, sample.op, inputs, sample.attributes);
    return Model::Create(graph).status();
  };
  const Tensor square = Filled({2, 2}, 1);
  const Tensor pixel = Filled({1, 1, 1, 1}, 1);
  const auto list = [](const Ints& values) {
    return TensorOf<int64_t>({std::ssize(values)}, values);
  };
  EXPECT_TRUE(FailsWith(fault({"MatrixInverse", {square}}), "matrix 0: it is not invertible"));
  EXPECT_TRUE(FailsWith(fault({"Cholesky", {Filled({2, 3}, 1)}}), "not square"));
  EXPECT_TRUE(FailsWith(fault({"AccumulateNV2", {square, square, Filled({2}, 1)}}), "not [2, 2]"));
  EXPECT_TRUE(FailsWith(fault({"BiasAdd", {square, Filled({1}, 1)}}), "not [2]"));
  EXPECT_TRUE(FailsWith(fault({"ReluGrad", {square, Filled({2}, 1)}}), "must be equal"));
  EXPECT_TRUE(
      FailsWith(fault({"SparseSoftmaxCrossEntropyWithLogits", {square, list({0, 2})}, {}, 2}),
                "the label of row 1 is 2"));
  EXPECT_TRUE(FailsWith(
      fault({"FractionalAvgPoolGrad", {list({1, 2, 2, 1}), pixel, list({0, 3}), list({0, 2})}}),
      "must rise within 0 to 2"));
}

}  // namespace
}  // namespace aliquot
