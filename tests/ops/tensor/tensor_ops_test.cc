// What ONNX's own cases leave out: bad arguments, edges, long inputs and work in place.
#include <cmath>
#include <limits>
#include <numeric>

#include "aliquot/runtime/model.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using Values = std::vector<float>;
constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

Tensor List(const Ints& values) { return TensorOf<int64_t>({std::ssize(values)}, values); }
Tensor Row(const Values& values) { return TensorOf({std::ssize(values)}, values); }
Tensor Iota(const Shape& shape) {
  Values values(shape.elements());
  std::iota(values.begin(), values.end(), 0.0F);
  return TensorOf(shape, values);
}

// The first operand is fed, and the others are constants. A null one is left out.
absl::StatusOr<Tensor> Apply(const char* op, const std::vector<Tensor>& operands,
                             Attributes attributes = {}, int threads = 1) {
  Graph graph;
  std::vector<ValueId> inputs = {graph.AddInput("x", operands[0].dtype(), operands[0].shape())};
  for (const Tensor& operand : std::span(operands).subspan(1)) {
    inputs.push_back(operand ? graph.AddConstant(operand) : kNoValue);
  }
  graph.outputs = {graph.AddNode(op, inputs, std::move(attributes))};
  ALIQUOT_ASSIGN_OR_RETURN(const Model model,
                           Model::Create(std::move(graph), {.threads = threads}));
  ALIQUOT_ASSIGN_OR_RETURN(const StepResult result, model.Run({{"x", operands[0]}}));
  return result.outputs[0];
}

Values Result(const char* op, const std::vector<Tensor>& operands, Attributes attributes = {},
              int threads = 1) {
  return ValuesOf(Must(Apply(op, operands, std::move(attributes), threads)));
}

TEST(TensorOps, IndicesOutOfRangeAreErrors) {
  for (const int64_t index : {int64_t{3}, int64_t{-4}, kHuge, -kHuge - 1}) {
    const std::string message = Text("the index ", index, " is out of range");
    for (const char* op : {"Gather", "GatherElements", "GatherND"}) {
      EXPECT_TRUE(FailsWith(Apply(op, {Iota({3}), List({index})}), message)) << op;
    }
    EXPECT_TRUE(FailsWith(Apply("ScatterND", {Iota({3}), List({index}), Iota({})}), message));
  }
  EXPECT_EQ(Result("Gather", {Iota({3}), List({2, -3})}), (Values{2, 0}));
}

TEST(TensorOps, GathersManyNarrowIndices) {
  constexpr int kCount = 2500;
  std::vector<int32_t> indices(kCount);
  std::iota(indices.rbegin(), indices.rend(), 0);
  Values expected(indices.begin(), indices.end());
  EXPECT_EQ(Result("GatherElements", {Iota({kCount}), TensorOf({kCount}, indices)}), expected);
  EXPECT_EQ(Result("GatherND", {Iota({kCount}), TensorOf({kCount, 1}, indices)}), expected);
  for (const int32_t index : indices) expected.push_back(kCount + index);
  EXPECT_EQ(Result("Gather", {Iota({2, kCount}), TensorOf({kCount}, indices)}, {{"axis", 1}}),
            expected);
}

TEST(TensorOps, MismatchedShapesAreErrors) {
  const Tensor x = Iota({2, 2});
  EXPECT_TRUE(FailsWith(Apply("GatherElements", {x, TensorOf({1, 3}, Ints(3))}), "do not fit"));
  EXPECT_TRUE(FailsWith(Apply("GatherND", {x, List({0, 0, 0})}), "do not fit"));
  EXPECT_TRUE(FailsWith(Apply("ScatterND", {x, List({0}), Iota({3})}), "the updates must be"));
  EXPECT_TRUE(FailsWith(Apply("Expand", {x, List({3})}), "do not broadcast"));
  EXPECT_TRUE(FailsWith(Apply("Pad", {x, List({1, 1})}), "2 pads for 2 axes"));
  EXPECT_TRUE(FailsWith(Apply("Pad", {x, List({-2, 0, -1, 0})}), "remove more"));
  EXPECT_TRUE(FailsWith(Apply("Resize", {x}), "either scales or sizes"));
  EXPECT_TRUE(
      FailsWith(Apply("InstanceNormalization", {x, Iota({3}), Iota({2})}), "scale and bias"));
  EXPECT_TRUE(FailsWith(Apply("ArgMax", {Iota({0, 2})}), "is empty"));
}

TEST(TensorOps, SizesThatOverflowAreErrors) {
  const Tensor x = Iota({2});
  EXPECT_TRUE(FailsWith(Apply("Expand", {x, List({kHuge, 2})}), "overflow"));
  EXPECT_TRUE(FailsWith(Apply("Tile", {x, List({kHuge})}), "overflow"));
  EXPECT_TRUE(FailsWith(Apply("Pad", {x, List({kHuge, kHuge})}), "overflow"));
  EXPECT_TRUE(FailsWith(Apply("Resize", {x, {}, Row({1e30F})}), "overflow"));
  EXPECT_TRUE(FailsWith(Apply("Resize", {x, {}, {}, List({kHuge})}), "overflow"));
  EXPECT_TRUE(FailsWith(Apply("ConstantOfShape", {List({kHuge, kHuge})}), "overflow"));
  EXPECT_TRUE(FailsWith(Apply("Range", {List({-kHuge}), List({kHuge}), List({1})}), "overflow"));
  EXPECT_TRUE(FailsWith(Apply("Range", {List({0}), List({1}), List({0})}), "delta is 0"));
}

