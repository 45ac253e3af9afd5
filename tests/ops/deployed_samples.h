// Valid inputs for the quantised, recurrent, signal and vision ops, and for the rarer tensor ops.
#pragma once

#include "aliquot/safety/kernel_check.h"
#include "ops/quantized/integer_gemm.h"
#include "tests/safety/random_graph.h"
#include "tests/test_util.h"

namespace aliquot {

inline std::vector<KernelSample> DeployedSamples() {
  std::mt19937_64 random(2);
  const auto some = [&](Shape shape) {
    return RandomTensor(random, std::move(shape), DType::kFloat32, -2, 2);
  };
  // Any bytes below 64 make a code, and two of them a finite float of 16 bits.
  const auto codes = [&](Shape shape, DType dtype = DType::kUint8) {
    Tensor tensor = Must(Tensor::Allocate(dtype, std::move(shape)));
    for (std::byte& each : std::span(tensor.raw(), tensor.bytes())) each = std::byte(random() % 64);
    return tensor;
  };
  const auto list = [](const Ints& values) {
    return TensorOf<int64_t>({std::ssize(values)}, values);
  };
  const Tensor scale = TensorOf({}, {0.05F});
  const Tensor zero = codes({});
  const Tensor matrix = some({3, 37});
  const Tensor bytes = codes({3, 37});
  const Tensor columns = TensorOf<int32_t>({2, 3}, {5, -7, 9, 0, 1, 2});
  const Tensor excess = TensorOf<int32_t>({1, 3}, {2, 1, -4});
  const auto weights = [&](int64_t depth) {
    return codes({ops::PackedIntegerRows(3, depth, false), depth}, DType::kInt8);
  };
  const Attributes window = {{"kernel_shape", Ints{2, 2}}, {"pads", Ints(4, 1)}};
  Attributes depthwise = window;
  depthwise.Set("group", 3);
  const Attributes panels = {{"inputs", 37}, {"outputs", 70}, {"block", 16}};
  Attributes nibbles = panels;
  nibbles.Set("nibbles", 1);
  const Tensor recurrence = some({1, 5, 64});
  return {
      {"BitShift", {bytes, codes({3, 37})}, {{"direction", "LEFT"}}},
      {"Conv",
       {some({2, 4, 70}), some({6, 2, 3}), some({6})},
       {{"group", 2}, {"pads", Ints{2, 1}}}},
      {"ConvTranspose",
       {some({2, 4, 37}), some({4, 3, 5}), some({3})},
       {{"strides", Ints{2}}, {"pads", Ints{2, 1}}}},
      {"CumProd", {matrix, list({1})}},
      {"DequantizeLinear", {bytes, scale, zero}},
      {"DequantizeLinear", {bytes, some({3, 3})}, {{"block_size", 16}}},
      {"GridSample", {some({2, 3, 4, 5}), some({2, 3, 7, 2})}, {{"mode", "cubic"}}},
      {"NonMaxSuppression", {some({1, 9, 4}), some({1, 2, 9}), list({3})}},
      {"QuantizeLinear", {matrix, scale, zero}},
      {"RoiAlign", {some({2, 3, 4, 5}), some({2, 4}), list({1, 0})}, {{"output_width", 3}}},
      {"RotaryEmbedding", {some({1, 2, 3, 10}), some({1, 3, 5}), some({1, 3, 5})}},
      {"STFT", {some({2, 30, 1}), list({4}), some({10})}},
      {"ScatterElements", {matrix, TensorOf<int64_t>({1, 2}, {2, -3}), some({1, 2})}},
      {"TopK", {matrix, list({5})}, {}, 2},
      {"_Arrange", {matrix}, {{"from", "ij"}, {"into", "ji"}}},
      {"_IntegerProduct", {bytes, weights(37), columns, excess, zero}, {}},
      {"_IntegerProduct",
       {codes({1, 4, 5, 2}), weights(8), columns, excess, zero, scale, some({3}), zero},
       window},
      {"_IntegerProduct",
       {codes({1, 4, 5, 3}), codes({3, 4}, DType::kInt8), columns, excess, zero, scale},
       depthwise},
      {"_KeyMask", {TensorOf<int32_t>({2}, {3, 5}), list({2, 7})}},
      {"_PackNibbles", {bytes}},
      {"_UnpackNibbles", {bytes}, {{"signed", 1}}},
      {"_PackIntegers", {codes({3, 37}, DType::kInt8)}, {}, 3},
      {"_Linear", {matrix, codes({2, 37, 64}, DType::kFloat16)}, panels},
      {"_Linear", {some({1, 37}), codes({2, 5, 256}), {}, {}, some({2, 3, 64})}, nibbles},
      {"_QuantizedAdd", {bytes, codes({3, 37}), scale, zero, scale, zero, scale, zero}},
      {"_Random", {list({3, 7})}},
      {"_Recur", {some({3, 2, 20}), recurrence}, {{"gates", 4}, {"quantized", 1}}, 3},
      {"_Recur", {some({3, 2, 15}), recurrence, recurrence}, {{"gates", 3}}, 3},
      {"_SliceBounds", {list({4, 5}), list({1}), list({3}), list({1})}, {}, 4},
  };
}

}  // namespace aliquot
