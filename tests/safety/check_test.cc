// A planted fault of each kind, and the kit that users get.
#include <algorithm>
#include <cstring>

#include "aliquot/safety/testing.h"
#include "runtime/compile/compile.h"
#include "runtime/compile/phases.h"
#include "runtime/execute/step.h"
#include "runtime/model/plan_cache.h"
#include "safety/checkers.h"
#include "tests/safety/random_graph.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

using internal::Instruction;
using internal::Program;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

constexpr DType kFloat = DType::kFloat32;

// Registers an op on floats whose output is shaped like its first input.
void Plant(const std::string& name, std::vector<Forward> forwards,
           void (*body)(const float* x, const float* other, float* y, int64_t count),
           int inputs = 1) {
  const auto prepare = [body](PrepareContext& node) -> absl::StatusOr<Kernel> {
    node.SetOutput(0, kFloat, node.input(0).shape);
    return Kernel([body](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
      body(context.input(0).data<float>(), context.input(1).data<float>(), y->data<float>(),
           y->elements());
      return absl::OkStatus();
    });
  };
  RegisterOp({.name = "Planted" + name,
              .inputs = {inputs},
              .forwards = std::move(forwards),
              .prepare = prepare});
}

// Not at start-up, so that they do not pass for built-in ops.
void PlantKernels() {
  Plant("Copy", {}, [](auto x, auto, auto y, auto n) { std::copy_n(x, n, y); });
  Plant("Reverse", {{0, 0}}, [](auto x, auto, auto y, auto n) {
    for (int64_t i = 0; i < n; ++i) y[i] = x[n - 1 - i];
  });
  Plant("WholeVectors", {}, [](auto x, auto, auto y, auto n) {
    for (int64_t i = 0; i < RoundUp<int64_t>(n, 4); ++i) y[i] = i < n ? x[i] : 7;
  });
  Plant("SkipsTail", {}, [](auto x, auto, auto y, auto n) { std::copy_n(x, n / 4 * 4, y); });
  Plant("SpoilsInput", {}, [](auto x, auto, auto y, auto n) {
    std::copy_n(x, n, y);
    const_cast<float*>(x)[1] = 7;
  });
  Plant("AssumesAlignment", {}, [](auto x, auto, auto y, auto n) {
    const auto* aligned = x - reinterpret_cast<uintptr_t>(x) % 16 / sizeof(float);
    std::copy_n(aligned, n, y);
  });
  Plant(
      "AssumesDistinct", {},
      [](auto x, auto other, auto y, auto n) {
        for (int64_t i = 0; i < n; ++i) y[i] = x == other ? 0 : x[i] + other[i];
      },
      2);
  Plant(
      "LateSecondOperand", {{0, 0}, {1, 0}},
      [](auto x, auto other, auto y, auto n) {
        std::memmove(y, x, n * sizeof(float));
        for (int64_t i = 0; i < n; ++i) y[i] -= other[i];
      },
      2);
}

Tensor Sample(Shape shape) {
  std::mt19937_64 random(shape.elements());
  return RandomTensor(random, std::move(shape));
}

// A graph on one input, compiled with no pass, whose program a test may then spoil.
class PlantedFault : public testing::Test {
 protected:
  static void SetUpTestSuite() { PlantKernels(); }

  ValueId Add(const char* name, const char* op, std::vector<ValueId> inputs) {
    const bool joins = op == std::string_view("Concat");
    return graph.AddNode(op, std::move(inputs), joins ? Attributes{{"axis", 0}} : Attributes{},
                         name);
  }
  ValueId Fresh(const char* name, ValueId from = 0) { return Add(name, "PlantedCopy", {from}); }

  void Compile(const std::vector<ValueId>& results) {
    // The order in which the nodes were added, and results that stay in the arena.
    for (const ValueId result : results) graph.outputs.push_back(Fresh("last", result));
    for (size_t i = 1; i < graph.nodes.size(); ++i)
      graph.nodes[i].after = graph.nodes[i - 1].outputs;
    graph.values[x].type = TensorType{kFloat, feed.shape()};
    Must(internal::Settle(graph, own.context));
    program = Must(internal::Compile(graph, own.context));
    ASSERT_TRUE(internal::VerifyProgram(*program, {&fed, 1}, own.context).findings.empty());
  }

  Instruction& At(std::string_view name) {
    return *std::ranges::find(program->instructions, name,
                              [](const Instruction& each) { return each.node->name; });
  }
  internal::Region& RegionOf(std::string_view name) {
    return program->regions[At(name).outputs[0].home.region];
  }

