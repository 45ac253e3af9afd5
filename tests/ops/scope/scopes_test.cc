// The scope ops, wired by hand and by the coalescing pass.
#include <malloc.h>

#include <algorithm>
#include <array>
#include <functional>

#include "aliquot/runtime/model.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using Outputs = std::vector<std::vector<float>>;

Outputs ValuesOfAll(const StepResult& result) {
  Outputs values;
  for (const Tensor& output : result.outputs) values.push_back(ValuesOf(output));
  return values;
}

// a = 2x and b = x² are fields of a scope, whose backing is negated and split again.
struct Wiring {
  Wiring() {
    const ValueId scope = graph.AddNode(
        "_ScopedAllocator", {}, {{"T", 1}, {"id", 4}, {"shapes", Shapes{{2}, {2}}}}, "scope");
    const ValueId x = graph.AddInput("x", DType::kFloat32, {2});
    a = graph.AddNode("Add", {x, x}, {{"_scoped_allocator", Ints{0, 5}}}, "a");
    b = graph.AddNode("Mul", {x, x}, {{"_scoped_allocator", Ints{0, 6}}}, "b");
    node("a").after = node("b").after = {scope};
    joined = graph.AddNode("_ScopedAllocatorConcat", {scope, a, b}, {{"id", 4}}, "concat");
    const ValueId negated = graph.AddNode("Neg", {joined}, {{"_forward_input", Ints{0, 0}}}, "neg");
    graph.outputs =
        graph.AddNodeWithOutputs(2, "_ScopedAllocatorSplit", {negated, a, b}, {{"id", 4}}, "split");
  }

  Node& node(const std::string& name) { return *std::ranges::find(graph.nodes, name, &Node::name); }

  absl::StatusOr<StepResult> Run(const ModelOptions& options = {}) const {
    ALIQUOT_ASSIGN_OR_RETURN(const Model model, Model::Create(graph, options));
    return model.Run({{"x", TensorOf({2}, {3, 5})}});
  }

  Graph graph;
  ValueId a;
  ValueId b;
  ValueId joined;
};

TEST(ScopeOpsTest, ShareOneBackingOrCopyWithTheSameValues) {
  const StepResult shared = Must(Wiring().Run());
  const StepResult copied = Must(Wiring().Run({.alias = false, .forward = false, .plan = false}));
  EXPECT_EQ(ValuesOfAll(shared), (Outputs{{-6, -10}, {-9, -25}}));
  EXPECT_EQ(ValuesOfAll(copied), ValuesOfAll(shared));
  EXPECT_EQ(shared.stats.copied_bytes, 0);
  EXPECT_EQ(shared.stats.forwarded, 1);
  EXPECT_EQ(copied.stats.copied_bytes, 32);
}

TEST(ScopeOpsTest, PadWithZerosAndPlaceSwappedFieldsByTheirIds) {
  Wiring wiring;
  std::swap(wiring.node("concat").inputs[1], wiring.node("concat").inputs[2]);
  wiring.graph.outputs = {wiring.joined};
  std::vector<float> expected(32);
  std::ranges::copy(std::array{6, 10}, expected.begin());
  std::ranges::copy(std::array{9, 25}, expected.begin() + 16);
  EXPECT_EQ(ValuesOfAll(Must(wiring.Run())), Outputs{expected});
}

TEST(ScopeOpsTest, DeclineAReservationThatWouldOverwriteAFetchedField) {
  Wiring wiring;
  wiring.graph.outputs.push_back(wiring.a);
  const StepResult result = Must(wiring.Run());
  EXPECT_EQ(ValuesOfAll(result), (Outputs{{-6, -10}, {-9, -25}, {6, 10}}));
  EXPECT_EQ(result.stats.forwarded, 0);
}

TEST(ScopeOpsTest, KeepTheJoinedTensorWhileAFieldIsChanged) {
  Wiring wiring;
  wiring.graph.outputs.push_back(wiring.graph.AddNode("Square", {wiring.a}));
  wiring.graph.nodes.back().after = {wiring.joined};
  wiring.node("neg").after = {wiring.graph.outputs.back()};
  EXPECT_EQ(ValuesOfAll(Must(wiring.Run())), (Outputs{{-6, -10}, {-9, -25}, {36, 100}}));
}

