// Every registered op goes through the kit. Plain inputs are tried first; an op that accepts none
// of them, or has a forward that they do not reach, needs an entry in Samples().
#include <algorithm>
#include <set>

#include "aliquot/safety/kernel_check.h"
#include "kernels/simd.h"
#include "runtime/model/model_state.h"
#include "tests/ops/deployed_samples.h"
#include "tests/ops/tensorflow/samples.h"
#include "tests/runtime/programs.h"
#include "tests/safety/random_graph.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

Tensor Random(Shape shape, DType dtype = DType::kFloat32, double low = -2) {
  static std::mt19937_64 random(1);
  return RandomTensor(random, std::move(shape), dtype, low, 2);
}
Tensor Positive(Shape shape) { return Random(std::move(shape), DType::kFloat32, 0.5); }
Tensor List(const Ints& values) { return TensorOf<int64_t>({std::ssize(values)}, values); }
Tensor Scalar(int64_t value) { return TensorOf<int64_t>({}, {value}); }

// Inputs all alike, of each type, with sizes that leave a tail after any vector.
std::vector<KernelSample> PlainSamples(const OpDef& op) {
  std::vector<KernelSample> samples;
  const int inputs = op.inputs.max == kUnbounded ? std::max(op.inputs.min, 3) : op.inputs.min;
  const int outputs = op.outputs.max == kUnbounded ? 2 : op.outputs.min;
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kInt32, DType::kBool}) {
    KernelSample& sample = samples.emplace_back(KernelSample{.op = op.name, .outputs = outputs});
    for (int i = 0; i < inputs; ++i) sample.inputs.push_back(Random({3, 37}, dtype));
  }
  if (inputs != 2) return samples;
  samples.push_back({op.name, {Random({3, 37}), Random({37})}, {}, outputs});
  samples.push_back({op.name, {Random({3, 1}), Random({3, 37})}, {}, outputs});
  return samples;
}

std::vector<KernelSample> Samples() {
  const Tensor matrix = Random({3, 37});
  const Tensor other = Random({3, 37});
  const Tensor mask = Random({3, 37}, DType::kBool);
  const Tensor image = Random({2, 4, 6, 10});
  const auto channels = [] { return Positive({4}); };
  const Attributes window = {{"kernel_shape", Ints{3, 3}}, {"pads", Ints(4, 1)}};
  const auto scope = [](const char* shapes) -> Attributes {
    return {{"T", 1}, {"_offsets", Ints{0, 64}}, {"_elements", 32}, {shapes, Shapes{{3}, {4}}}};
  };
  return {
      {"AveragePool", {image}, window},
      {"Cast", {matrix}, {{"to", 11}}},
      {"Cast", {matrix}, {{"to", 1}}},
      {"Clip", {matrix, TensorOf({}, {-1.0F}), TensorOf({}, {1.0F})}},
      {"Concat", {matrix, other}, {{"axis", 0}}},
      {"Concat", {matrix, other}, {{"axis", 1}}},
      {"ConstantOfShape", {List({3, 5})}},
      {"Conv", {image, Random({5, 4, 3, 3}), Random({5})}},
      {"ConvTranspose", {image, Random({4, 3, 2, 2})}, {{"strides", Ints{2, 2}}}},
      {"CumSum", {matrix, Scalar(1)}},
      {"DepthToSpace", {image}, {{"blocksize", 2}}},
      {"Expand", {matrix, List({2, 3, 37})}},
      {"Gather", {matrix, List({2, 0})}},
      {"GatherElements", {matrix, Random({3, 5}, DType::kInt64)}, {{"axis", 1}}},
      {"GatherND", {matrix, TensorOf<int64_t>({2, 1}, {2, 0})}},
      {"GlobalAveragePool", {image}},
      {"GlobalMaxPool", {image}},
      {"InstanceNormalization", {image, channels(), channels()}},
      {"LRN", {image}, {{"size", 3}}},
      {"MatMul", {matrix, Random({37, 5})}},
      {"MaxPool", {image}, window},
      {"MaxPool", {image}, window, 2},
      {"Pad", {matrix, List({1, 2, 0, 1})}},
      {"Range", {Scalar(1), Scalar(20), Scalar(3)}},
      {"Reshape", {matrix, List({-1})}},
      {"Resize", {image, {}, TensorOf({4}, {1.0F, 1.0F, 2.0F, 1.5F})}, {{"mode", "linear"}}},
      {"ScatterND", {matrix, TensorOf<int64_t>({3, 1}, {2, 0, 1}), other}},
      {"Slice", {matrix, List({1}), List({3})}},
      {"Slice", {matrix, List({1}), List({30}), List({1}), List({2})}},
      {"SpaceToDepth", {image}, {{"blocksize", 2}}},
      {"Split", {matrix}, {{"axis", 1}}, 3},
      {"TensorScatter", {image, Random({2, 4, 2, 10}), List({5, 1})}, {{"mode", "circular"}}},
      {"Tile", {matrix, List({2, 2})}},
      {"Unsqueeze", {matrix, List({1})}},
      {"Where", {mask, matrix, other}},
      {"_GatherPanels", {matrix, List({36, -2})}, {{"rows", 3}, {"columns", 37}, {"axis", 1}}},
      {"_GatherPanels", {Random({2, 4, 8}), List({2, 0})}, {{"rows", 3}, {"columns", 13}}},
      {"_Attention", {image, image, image, Random({6, 6})}},
      {"_Attention", {Random({2, 4, 37, 10}), image, image, Random({37, 6}, DType::kBool)}},
      {"_AttentionScores", {image, image, image}, {{"stage", 3}}},
      {"_ExtendCache", {image, Random({2, 4, 2, 10}), List({4, 1}), Scalar(6)}},
      {"_ExtendCache", {image, Random({2, 4, 2, 10}), List({6, 1}), Scalar(8)}},
      {"_SlideCache", {image, Random({2, 4, 2, 10}), List({4, 5}), List({0, 2})}, {{"window", 5}}},
      {"_SplitHeads", {Random({2, 3, 10})}, {{"heads", 2}}},
      {"_ScopedAllocatorConcat", {Random({3}), Random({4})}, scope("_shapes")},
      {"_ScopedAllocatorSplit", {Random({32})}, scope("shapes"), 2},
  };
}