  void Expect(Hazard hazard, const char* node, const char* victim, int64_t begin, int64_t end,
              const char* reader) {
    const CheckReport report = Must(internal::CheckProgram(*program, own.context, {&fed, 1}));
    ASSERT_FALSE(report.findings.empty());
    const Finding& found = report.findings[0];
    EXPECT_EQ(Text(NameOf(found.hazard), " ", found.node, " ", found.victim, " ", found.begin, " ",
                   found.end, " ", found.reader),
              Text(NameOf(hazard), " ", node, " ", victim, " ", begin, " ", end, " ", reader))
        << found;
    // A faulty kernel is wrong under any plan, but a faulty plan must change no value.
    if (found.op.starts_with("Planted") && found.op != "PlantedCopy") return;
    const absl::StatusOr<StepResult> spoilt = Execute(*program);
    if (hazard == Hazard::kStaleShapes) {
      EXPECT_TRUE(FailsWith(spoilt, "'x' was planned for float32[6]"));
      return;
    }
    const internal::OwnContext off({.alias = false, .forward = false, .plan = false});
    const auto unshared = Must(internal::Compile(graph, off.context));
    const std::vector<float> fed_values = ValuesOf(feed);
    const StepResult expected = Must(Execute(*unshared));
    ASSERT_TRUE(spoilt.ok()) << spoilt.status();
    for (size_t i = 0; i < expected.outputs.size(); ++i) {
      EXPECT_EQ(ValuesOf(spoilt->outputs[i]), ValuesOf(expected.outputs[i]));
    }
    EXPECT_EQ(fed_values, ValuesOf(Sample(feed.shape())));
  }

  absl::StatusOr<StepResult> Execute(const Program& plan) {
    const auto arena = Must(internal::Storage::Allocate(plan.arena_bytes, DefaultAllocator()));
    return internal::Step::Run(plan, own.context, {&fed, 1}, {}, {.arena = arena});
  }

  const internal::OwnContext own;
  Graph graph;
  const ValueId x = graph.AddInput("x", kFloat, {6});
  Tensor feed = Sample({6});
  const Tensor* fed = &feed;
  std::unique_ptr<Program> program;
};

TEST_F(PlantedFault, AKernelOverwritesWhatItHasYetToRead) {
  Compile({Add("relu", "Relu", {Add("liar", "PlantedReverse", {Fresh("a")})})});
  Expect(Hazard::kOverwritesOwnInput, "liar", "liar", 12, 24, "relu");
}

TEST_F(PlantedFault, APassForwardsAnOperandThatIsGivenTwice) {
  const ValueId a = Fresh("a");
  Compile({Add("sum", "Add", {a, a})});
  At("sum").outputs[0].forward_from = 0;
  Expect(Hazard::kOverwritesOwnInput, "sum", "a", 0, 24, "sum");
}

TEST_F(PlantedFault, AWriteInPlaceReachesAReaderThroughAJoin) {
  const ValueId a = Fresh("a");
  const ValueId b = Fresh("b");
  const ValueId joined = Add("concat", "Concat", {a, b});
  Compile({Add("relu", "Relu", {b}), Add("reader", "Neg", {joined})});
  At("relu").outputs[0].forward_from = 0;
  Expect(Hazard::kOverwritesAlias, "relu", "concat", 24, 48, "reader");
}

TEST_F(PlantedFault, APlanRecyclesStorageWhileAViewLives) {
  const ValueId view = Add("view", "Identity", {Fresh("a")});
  Compile({Add("reader", "Add", {view, Add("neg", "Neg", {Fresh("b")})})});
  RegionOf("b").arena_offset = RegionOf("a").arena_offset + 8;
  program->arena_bytes += 64;
  Expect(Hazard::kRecycledWhileLive, "b", "view", 8, 24, "reader");
}

TEST_F(PlantedFault, AVectorTailRunsIntoALiveNeighbour) {
  const ValueId b = Fresh("b");
  Compile({Add("concat", "Concat", {Add("tail", "PlantedWholeVectors", {x}), b})});
  Expect(Hazard::kOutsideSlot, "tail", "b", 0, 8, "concat");
}

TEST_F(PlantedFault, APassJoinsPartsThatAreNotDenseRuns) {
  feed = Sample({2, 3});
  Compile({graph.AddNode("Concat", {Fresh("a"), Fresh("b")}, {{"axis", 1}}, "concat")});
  At("concat").join_offsets = {0, 24};
  Expect(Hazard::kOutsideSlot, "concat", "concat", 0, 48, "last");
}