TEST(ScopeOpsTest, RefuseEachMisuse) {
  const auto with = [](const char* node, const Attributes& changes) {
    Wiring wiring;
    for (const auto& [name, value] : changes) wiring.node(node).attributes.Set(name, value);
    return wiring.Run();
  };
  EXPECT_TRUE(FailsWith(with("a", {{"_scoped_allocator", Ints{0, 9}}}), "the id 9"));
  EXPECT_TRUE(FailsWith(with("a", {{"_scoped_allocator", Ints{0, 4}}}), "that of a backing"));
  EXPECT_TRUE(FailsWith(with("a", {{"_scoped_allocator", Ints{0, 6}}}), "two producers"));
  EXPECT_TRUE(FailsWith(with("a", {{"_scoped_allocator", Ints{1, 5}}}), "the output 1"));
  EXPECT_TRUE(FailsWith(with("a", {{"_scoped_allocator", Ints{0}}}), "pairs"));
  EXPECT_TRUE(FailsWith(with("scope", {{"expected_call_count", 1}}), "expected_call_count"));
  EXPECT_TRUE(FailsWith(with("scope", {{"shapes", Shapes{}}}), "field"));
  EXPECT_TRUE(FailsWith(with("scope", {{"shapes", Shapes{{2}, {3}}}}), "its tensor has [2]"));
  EXPECT_TRUE(FailsWith(with("scope", {{"T", 11}}), "float64"));
  EXPECT_TRUE(FailsWith(with("concat", {{"shape", Shapes{{33}}}}), "has 32 elements"));
  EXPECT_TRUE(FailsWith(with("concat", {{"shape", Shapes{{4}}}, {"reshape", 1}}), "has 32"));

  Wiring same_id;
  same_id.node("b").after.push_back(same_id.graph.AddNode(
      "_ScopedAllocator", {}, {{"T", 1}, {"id", 6}, {"shapes", Shapes{{2}}}}));
  EXPECT_TRUE(FailsWith(same_id.Run(), "belongs to 'scope' already"));
  Wiring no_backing;
  no_backing.node("concat").inputs[0] = no_backing.a;
  EXPECT_TRUE(FailsWith(no_backing.Run(), "not a _ScopedAllocator"));
  Wiring short_input;
  short_input.node("split").inputs[0] = short_input.a;
  EXPECT_TRUE(FailsWith(short_input.Run(), "the scope holds 32"));
}

class CountingAllocator final : public Allocator {
 public:
  void* Allocate(size_t bytes, size_t alignment) override {
    live += bytes;
    return DefaultAllocator().Allocate(bytes, alignment);
  }
  void Deallocate(void* block, size_t bytes, size_t alignment) override {
    live -= bytes;
    DefaultAllocator().Deallocate(block, bytes, alignment);
  }
  size_t live = 0;
};