TEST(TensorOps, PadsPastTheSizeAndCrops) {
  const auto pad = [](const char* mode, const Ints& pads) {
    return Result("Pad", {Row({1, 2, 3}), List(pads)}, {{"mode", mode}});
  };
  EXPECT_EQ(pad("reflect", {5, 0}), (Values{2, 1, 2, 3, 2, 1, 2, 3}));
  EXPECT_EQ(pad("wrap", {0, 4}), (Values{1, 2, 3, 1, 2, 3, 1}));
  EXPECT_EQ(pad("edge", {-1, 1}), (Values{2, 3, 3}));
  EXPECT_EQ(pad("constant", {1, -2}), (Values{0, 1}));
  EXPECT_EQ(pad("constant", {-4, 3}), (Values{0, 0}));
}

TEST(TensorOps, ResizesAnyAxes) {
  const Tensor x = Iota({1, 2, 2});  // The last axis stays, as the block of a blocked image does.
  EXPECT_EQ(Result("Resize", {x, {}, Row({1, 2, 1})}), (Values{0, 1, 0, 1, 2, 3, 2, 3}));
  EXPECT_EQ(Result("Resize", {x, {}, Row({1, 2, 1})}, {{"mode", "linear"}}),
            (Values{0, 1, 0.5, 1.5, 1.5, 2.5, 2, 3}));
  EXPECT_EQ(Result("Resize", {x, {}, Row({1, 1, 1})}, {{"mode", "linear"}}), ValuesOf(x));
}

TEST(TensorOps, ResizeRoundsAsFloat32) {
  const Attributes floor = {{"coordinate_transformation_mode", "asymmetric"},
                            {"nearest_mode", "floor"}};
  EXPECT_EQ(Result("Resize", {Iota({10}), {}, Row({0.7F})}, floor).size(), 7);
  EXPECT_EQ(Result("Resize", {Iota({9}), {}, Row({1.0F / 3})}, floor), (Values{0, 3, 6}));
}

TEST(TensorOps, ReducesEverySetOfAxes) {
  const Shape shape = {3, 1, 4, 21};
  for (int mask = 0; mask < 16; ++mask) {
    Ints axes;
    Shape kept = shape;
    for (int axis = 0; axis < 4; ++axis) {
      if ((mask >> axis & 1) != 0) kept[axes.emplace_back(axis)] = 1;
    }
    Values expected(kept.elements());
    for (int i = 0; i < shape.elements(); ++i) {
      expected[(i / 84 % kept[0] * kept[2] + i / 21 % kept[2]) * kept[3] + i % kept[3]] += i;
    }
    EXPECT_EQ(Result("ReduceSum", {Iota(shape), List(axes)}, {{"noop_with_empty_axes", 1}}),
              expected)
        << mask;
  }
}

TEST(TensorOps, LongSumsStayAccurate) {
  EXPECT_NEAR(Result("ReduceMean", {Row(Values(1'000'001, 0.1F))})[0], 0.1, 1e-6);
}

TEST(TensorOps, ReductionsKeepNaN) {
  for (const int at : {0, 9, 18}) {
    Values values(19, 1);
    values[at] = NAN;
    EXPECT_TRUE(std::isnan(Result("ReduceMax", {Row(values)})[0]));
    EXPECT_TRUE(std::isnan(Result("ReduceMin", {Row(values)})[0]));
    EXPECT_EQ(ValuesOf<int64_t>(Must(Apply("ArgMin", {Row(values)}))), Ints{at});
  }
}

TEST(TensorOps, ThreadsChangeNothing) {
  const Tensor x = Iota({6, 97, 211});
  const auto same = [&](const char* op, const std::vector<Tensor>& operands,
                        const Attributes& attributes) {
    return Result(op, operands, attributes, 1) == Result(op, operands, attributes, 3);
  };
  EXPECT_TRUE(same("ReduceSum", {x, List({1})}, {}));
  EXPECT_TRUE(same("Pad", {x, List({0, 2, 2, 0, 2, 2})}, {{"mode", "edge"}}));
  EXPECT_TRUE(same("Resize", {x, {}, Row({1, 1.5, 1.5})}, {{"mode", "cubic"}}));
  EXPECT_TRUE(same("LRN", {x}, {{"size", 3}}));
}

TEST(TensorOps, WorksInPlace) {
  Graph graph;
  ValueId value = graph.AddNode("Neg", {graph.AddInput("x", DType::kFloat32, {2, 2})});
  value = graph.AddNode("Trilu", {value});
  value = graph.AddNode("ScatterND",
                        {value, graph.AddConstant(List({0})), graph.AddConstant(Row({5, 5}))},
                        {{"reduction", "add"}});
  graph.outputs = {value};
  const StepResult result = Must(Must(Model::Create(std::move(graph))).Run({{"x", Iota({2, 2})}}));
  EXPECT_EQ(ValuesOf(result.outputs[0]), (Values{5, 4, 0, -3}));
  EXPECT_EQ(result.stats.forwarded, 2);
}

}  // namespace
}  // namespace aliquot