TEST_F(PlantedFault, AKernelWritesToAFeed) {
  const std::vector<float> before = ValuesOf(feed);
  Compile({Add("reader", "Add", {Add("liar", "PlantedSpoilsInput", {x}), x})});
  Expect(Hazard::kWrongOwner, "liar", "x", 4, 8, "reader");
  EXPECT_EQ(ValuesOf(feed), before);
}

TEST_F(PlantedFault, APassForwardsAFeedThroughAView) {
  Compile({Add("relu", "Relu", {Add("view", "Identity", {x})})});
  At("relu").outputs[0].forward_from = 0;
  Expect(Hazard::kWrongOwner, "relu", "view", 0, 24, "relu");
}

TEST_F(PlantedFault, APlanLeavesAnOutputInTheArena) {
  Compile({x});
  RegionOf("last").place = Place::kArena;
  program->arena_bytes = 64;
  Expect(Hazard::kWrongOwner, "last", "last", 0, 24, "the caller");
}

TEST_F(PlantedFault, AProducerSkipsItsSlot) {
  Compile({Add("concat", "Concat", {Fresh("a"), Add("view", "Identity", {x})})});
  At("concat").inputs[1].copied = Reason::kNone;
  Expect(Hazard::kSlotNotWritten, "view", "concat", 24, 48, "last");
}

TEST_F(PlantedFault, AKernelLeavesItsTailUnwritten) {
  Compile({Add("relu", "Relu", {Add("lazy", "PlantedSkipsTail", {x})})});
  Expect(Hazard::kSlotNotWritten, "lazy", "lazy", 16, 24, "relu");
}

TEST_F(PlantedFault, PartsAreBoundToEachOthersPlaces) {
  Compile({Add("concat", "Concat", {Fresh("a"), Fresh("b")})});
  std::swap(At("a").outputs[0].home, At("b").outputs[0].home);
  Expect(Hazard::kWrongPlace, "concat", "concat", 0, 24, "last");
}

TEST_F(PlantedFault, TheReusedBufferIsTooSmall) {
  Compile({Add("add", "Add", {Fresh("small"), graph.AddConstant(Sample({2, 6}))})});
  At("add").outputs[0].forward_from = 0;
  Expect(Hazard::kTooSmall, "add", "small", 0, 24, "add");
}

TEST_F(PlantedFault, APlanOutlivesItsShapes) {
  Compile({Add("concat", "Concat", {Fresh("a"), x})});
  feed = Sample({18});
  Expect(Hazard::kStaleShapes, "a", "x", 0, 24, "a");
}

TEST_F(PlantedFault, AnEmptyPartIsGivenASlot) {
  Compile({Add("concat", "Concat", {graph.AddConstant(Sample({0}), "none"), Fresh("a")})});
  At("concat").inputs[0].copied = Reason::kReadOnly;
  At("concat").inputs[0].copy_home = At("a").outputs[0].home;
  Expect(Hazard::kEmptyPart, "concat", "none", 0, 0, "concat");
}

TEST_F(PlantedFault, AReuseIsSafeOnlyInAnotherOrder) {
  const ValueId a = Fresh("a");
  Compile({Add("relu", "Relu", {a}), Fresh("other", a)});
  At("relu").outputs[0].forward_from = 0;
  Expect(Hazard::kUnordered, "relu", "a", 0, 24, "other");
}

TEST_F(PlantedFault, AForwardAheadOfTheSameNodesOtherOperand) {
  const ValueId a = Add("a", "Neg", {x});
  Compile({Add("y", "Sub", {Add("relu", "Relu", {a}), a})});
  At("relu").outputs[0].forward_from = 0;
  Expect(Hazard::kUnordered, "relu", "a", 0, 24, "y");
}

TEST_F(PlantedFault, CheckUndoesWhatAKernelDoesToAConstant) {
  const Tensor weights = Sample({6});
  const std::vector<float> before = ValuesOf(weights);
  const ValueId gate = graph.AddNode("Neg", {x});
  graph.outputs = {
      graph.AddNode("PlantedSpoilsInput", {graph.AddConstant(weights, "w")}, {}, "liar")};
  graph.nodes.back().after = {gate};
  const Model model = Must(Model::Create(graph));
  EXPECT_THAT(
      HasSafeSharing(model, {{"x", feed}}).message(),
      HasSubstr("wrong-owner: node 'liar' (PlantedSpoilsInput) writes to a feed or a constant\n"
                "  makes:   'liar'\n  damages: 'w', bytes [4, 8)"));
  EXPECT_EQ(ValuesOf(weights), before);
  EXPECT_TRUE(FailsWith(CheckSharing(model, {}), "'x' was not given"));
}

