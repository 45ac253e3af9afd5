// Runs the graphs under hazards/, each of which punishes one kind of unsafe sharing. A model's
// doc_string says which. The expected outputs are those of ONNX's reference evaluator.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include <gtest/gtest.h>

#include "aliquot/runtime/model.h"
#include "aliquot/runtime/onnx/import.h"
#include "kernels/simd.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

std::string HazardsFolder() {
  const char* tests = std::getenv("ALIQUOT_TESTS");
  return Text(tests != nullptr ? tests : "tests", "/runtime/hazards/");
}

Model LoadHazard(const std::string& name, ModelOptions options = {}) {
  return Must(
      Model::Create(Must(ImportOnnx(HazardsFolder() + name + "/model.onnx")), std::move(options)));
}

Tensor ReadData(const std::string& name, int set, const char* kind, size_t index) {
  return Must(ReadOnnxTensor(
      Text(HazardsFolder(), name, "/test_data_set_", set, "/", kind, "_", index, ".pb")));
}

Feeds ReadFeeds(const Model& model, const std::string& name, int set) {
  Feeds feeds;
  for (const Model::Input& input : model.inputs())
    feeds[input.name] = ReadData(name, set, "input", feeds.size());
  return feeds;
}

void ExpectClose(const Tensor& got, const Tensor& want) {
  ASSERT_EQ(got.dtype(), want.dtype());
  ASSERT_EQ(got.shape(), want.shape());
  const auto compare = [&]<typename T>(T) {
    for (size_t i = 0; i < want.values<T>().size(); ++i) {
      const T expected = want.values<T>()[i];
      ASSERT_NEAR(got.values<T>()[i], expected, 1e-5 + 1e-4 * std::abs(expected))
          << "element " << i;
    }
  };
  ASSERT_TRUE(want.dtype() == DType::kFloat32 || want.dtype() == DType::kFloat64);
  compare(0.0f);
  compare(0.0);
}

// Outputs are compared only after all the steps, since they must survive those that follow.
void Alternate(const std::string& name, const ModelOptions& options) {
  const Model model = LoadHazard(name, options);
  const Feeds feeds[] = {ReadFeeds(model, name, 0), ReadFeeds(model, name, 1)};
  std::vector<StepResult> steps;
  for (const int set : {0, 1, 0, 1}) steps.push_back(Must(model.Run(feeds[set])));
  for (int step = 0; step < 4; ++step) {
    for (size_t i = 0; i < steps[step].outputs.size(); ++i) {
      ExpectClose(steps[step].outputs[i], ReadData(name, step % 2, "output", i));
    }
  }
  for (const auto& [input, fresh] : ReadFeeds(model, name, 0)) {
    EXPECT_EQ(std::memcmp(feeds[0].at(input).raw(), fresh.raw(), fresh.bytes()), 0) << input;
  }
}

TEST(Hazards, EachGivesTheRightValuesUnderEverySwitch) {
  int cases = 0;
  for (const auto& entry : std::filesystem::directory_iterator(HazardsFolder())) {
    for (int on = 0; on < 8; ++on) {
      SCOPED_TRACE(Text(entry.path().filename(), " with the switches ", on));
      Alternate(entry.path().filename(),
                {.alias = (on & 1) != 0, .forward = (on & 2) != 0, .plan = (on & 4) != 0});
    }
    ++cases;
  }
  EXPECT_EQ(cases, 34);
}

TEST(Hazards, CopiesAreAvoidedWhereThatIsSafe) {
  const auto copied = [](const std::string& name) {
    const Model model = LoadHazard(name);
    return Must(model.Run(ReadFeeds(model, name, 0))).stats.copied_bytes;
  };
  for (const char* name : {"concat_odd_sizes", "concat_empty_inputs", "slices_overlap_inplace"}) {
    EXPECT_EQ(copied(name), 0) << name;
  }
  // These join images of 8 channels, which do not fill a block of 16.
  for (const char* name : {"concat_nested", "concat_dense_prefixes",
                           "concat_input_read_after_inplace", "concat_graph_input_then_relu"}) {
    EXPECT_EQ(copied(name) == 0, ops::BlockSize() <= 8) << name;
  }
  for (const char* name : {"concat_same_tensor_twice", "concat_inner_axis"}) {
    EXPECT_GT(copied(name), 0) << name;
  }
}

}  // namespace
}  // namespace aliquot
