// `aliquot demo`: a DenseNet-121 with seeded weights, made with the graph builder and run with
// sharing off and on.
#include <chrono>
#include <cmath>
#include <cstring>
#include <iostream>

#include <absl/strings/str_format.h>

#include "aliquot/runtime/model.h"
#include "tools/command.h"
#include "tools/random_tensor.h"

namespace aliquot::tools {
namespace {

const Shape kImage = {1, 3, 224, 224};

class DenseNet {
 public:
  Graph Build() && {
    constexpr int64_t kGrowth = 32;
    int64_t channels = 64;
    ValueId x = Convolve(graph_.AddInput("image", DType::kFloat32, kImage), 3, channels, 7, 2);
    x = graph_.AddNode("MaxPool", {Normalize(x, channels)}, Window(3, 2));
    for (const int layers : {6, 12, 24, 16}) {
      if (channels > 64) {
        x = Convolve(Normalize(x, channels), channels, channels / 2, 1);
        x = graph_.AddNode("AveragePool", {x}, Window(2, 2));
        channels /= 2;
      }
      for (int layer = 0; layer < layers; ++layer, channels += kGrowth) {
        const ValueId narrow = Convolve(Normalize(x, channels), channels, 4 * kGrowth, 1);
        const ValueId grown = Convolve(Normalize(narrow, 4 * kGrowth), 4 * kGrowth, kGrowth, 3);
        x = graph_.AddNode("Concat", {x, grown}, {{"axis", 1}});
      }
    }
    x = graph_.AddNode("Flatten", {graph_.AddNode("GlobalAveragePool", {Normalize(x, channels)})});
    graph_.outputs = {graph_.AddNode("MatMul", {x, Weights({channels, 1000}, 0.05)}, {}, "logits")};
    return std::move(graph_);
  }

 private:
  static Attributes Window(int64_t size, int64_t stride) {
    return {{"kernel_shape", Ints(2, size)},
            {"strides", Ints(2, stride)},
            {"pads", Ints(4, (size - 1) / 2)}};
  }

  ValueId Weights(Shape shape, double scale) {
    absl::StatusOr<Tensor> weights =
        RandomTensor(DType::kFloat32, std::move(shape), random_, scale);
    if (!weights.ok()) throw std::bad_alloc();
    return graph_.AddConstant(*std::move(weights));
  }

  ValueId Convolve(ValueId x, int64_t inputs, int64_t outputs, int64_t size, int64_t stride = 1) {
    const double scale = std::sqrt(6.0 / static_cast<double>(inputs * size * size));
    return graph_.AddNode("Conv", {x, Weights({outputs, inputs, size, size}, scale)},
                          Window(size, stride));
  }

  ValueId Normalize(ValueId x, int64_t channels) {
    const auto small = [&] { return Weights({channels}, 0.1); };
    const auto near_one = [&] { return graph_.AddNode("Exp", {small()}); };
    return graph_.AddNode("Relu", {graph_.AddNode("BatchNormalization",
                                                  {x, near_one(), small(), small(), near_one()})});
  }

  Graph graph_;
  std::mt19937_64 random_;
};

// Prints a row of the table, and gives the output.
absl::StatusOr<Tensor> Measure(const char* label, const Graph& graph, const Feeds& feeds,
                               const ModelOptions& options) {
  constexpr int kSteps = 8;
  ALIQUOT_ASSIGN_OR_RETURN(const Model model, Model::Create(graph, options));
  StepResult result;
  std::chrono::duration<double, std::milli> fastest = std::chrono::hours(1);
  for (int step = 0; step < kSteps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    ALIQUOT_ASSIGN_OR_RETURN(result, model.Run(feeds));
    fastest = std::min<decltype(fastest)>(fastest, std::chrono::steady_clock::now() - start);
  }
  const StepStats& stats = result.stats;
  std::cout << absl::StrFormat(
      "  %-28s %10s %10s %9d %8.1f ms\n", label,
      FormatBytes(static_cast<double>(stats.arena_bytes + stats.unplanned_bytes)),
      FormatBytes(static_cast<double>(stats.copied_bytes)), stats.forwarded, fastest.count());
  return result.outputs[0];
}

absl::StatusOr<Answer> Demo() {
  const Graph graph = DenseNet().Build();
  std::mt19937_64 random;
  Feeds feeds;
  ALIQUOT_ASSIGN_OR_RETURN(feeds["image"], RandomTensor(DType::kFloat32, kImage, random));
  std::cout << "DenseNet-121 with seeded weights, on one 224x224 image and one thread\n\n"
            << absl::StrFormat("  %-28s %10s %10s %9s %11s\n", "", "memory", "copied", "in place",
                               "step");
  ALIQUOT_ASSIGN_OR_RETURN(
      const Tensor off,
      Measure("sharing off", graph, feeds, {.alias = false, .forward = false, .plan = false}));
  ALIQUOT_ASSIGN_OR_RETURN(const Tensor on, Measure("sharing on", graph, feeds, {}));
  ALIQUOT_RETURN_IF_ERROR(
      Measure("sharing on, --prefer memory", graph, feeds, {.prefer = Prefer::kMemory}).status());
  const bool same = std::memcmp(off.raw(), on.raw(), on.bytes()) == 0;
  std::cout << "\nWith sharing off and on, the outputs "
            << (same ? "are the same, bit for bit" : "DIFFER")
            << ".\nTo run a model of your own: scripts/run run model.onnx\n";
  return same ? Answer::kYes : Answer::kNo;
}

const bool kDemoRegistered =
    RegisterCommand({"demo", "Run a bundled DenseNet with sharing off and on", 100,
                     [](CLI::App&) { return Action(Demo); }});

}  // namespace
}  // namespace aliquot::tools