std::string FaultsOf(const char* op, int inputs = 1) {
  std::mt19937_64 random(1);
  KernelSample sample{op};
  for (int i = 0; i < inputs; ++i) sample.inputs.push_back(RandomTensor(random, {7}));
  return IsAliasingSafe(sample).message();
}

TEST(KernelKit, NamesTheArrangementThatBreaksAKernel) {
  PlantKernels();
  EXPECT_TRUE(IsAliasingSafe({"PlantedCopy", {Sample({7})}}));
  EXPECT_THAT(FaultsOf("PlantedReverse"),
              HasSubstr("with input 0 free to be overwritten: overwrites-own-input"));
  EXPECT_THAT(FaultsOf("PlantedLateSecondOperand", 2),
              AllOf(HasSubstr("with input 1 free"), Not(HasSubstr("with input 0 free"))));
  EXPECT_THAT(FaultsOf("PlantedWholeVectors"), HasSubstr("'output 0', bytes [28, 32)"));
  EXPECT_THAT(FaultsOf("PlantedSkipsTail"), HasSubstr("unwritten"));
  EXPECT_THAT(FaultsOf("PlantedSpoilsInput"), HasSubstr("writes to an input"));
  EXPECT_THAT(FaultsOf("PlantedAssumesAlignment"), HasSubstr("unaligned: "));
  EXPECT_THAT(FaultsOf("PlantedAssumesDistinct", 2), HasSubstr("one tensor as inputs 0 and 1"));
  EXPECT_THAT(FaultsOf("NoSuchOp"), HasSubstr("unsupported ops: NoSuchOp"));
}

TEST(KernelKit, CatchesAnOfferThatIsNeverTakenAndAnUnwrittenEmptySum) {
  const auto prepare = [](PrepareContext& node) -> absl::StatusOr<Kernel> {
    node.SetOutput(0, kFloat, {1});
    return Kernel([](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
      for (const float value : context.input(0).values<float>()) *y->data<float>() = value;
      return absl::OkStatus();
    });
  };
  RegisterOp({.name = "PlantedLast", .forwards = {{0, 0}}, .prepare = prepare});
  EXPECT_THAT(IsAliasingSafe({"PlantedLast", {Sample({1})}}).message(),
              AllOf(HasSubstr("does not ask for it"), HasSubstr("axis 0 empty: slot-not-written")));
}

template <typename Value, typename Matcher>
std::string Explanation(const Value& value, const Matcher& matcher) {
  testing::StringMatchResultListener listener;
  testing::ExplainMatchResult(matcher, value, &listener);
  return listener.str();
}

TEST(KernelKit, MatchersSayWhereTensorsLie) {
  const Tensor whole = Sample({8});
  const Tensor left = Must(whole.Slice(0, 4));
  const Tensor middle = Must(whole.Slice(3, 5));
  const Tensor right = Must(whole.Slice(4, 8));
  EXPECT_THAT(middle, AllOf(IsSliceOf(whole), SharesMemoryWith(left), Not(IsSliceOf(left))));
  EXPECT_THAT(left, AllOf(IsDisjointFrom(right), Not(SharesMemoryWith(right))));
  EXPECT_THAT(Must(whole.Slice(2, 2)), AllOf(IsDisjointFrom(whole), Not(IsSliceOf(whole))));
  EXPECT_EQ(Explanation(middle, IsDisjointFrom(left)),
            "which lies at its bytes [12, 20) and shares 4");
}

TEST(KernelKit, WasForwardedGivesTheReasonOfARefusal) {
  Graph graph;
  const ValueId first = graph.AddNode("Abs", {graph.AddInput("x", kFloat, {4})}, {}, "first");
  graph.outputs = {graph.AddNode("Neg", {first}, {}, "second")};
  ForwardLog log;
  Must(Must(Model::Create(graph)).Run({{"x", Sample({4})}}, {.events = &log}));
  EXPECT_THAT(log, AllOf(WasForwarded("second"), WasForwarded("second", "first")));
  EXPECT_THAT(log, AllOf(Not(WasForwarded("first")), Not(WasForwarded("second", "x"))));
  EXPECT_EQ(Explanation(log, WasForwarded("first")),
            Text("in which it was refused 'x' (", Describe(Reason::kReadOnly), ")"));
}

}  // namespace
}  // namespace aliquot
