// Models run on the CPU, so they refuse a device's memory wherever it is offered.
#include <gtest/gtest.h>

#include "aliquot/allocator/limit_allocator.h"
#include "aliquot/runtime/state.h"
#include "tests/fake_device.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

class ModelAndDevice : public testing::Test {
 protected:
  static Graph Adding(const Tensor& constant) {
    Graph graph;
    const ValueId x = graph.AddInput("x", DType::kFloat32, {2});
    graph.outputs = {graph.AddNode("Add", {x, graph.AddConstant(constant)})};
    return graph;
  }

  FakeDevice device_;
  const Tensor on_host_ = TensorOf({2}, {1, 2});
  const Tensor on_device_ = Must(on_host_.Clone(device_));
};

TEST_F(ModelAndDevice, AllocatorsAreRefused) {
  LimitAllocator limited(device_, 1 << 20);
  EXPECT_TRUE(FailsWith(Model::Create(Adding(on_host_), {.allocator = &limited}), "device"));
  EXPECT_TRUE(FailsWith(Model::Create(Adding(on_host_), {.weight_allocator = &limited}), "device"));
}

TEST_F(ModelAndDevice, AConstantIsRefused) {
  EXPECT_TRUE(FailsWith(Model::Create(Adding(on_device_)), "device"));
}

TEST_F(ModelAndDevice, FeedsAndOutputBuffersAreRefused) {
  const Model model = Must(Model::Create(Adding(on_host_)));
  EXPECT_TRUE(FailsWith(model.Run({{"x", on_device_}}), "the input 'x' is in a device's memory"));
  EXPECT_TRUE(FailsWith(model.Run({{"x", on_host_}}, {.outputs = {on_device_}}), "device"));
}

TEST_F(ModelAndDevice, AStateRefusesItToo) {
  const Model model = Must(Model::Create(Adding(on_host_)));
  State state = Must(State::Create(model, {{model.output_names()[0], "x"}}));
  EXPECT_TRUE(FailsWith(state.Set("x", on_device_), "device"));
}

}  // namespace
}  // namespace aliquot
