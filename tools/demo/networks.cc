#include "tools/demo/networks.h"

#include <cmath>

#include "tools/random_tensor.h"

namespace aliquot::tools::demo {
namespace {

Attributes SquareWindow(int64_t size, int64_t stride) {
  return {{"kernel_shape", Ints(2, size)},
          {"strides", Ints(2, stride)},
          {"pads", Ints(4, (size - 1) / 2)}};
}

// A graph, and the layers that the networks are made of.
struct Layers : Graph {
  ValueId Weights(Shape shape, double scale) {
    return AddConstant(SeededFloats(std::move(shape), values.size(), scale));
  }

  ValueId Index(int64_t index) {
    absl::StatusOr<Tensor> tensor = Tensor::Allocate(DType::kInt64, {});
    if (!tensor.ok()) throw std::bad_alloc();
    *tensor->data<int64_t>() = index;
    return AddConstant(*std::move(tensor));
  }

  ValueId Multiply(ValueId x, int64_t from, int64_t to) {
    return AddNode("MatMul", {x, Weights({from, to}, std::sqrt(3.0 / static_cast<double>(from)))});
  }

  ValueId Convolve(ValueId x, int64_t from, int64_t to, int64_t size, int64_t stride = 1) {
    const double scale = std::sqrt(6.0 / static_cast<double>(from * size * size));
    return AddNode("Conv", {x, Weights({to, from, size, size}, scale)}, SquareWindow(size, stride));
  }

  ValueId NearOne(int64_t count) { return AddNode("Exp", {Weights({count}, 0.1)}); }

  ValueId NormalizeAndClip(ValueId x, int64_t channels) {
    const auto small = [&] { return Weights({channels}, 0.1); };
    return AddNode("Relu", {AddNode("BatchNormalization",
                                    {x, NearOne(channels), small(), small(), NearOne(channels)})});
  }
};

}  // namespace

Tensor SeededFloats(Shape shape, uint64_t seed, double scale) {
  std::mt19937_64 random(seed);
  absl::StatusOr<Tensor> tensor = RandomTensor(DType::kFloat32, std::move(shape), random, scale);
  if (!tensor.ok()) throw std::bad_alloc();
  return *std::move(tensor);
}

Graph Decoder() {
  constexpr int kLayers = 8;
  constexpr int64_t kHeads = 4;
  Layers net;
  const auto mix = [&](ValueId x) { return net.Multiply(x, kDecoderWidth, kDecoderWidth); };
  ValueId x = net.AddInput("tokens", DType::kFloat32, {1, kAnyDim, kDecoderWidth});
  for (int layer = 0; layer < kLayers; ++layer) {
    const auto past = [&](const char* kind) {
      return net.AddInput(Text("past_key_values.", layer, ".", kind), DType::kFloat32,
                          {1, kHeads, kAnyDim, kDecoderWidth / kHeads});
    };
    const ValueId unit = net.AddNode("LayerNormalization", {x, net.NearOne(kDecoderWidth)});
    const std::vector<ValueId> made = net.AddNodeWithOutputs(
        3, "Attention", {mix(unit), mix(unit), mix(unit), kNoValue, past("key"), past("value")},
        {{"q_num_heads", kHeads}, {"kv_num_heads", kHeads}, {"is_causal", 1}});
    net.values[made[1]].name = Text("present.", layer, ".key");
    net.values[made[2]].name = Text("present.", layer, ".value");
    net.outputs.insert(net.outputs.end(), {made[1], made[2]});
    x = net.AddNode("Add", {x, mix(made[0])});
  }
  net.outputs.insert(net.outputs.begin(),
                     net.AddNode("Gather", {x, net.Index(-1)}, {{"axis", 1}}, "last"));
  return net;
}

Graph Denoiser(const Shape& image) {
  constexpr int64_t kChannels = 32;
  Layers net;
  const ValueId noisy = net.AddInput("image", DType::kFloat32, image);
  ValueId x = noisy;
  for (const int64_t channels : {image[1], kChannels, kChannels}) {
    x = net.AddNode("Relu", {net.Convolve(x, channels, kChannels, 3)});
  }
  net.outputs = {net.AddNode("Sub", {noisy, net.Convolve(x, kChannels, image[1], 3)})};
  return net;
}

Graph DenseNet121(const Shape& image) {
  constexpr int64_t kGrowth = 32;
  Layers net;
  const auto layer = [&](ValueId x, int64_t from, int64_t to, int64_t size) {
    return net.Convolve(net.NormalizeAndClip(x, from), from, to, size);
  };
  int64_t channels = 64;
  ValueId x = net.Convolve(net.AddInput("image", DType::kFloat32, image), image[1], channels, 7, 2);
  x = net.AddNode("MaxPool", {net.NormalizeAndClip(x, channels)}, SquareWindow(3, 2));
  for (const int layers : {6, 12, 24, 16}) {
    if (channels > 64) {
      x = net.AddNode("AveragePool", {layer(x, channels, channels / 2, 1)}, SquareWindow(2, 2));
      channels /= 2;
    }
    for (int count = 0; count < layers; ++count, channels += kGrowth) {
      const ValueId grown = layer(layer(x, channels, 4 * kGrowth, 1), 4 * kGrowth, kGrowth, 3);
      x = net.AddNode("Concat", {x, grown}, {{"axis", 1}});
    }
  }
  x = net.AddNode("GlobalAveragePool", {net.NormalizeAndClip(x, channels)});
  net.outputs = {net.Multiply(net.AddNode("Flatten", {x}), channels, 1000)};
  return net;
}

}  // namespace aliquot::tools::demo
