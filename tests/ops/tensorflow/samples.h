// Valid inputs for the ops of ops/training/, at sizes where each declared forward can be taken.
#pragma once

#include <cmath>

#include "aliquot/safety/kernel_check.h"
#include "tests/test_util.h"

namespace aliquot {

inline std::vector<KernelSample> TrainingSamples() {
  auto some = [phase = 0.0F](const Shape& shape, float middle = 0) mutable {
    std::vector<float> values(shape.elements());
    for (float& value : values) value = middle + std::sin(phase += 0.7F);
    return TensorOf(shape, values);
  };
  const auto image = [&] { return some({2, 3, 4, 19}); };
  const auto channels = [&] { return some({19}, 2); };
  const auto matrix = [&] { return some({3, 37}); };
  const auto cuts = [](const Ints& list) { return TensorOf<int64_t>({std::ssize(list)}, list); };
  const Tensor sizes = TensorOf<int32_t>({4}, {2, 3, 4, 19});
  const Tensor definite = TensorOf({2, 2, 2}, {4, 1, 1, 3, 2, -1, -1, 5});
  const Attributes same = {{"strides", Ints{1, 1, 1, 1}}, {"padding", "SAME"}};
  Attributes pool = same;
  pool.Set("ksize", Ints{1, 3, 3, 1});
  const Attributes global = {{"variance_epsilon", 0.01F}, {"scale_after_normalization", 1}};

  std::vector<KernelSample> samples = {
      {"AddN", {matrix(), matrix(), matrix()}},
      {"AdjustHue", {some({2, 5, 3}, 1), TensorOf({}, {0.3F})}},
      {"AvgPoolGrad", {sizes, image()}, pool},
      {"BatchNormWithGlobalNormalization",
       {image(), channels(), channels(), channels(), channels()},
       global},
      {"BatchNormWithGlobalNormalizationGrad",
       {image(), channels(), channels(), channels(), image()},
       global,
       5},
      {"BiasAdd", {image(), channels()}},
      {"BiasAddGrad", {some({1, 19})}},
      {"Cholesky", {definite}},
      {"DepthwiseConv2dNativeBackpropFilter",
       {image(), TensorOf<int32_t>({4}, {4, 6, 19, 1}), image()},
       same},
      {"DepthwiseConv2dNativeBackpropInput", {sizes, some({3, 3, 19, 1}), image()}, same},
      {"FractionalAvgPool",
       {image()},
       {{"pooling_ratio", Floats{1, 1, 1, 1}}, {"overlapping", 1}},
       3},
      {"FractionalAvgPoolGrad",
       {cuts({2, 3, 4, 19}), image(), cuts({0, 1, 2, 3}), cuts({0, 1, 2, 3, 4})},
       {{"overlapping", 1}}},
      {"FusedBatchNorm",
       {image(), channels(), channels(), channels(), channels()},
       {{"exponential_avg_factor", 0.25F}},
       5},
      {"FusedBatchNormGrad", {image(), image(), channels(), channels(), channels()}, {}, 3},
      {"MatrixDeterminant", {some({5, 1, 1})}},
      {"MatrixInverse", {definite}},
      {"MatrixSetDiag", {matrix(), some({3})}},
      {"MatrixSolve", {definite, some({2, 2, 2})}},
      {"MatrixTriangularSolve", {definite, some({2, 2, 2})}},
      {"MaxPoolGrad", {image(), image(), image()}, pool},
      {"Qr", {some({2, 5, 3})}, {}, 2},
      {"Qr", {some({2, 3, 5})}, {}, 2},
      {"Select", {TensorOf<bool>({3}, {true, false, true}), matrix(), matrix()}},
      {"SelfAdjointEigV2", {definite}, {}, 2},
      {"SoftmaxCrossEntropyWithLogits", {matrix(), matrix()}, {}, 2},
      {"SparseSoftmaxCrossEntropyWithLogits", {matrix(), cuts({0, 36, 5})}, {}, 2},
      {"Svd", {some({2, 5, 3})}, {}, 3},
      {"Svd", {some({2, 3, 5})}, {}, 3},
      {"UniqueInOrder", {TensorOf({6}, {3, 1, 3, 2, 1, 7})}, {}, 2},
  };
  for (const char* op : {"Square", "ZerosLike"}) samples.push_back({op, {matrix()}});
  for (const char* op :
       {"EluGrad", "LeakyReluGrad", "Relu6Grad", "ReluGrad", "SeluGrad", "SigmoidGrad",
        "SoftplusGrad", "SoftsignGrad", "SquaredDifference", "TanhGrad"}) {
    samples.push_back({op, {matrix(), matrix()}});
  }
  return samples;
}

}  // namespace aliquot
