// ONNX's own test cases, from the package libonnx-testdata. Each is refused or gives its outputs.
#include <dirent.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "aliquot/runtime/model.h"
#include "aliquot/runtime/onnx/import.h"
#include "tests/test_util.h"

namespace aliquot {
namespace {

constexpr const char* kCases = "/usr/share/libonnx-testdata/data/";
// ONNX 1.17 stores a wrong output for it, which its later reference and ONNX Runtime contradict.
constexpr const char* kWrongCase = "dilations_large_count_include_pad_is_1_ceil_mode_is_True";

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

void ExpectPasses(const char* set, int at_least) {
  const std::vector<std::string> cases = ListCases(Text(kCases, set));
  if (cases.empty()) GTEST_SKIP() << "libonnx-testdata is not installed";
  int passed = 0;
  for (const std::string& folder : cases) {
    if (folder.ends_with(kWrongCase)) continue;
    const absl::Status status = RunCase(folder);
    EXPECT_FALSE(absl::IsInternal(status)) << folder << ": " << status;
    passed += status.ok() ? 1 : 0;
  }
  EXPECT_GE(passed, at_least);
}

TEST(OnnxConformance, Nodes) { ExpectPasses("node", 460); }
TEST(OnnxConformance, PytorchModules) { ExpectPasses("pytorch-converted", 60); }
TEST(OnnxConformance, PytorchOperators) { ExpectPasses("pytorch-operator", 25); }

}  // namespace
}  // namespace aliquot