// The second field's producer fails on a bad label, when the first field is live already. In a
// second model it is pruned, and the call count is never reached.
TEST(ScopeOpsTest, AHundredThousandStepsLeaveMemoryFlat) {
  Wiring wiring;
  Graph& graph = wiring.graph;
  Node& b = wiring.node("b");
  b.op = "SparseSoftmaxCrossEntropyWithLogits";
  b.inputs = {graph.AddConstant(TensorOf({2, 1}, {1, 2})),
              graph.AddInput("labels", DType::kInt32, {2})};
  b.outputs.push_back(kNoValue);
  b.after.push_back(wiring.a);
  Graph pruned = graph;
  pruned.outputs = {wiring.a};

  CountingAllocator counted;
  const Model models[] = {Must(Model::Create(graph, {.allocator = &counted})),
                          Must(Model::Create(graph, {.plan = false, .allocator = &counted})),
                          Must(Model::Create(pruned, {.allocator = &counted}))};
  const Tensor x = TensorOf({2}, {3, 5});
  const Feeds feeds[] = {{{"x", x}, {"labels", TensorOf<int32_t>({2}, {0, 0})}},
                         {{"x", x}, {"labels", TensorOf<int32_t>({2}, {0, 7})}}};
  int failures = 0;
  const auto run = [&](int steps) {
    for (int step = 0; step < steps; ++step)
      failures += !models[step % 3].Run(feeds[step % 2]).ok();
    return std::pair(counted.live, static_cast<int64_t>(mallinfo2().uordblks));
  };
  const auto [tensors_before, heap_before] = run(600);
  const auto [tensors_after, heap_after] = run(100'200);
  EXPECT_EQ(failures, 100'800 / 3);
  EXPECT_EQ(tensors_after, tensors_before);
  EXPECT_LT(heap_after - heap_before, 16 << 10);
}

// Ops on inputs that are each computed from the feed x = [1, -2].
struct Parallel {
  ValueId Computed() {
    return graph.AddNode("Mul", {x, graph.AddConstant(TensorOf<float>({}, {++factor}))});
  }
  ValueId Reduce(ValueId value, const char* merge = "Add") {
    return graph.AddNode("CollectiveReduce", {value},
                         {{"group_size", 1}, {"instance_key", ++key}, {"merge_op", merge}});
  }
  void FetchReductions(int count) {
    for (int i = 0; i < count; ++i) graph.outputs.push_back(Reduce(Computed()));
  }

  // Also checks the values against those without coalescing.
  StepStats Run(const ModelOptions& options = {}, EventSink* events = nullptr) const {
    const Feeds feeds = {{"x", TensorOf({2}, {1, -2})}};
    const StepResult result =
        Must(Must(Model::Create(graph, options)).Run(feeds, {.events = events}));
    const StepResult apart = Must(Must(Model::Create(graph, {.bucket_bytes = 0})).Run(feeds));
    EXPECT_EQ(ValuesOfAll(result), ValuesOfAll(apart));
    EXPECT_EQ(apart.stats.collectives, key);
    return result.stats;
  }

  Graph graph;
  ValueId x = graph.AddInput("x", DType::kFloat32, {2});
  float factor = 1;
  int key = 0;
};

TEST(CoalesceTest, FillsBucketsOfBoundedSize) {
  Parallel parallel;
  parallel.FetchReductions(10);
  EXPECT_EQ(parallel.Run().collectives, 1);
  EXPECT_EQ(parallel.Run().copied_bytes, 0);
  EXPECT_EQ(parallel.Run({.bucket_bytes = 4 * kAlignment}).collectives, 3);
}

TEST(CoalesceTest, AnUnsuitableMemberStaysOutAlone) {
  using Spoil = std::function<ValueId(Parallel&)>;
  const Spoil spoilers[] = {
      [](Parallel& p) { return p.Reduce(p.Computed(), "Max"); },
      [](Parallel& p) { return p.Reduce(p.x); },
      [](Parallel& p) { return p.Reduce(p.graph.outputs.emplace_back(p.Computed())); },
      [](Parallel& p) {
        const ValueId input = p.Computed();
        return p.graph.AddNode("Add", {p.Reduce(input), input});
      },
      [](Parallel& p) { return p.Reduce(p.graph.AddNode("Neg", {p.graph.outputs[0]})); },
      [](Parallel& p) {
        const ValueId input = p.Computed();
        p.graph.nodes.back().after = {p.graph.outputs[1]};
        return p.Reduce(input);
      },
  };
  for (const Spoil& spoil : spoilers) {
    Parallel parallel;
    parallel.FetchReductions(3);
    const ValueId odd_one = spoil(parallel);
    parallel.graph.outputs.push_back(odd_one);
    const StepStats stats = parallel.Run();
    EXPECT_EQ(stats.collectives, 2) << "spoiler " << &spoil - spoilers;
    EXPECT_EQ(stats.copied_bytes, 0) << "spoiler " << &spoil - spoilers;
  }
}

TEST(CoalesceTest, TwoGroupsThatCrossMakeNoCycle) {
  Parallel p;
  p.graph.outputs = {p.Reduce(p.Reduce(p.Computed()), "Max"),
                     p.Reduce(p.Reduce(p.Computed(), "Max"))};
  EXPECT_EQ(p.Run().collectives, 3);
}

TEST(CoalesceTest, MergesCoefficientWiseOpsOnRequest) {
  struct Count final : EventSink {
    void Record(const Event& event) override {
      calls += event.kind == EventKind::kOpBegin && event.op == "LeakyRelu";
    }
    int calls = 0;
  };
  Parallel p;
  for (const float alpha : {0.1F, 0.5F, 0.1F, 0.1F}) {
    p.graph.outputs.push_back(p.graph.AddNode("LeakyRelu", {p.Computed()}, {{"alpha", alpha}}));
  }
  Count unasked;
  Count asked;
  p.Run({}, &unasked);
  EXPECT_EQ(p.Run({.coalesce_ops = {"LeakyRelu"}}, &asked).copied_bytes, 0);
  EXPECT_EQ(unasked.calls, 4);
  EXPECT_EQ(asked.calls, 2);
  EXPECT_TRUE(FailsWith(Model::Create(p.graph, {.coalesce_ops = {"Softmax"}}),
                        "not a coefficient-wise op"));
}

}  // namespace
}  // namespace aliquot