// The nodes that the passes make of random graphs, a few of each form.
void AddRewrittenNodes(std::vector<KernelSample>& samples) {
  std::map<std::string, int> seen;
  for (uint64_t seed = 7; seed < 1000; seed += 8) {
    const RandomCase given = MakeRandomCase(seed);
    const Model model = Must(Model::Create(given.graph));
    VisitPrograms(model, given.feeds, [&](const internal::Program& program) {
      for (const internal::Instruction& instruction : program.instructions) {
        const Node& node = *instruction.node;
        if (!node.op.starts_with('_') || instruction.deferred || !node.bodies.empty()) continue;
        KernelSample sample{node.op, {}, node.attributes, static_cast<int>(node.outputs.size())};
        std::string form = node.op;
        for (const ValueId id : node.inputs) {
          Tensor& input = sample.inputs.emplace_back();
          if (id == kNoValue) continue;
          const Value& value = program.graph.values[id];
          input = value.constant ? value.constant : Random(value.type->shape, value.type->dtype);
          form += Text(" ", input.shape().rank(), input.bytes() == 0 ? " empty" : "");
        }
        if (++seen[form] <= 2) samples.push_back(std::move(sample));
      }
    });
  }
}

const std::vector<KernelSample>& AllSamples() {
  static const std::vector<KernelSample> all = [] {
    std::vector<KernelSample> samples = Samples();
    std::ranges::move(TrainingSamples(), std::back_inserter(samples));
    std::ranges::move(DeployedSamples(), std::back_inserter(samples));
    AddRewrittenNodes(samples);
    return samples;
  }();
  return all;
}

// They declare the forwards of their family, but no input of theirs has the output's type.
const std::set<std::string> kNumbersToBools = {"Greater", "GreaterOrEqual", "IsInf",
                                               "IsNaN",   "Less",           "LessOrEqual"};

// A sample has no bodies. The tests of control flow and of bands take these through `check`.
const std::set<std::string> kWithBodies = {"If", "Loop", "Scan", "_Pieces"};

class BuiltInKernels : public testing::TestWithParam<const OpDef*> {};

TEST_P(BuiltInKernels, KeepToTheirDeclaredAliasing) {
  const OpDef& op = *GetParam();
  if (kWithBodies.contains(op.name)) GTEST_SKIP() << "it needs a body";
  if (op.reads_state) GTEST_SKIP() << "it needs a state";
  int accepted = 0;
  std::vector<Forward> reached;
  const auto run = [&](const KernelSample& sample) {
    const absl::StatusOr<KernelReport> report = CheckKernel(sample);
    if (!report.ok()) return report.status();
    ++accepted;
    reached.insert(reached.end(), report->forwards.begin(), report->forwards.end());
    for (const std::string& fault : report->faults) {
      ADD_FAILURE() << "on " << sample.inputs[0].dtype() << sample.inputs[0].shape() << ", "
                    << fault;
    }
    return absl::OkStatus();
  };
  for (const KernelSample& sample : PlainSamples(op)) run(sample).IgnoreError();
  for (const KernelSample& sample : AllSamples()) {
    if (sample.op != op.name) continue;
    EXPECT_EQ(run(sample), absl::OkStatus());
  }

  EXPECT_GT(accepted, 0) << "add a sample of " << op.name << " to " << __FILE__;
  if (kNumbersToBools.contains(op.name)) return;
  for (const Forward declared : op.forwards) {
    EXPECT_TRUE(std::ranges::any_of(reached,
                                    [&](Forward each) {
                                      return each.output == declared.output &&
                                             (declared.input == kAnyInput ||
                                              declared.input == each.input);
                                    }))
        << "no sample lets output " << declared.output << " take input " << declared.input;
  }
}

INSTANTIATE_TEST_SUITE_P(Registry, BuiltInKernels, testing::ValuesIn(RegisteredOps()),
                         [](const auto& each) { return each.param->name; });

}  // namespace
}  // namespace aliquot
