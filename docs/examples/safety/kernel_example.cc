// The kernel of docs/writing-a-kernel.md: y[i] = x[i] - x[i - 1], and y[0] = x[0].
#include <aliquot/runtime/kernel.h>
#include <aliquot/safety/testing.h>

namespace {

using namespace aliquot;

using Loop = void (*)(const float* x, float* y, int64_t count);

// Wrong in place: by the time it reads x[i - 1], it has written y[i - 1].
void Upwards(const float* x, float* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = x[i] - (i > 0 ? x[i - 1] : 0);
}

void Downwards(const float* x, float* y, int64_t count) {
  for (int64_t i = count - 1; i >= 0; --i) y[i] = x[i] - (i > 0 ? x[i - 1] : 0);
}

bool RegisterDelta(const std::string& name, Loop loop) {
  const auto prepare = [loop](PrepareContext& node) -> absl::StatusOr<Kernel> {
    if (node.input(0).dtype != DType::kFloat32) return Unsupported("it needs float32");
    node.SetOutput(0, DType::kFloat32, node.input(0).shape);
    return [loop](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
      loop(context.input(0).data<float>(), y->data<float>(), y->elements());
      return absl::OkStatus();
    };
  };
  return RegisterOp({.name = name, .forwards = {{.input = 0, .output = 0}}, .prepare = prepare});
}

Tensor Squares() { return *Tensor::FromValues<float>({5}, {1, 4, 9, 16, 25}); }

TEST(Delta, TheFirstAttemptIsCaught) {
  ASSERT_TRUE(RegisterDelta("WrongDelta", Upwards));
  EXPECT_STREQ(IsAliasingSafe({.op = "WrongDelta", .inputs = {Squares()}}).message(), R"(
with input 0 free to be overwritten: overwrites-own-input: node 'WrongDelta' (WrongDelta) gives another result when it works in place
  makes:   'output 0'
  damages: 'output 0', bytes [8, 20)
  read by: a later node)");
}

TEST(Delta, TheSecondIsSafeAndWorksInPlace) {
  ASSERT_TRUE(RegisterDelta("Delta", Downwards));
  EXPECT_TRUE(IsAliasingSafe({.op = "Delta", .inputs = {Squares()}}));

  Graph graph;
  const ValueId x = graph.AddInput("x", DType::kFloat32, {5});
  const ValueId slope = graph.AddNode("Delta", {x}, {}, "slope");
  graph.outputs = {graph.AddNode("Delta", {slope}, {}, "curve")};
  const Model model = *Model::Create(graph);
  const Feeds feeds = {{"x", Squares()}};
  EXPECT_TRUE(HasSafeSharing(model, feeds));

  ForwardLog log;
  const Tensor curve = model.Run(feeds, {.events = &log})->outputs[0];
  EXPECT_THAT(log, WasForwarded("curve", "slope"));
  EXPECT_THAT(curve, IsDisjointFrom(feeds.at("x")));
  EXPECT_THAT(std::vector(curve.data<float>(), curve.data<float>() + 5),
              testing::ElementsAre(1, 2, 2, 2, 2));
}

}  // namespace
