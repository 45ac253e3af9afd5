// ONNX's own test cases, from the package libonnx-testdata. Each is refused or gives its outputs,
// and those that conformance.list names must give them.
#include <dirent.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <memory>
#include <set>

#include "aliquot/runtime/model.h"
#include "aliquot/runtime/onnx/import.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

constexpr const char* kCases = "/usr/share/libonnx-testdata/data/";

// Their stored outputs are wrong: ONNX's later reference and ONNX Runtime contradict them.
constexpr const char* kWrongCases[] = {
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    // They divide by the fractional length that the scale gives, not by the output's own.
    "resize_downsample_scales_cubic_align_corners",
    "resize_downsample_scales_linear_align_corners",
    // They wrap where the standard saturates.
    "D_int8_float16",
    "D_int8_float32",
    // They store one draw of NumPy's generator.
    "bernoulli_double_expanded",
    "bernoulli_expanded",
    "bernoulli_seed_expanded",
};

std::vector<std::string> ListCases(const std::string& folder) {
  std::vector<std::string> cases;
  DIR* listing = opendir(folder.c_str());
  if (listing == nullptr) return cases;
  while (const dirent* entry = readdir(listing)) {
    if (entry->d_name[0] != '.') cases.push_back(Text(folder, "/", entry->d_name));
  }
  closedir(listing);
  return cases;
}

template <typename T>
bool AreClose(const Tensor& got, const Tensor& want) {
  T scale = 1;
  for (const T value : want.values<T>()) {
    if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
  }
  return std::ranges::equal(got.values<T>(), want.values<T>(), [&](T a, T b) {
    if (!std::isfinite(b)) return a == b || (std::isnan(a) && std::isnan(b));
    return std::abs(a - b) <= 1e-3 * std::abs(b) + 1e-5 * scale;
  });
}

bool Matches(const Tensor& got, const Tensor& want) {
  if (got.dtype() != want.dtype() || got.shape() != want.shape()) return false;
  if (want.dtype() == DType::kFloat32) return AreClose<float>(got, want);
  if (want.dtype() == DType::kFloat64) return AreClose<double>(got, want);
  return want.bytes() == 0 || std::memcmp(got.raw(), want.raw(), want.bytes()) == 0;
}

// Fails the test on a wrong answer, and returns any refusal.
absl::Status RunCase(const std::string& folder) {
  const auto data = [&](const char* kind, size_t index) {
    return Text(folder, "/test_data_set_0/", kind, "_", index, ".pb");
  };
  ALIQUOT_ASSIGN_OR_RETURN(Graph graph, ImportOnnx(folder + "/model.onnx"));
  ALIQUOT_ASSIGN_OR_RETURN(const Model model, Model::Create(std::move(graph)));
  Feeds feeds;
  for (size_t i = 0; i < model.inputs().size() && access(data("input", i).c_str(), F_OK) == 0;
       ++i) {
    ALIQUOT_ASSIGN_OR_RETURN(feeds[model.inputs()[i].name], ReadOnnxTensor(data("input", i)));
  }
  for (int step = 0; step < 2; ++step) {
    ALIQUOT_ASSIGN_OR_RETURN(const StepResult result, model.Run(feeds));
    for (size_t i = 0; i < result.outputs.size(); ++i) {
      ALIQUOT_ASSIGN_OR_RETURN(const Tensor want, ReadOnnxTensor(data("output", i)));
      // Older sets store a bfloat16 as a uint16, and truncate it where the standard rounds.
      if (result.outputs[i].dtype() == DType::kBfloat16 && want.dtype() == DType::kUint16) continue;
      EXPECT_TRUE(Matches(result.outputs[i], want)) << folder << ", output " << i;
    }
  }
  return absl::OkStatus();
}

std::set<std::string> RequiredCases() {
  std::ifstream list(Text(std::getenv("ALIQUOT_TESTS"), "/runtime/onnx/conformance.list"));
  std::set<std::string> names;
  for (std::string line; std::getline(list, line);) {
    if (!line.empty() && !line.starts_with('#')) names.insert(line);
  }
  return names;
}

// A case that passes and is not listed is printed, in the form in which the list takes it.
void ExpectPasses(const char* set) {
  const std::vector<std::string> cases = ListCases(Text(kCases, set));
  if (cases.empty()) GTEST_SKIP() << "libonnx-testdata is not installed";
  ASSERT_NE(std::getenv("ALIQUOT_TESTS"), nullptr);
  const std::set<std::string> required = RequiredCases();
  int listed = 0;
  for (const std::string& folder : cases) {
    const auto is_this = [&](const char* name) { return folder.ends_with(name); };
    if (std::ranges::any_of(kWrongCases, is_this)) continue;
    const std::string name = folder.substr(std::strlen(kCases));
    const absl::Status status = RunCase(folder);
    EXPECT_FALSE(absl::IsInternal(status)) << name << ": " << status;
    if (required.contains(name)) {
      EXPECT_TRUE(status.ok()) << name << ": " << status;
      ++listed;
    } else if (status.ok()) {
      std::cout << "unlisted " << name << '\n';
    }
  }
  EXPECT_GT(listed, 0);
}

TEST(OnnxConformance, Nodes) { ExpectPasses("node"); }
TEST(OnnxConformance, PytorchModules) { ExpectPasses("pytorch-converted"); }
TEST(OnnxConformance, PytorchOperators) { ExpectPasses("pytorch-operator"); }

}  // namespace
}  // namespace aliquot
