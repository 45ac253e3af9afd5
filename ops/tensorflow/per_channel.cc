// Ops with a parameter for each channel: BiasAdd, the batch norms and their gradients.
//
// Each kernel first gathers what it needs of its inputs in scratch, a double for each channel, and
// only then writes. So any output can take the place of any input of its size.
#include <algorithm>
#include <cmath>

#include "ops/tensorflow/checks.h"

namespace aliquot::ops {
namespace {

// A tensor as [outer, channels, inner].
struct Channels {
  int64_t outer;
  int64_t count;
  int64_t inner;

  double samples() const { return static_cast<double>(outer * inner); }

  // Calls `visit(element, channel)` for the outer indices [begin, end). Channels are independent.
  template <typename Visit>
  void ForEach(int64_t begin, int64_t end, const Visit& visit) const {
    for (int64_t row = begin * count; row < end * count; row += count) {
      if (inner == 1) {
#pragma omp simd
        for (int64_t channel = 0; channel < count; ++channel) visit(row + channel, channel);
        continue;
      }
      for (int64_t channel = 0; channel < count; ++channel) {
        for (int64_t i = 0; i < inner; ++i) visit((row + channel) * inner + i, channel);
      }
    }
  }

  // The sum for each channel of `term(element, channel)`.
  template <typename Term>
  void Sum(std::span<double> sums, const Term& term) const {
    std::ranges::fill(sums, 0);
    ForEach(0, outer, [&](int64_t i, int64_t channel) { sums[channel] += term(i, channel); });
  }

  // Sets each element of the first output to `value(element, channel)`.
  template <typename T, typename Value>
  absl::Status Map(KernelContext& context, const Value& value) const {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    T* to = output->data<T>();
    ParallelFor(outer, count * inner, [&](int64_t begin, int64_t end) {
      ForEach(begin, end, [&](int64_t i, int64_t channel) { to[i] = T(value(i, channel)); });
    });
    return absl::OkStatus();
  }
};

// Finds the channels of input 0, and checks that the inputs [begin, end) have a value for each.
absl::StatusOr<Channels> FindChannels(const PrepareContext& node, int begin, int end) {
  const Shape& shape = node.input(0).shape;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, node.input(0).dtype));
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 0, {2, kUnbounded}));
  const auto& format = node.attribute<std::string>("data_format");
  const bool last = format.empty() || format == "NHWC" || format == "NDHWC";
  if (!last && format != "NCHW" && format != "NCDHW") {
    return Unsupported("data_format is '", format, "', not NHWC or NCHW");
  }
  const int axis = last ? shape.rank() - 1 : 1;
  for (int input = begin; input < end; ++input) {
    ALIQUOT_RETURN_IF_ERROR(CheckShape(node, input, {shape[axis]}));
  }
  return Channels{shape.elements(0, axis), shape[axis], shape.elements(axis + 1, shape.rank())};
}

// The first output is like input 0, the next `vectors` have a value for each channel.
void StateOutputs(PrepareContext& node, Channels channels, int vectors) {
  node.SetOutput(0, node.input(0).dtype, node.input(0).shape);
  for (int i = 1; i <= vectors; ++i) node.SetOutput(i, node.input(0).dtype, {channels.count});
}

constexpr size_t kScratchVectors = 6;

std::array<std::span<double>, kScratchVectors> ScratchVectors(KernelContext& context) {
  const size_t count = context.scratch().size() / sizeof(double) / kScratchVectors;
  std::array<std::span<double>, kScratchVectors> vectors;
  for (size_t i = 0; i < kScratchVectors; ++i) {
    vectors[i] = {reinterpret_cast<double*>(context.scratch().data()) + i * count, count};
  }
  return vectors;
}

// The kernel `Op::Run<T>`, with scratch vectors.
template <typename Op>
absl::StatusOr<Kernel> KernelOf(PrepareContext& node, Op op) {
  node.SetScratchBytes(kScratchVectors * op.channels.count * sizeof(double));
  return Dispatch(Reals(), node.input(0).dtype, [&]<typename T>(T) {
    return Kernel([op](KernelContext& context) { return op.template Run<T>(context); });
  });
}

template <typename T>
void Load(const Tensor& from, std::span<double> to) {
  std::ranges::copy(from.values<T>(), to.begin());
}

// Writes the vectors to the outputs from `first` on.
template <typename T>
absl::Status Store(KernelContext& context, int first,
                   std::initializer_list<std::span<double>> vectors) {
  for (const std::span<double> vector : vectors) {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(first++));
    std::ranges::copy(vector, output->data<T>());
  }
  return absl::OkStatus();
}

absl::StatusOr<Kernel> PrepareBiasAdd(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const Channels channels, FindChannels(node, 1, 2));
  StateOutputs(node, channels, 0);
  return Dispatch(Numbers(), node.input(0).dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) {
      using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
      const T* x = context.input(0).data<T>();
      const T* bias = context.input(1).data<T>();
      return channels.Map<T>(context,
                             [=](int64_t i, int64_t c) { return Wrapping(x[i]) + bias[c]; });
    });
  });
}

struct BiasAddGrad {
  static absl::StatusOr<Kernel> Prepare(PrepareContext& node) {
    ALIQUOT_ASSIGN_OR_RETURN(const Channels channels, FindChannels(node, 1, 1));
    node.SetOutput(0, node.input(0).dtype, {channels.count});
    return KernelOf(node, BiasAddGrad{channels});
  }

  template <typename T>
  absl::Status Run(KernelContext& context) const {
    const T* dy = context.input(0).data<T>();
    const std::span<double> sums = ScratchVectors(context)[0];
    channels.Sum(sums, [=](int64_t i, int64_t) { return dy[i]; });
    return Store<T>(context, 0, {sums});
  }

  Channels channels;
};

template <typename T>
absl::Status Normalize(KernelContext& context, Channels channels, std::span<double> mean,
                       std::span<double> gain, std::span<double> offset) {
  const T* x = context.input(0).data<T>();
  return channels.Map<T>(
      context, [=](int64_t i, int64_t c) { return (x[i] - mean[c]) * gain[c] + offset[c]; });
}

// Inputs: x, scale, offset, mean, variance. Outputs: y, the running mean and variance, and those
// that y was normalised with.
struct FusedBatchNorm {
  static absl::StatusOr<Kernel> Prepare(PrepareContext& node) {
    const bool training = node.attribute<int64_t>("is_training") != 0;
    const double momentum = training ? 1 - node.attribute<float>("exponential_avg_factor") : 1;
    // Where the old statistics have no weight, they may be empty.
    ALIQUOT_ASSIGN_OR_RETURN(const Channels channels, FindChannels(node, 1, momentum == 0 ? 3 : 5));
    StateOutputs(node, channels, 4);
    if (node.has_output(5)) {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor unused, Tensor::Allocate(node.input(0).dtype, {}));
      std::fill_n(unused.raw(), unused.bytes(), std::byte{0});
      node.SetConstantOutput(5, std::move(unused));
    }
    return KernelOf(node,
                    FusedBatchNorm{channels, node.attribute<float>("epsilon"), momentum, training});
  }

  template <typename T>
  absl::Status Run(KernelContext& context) const {
    const auto vectors = ScratchVectors(context);
    const auto mean = vectors[0], variance = vectors[1], gain = vectors[2], offset = vectors[3],
               running_mean = vectors[4], running_variance = vectors[5];
    const T* x = context.input(0).data<T>();
    const double n = channels.samples();
    Load<T>(context.input(1), gain);
    Load<T>(context.input(2), offset);
    for (const int i : {0, 1}) {
      std::ranges::fill(vectors[4 + i], 0);
      if (momentum != 0) Load<T>(context.input(3 + i), vectors[4 + i]);
      if (!training) Load<T>(context.input(3 + i), vectors[i]);
    }
    if (training) {
      channels.Sum(mean, [=](int64_t i, int64_t) { return x[i]; });
      for (double& sum : mean) sum /= n;
      channels.Sum(variance,
                   [=](int64_t i, int64_t c) { return (x[i] - mean[c]) * (x[i] - mean[c]); });
      for (int64_t c = 0; c < channels.count; ++c) {
        variance[c] /= n;
        const double unbiased = variance[c] * n / std::max(n - 1, 1.0);
        running_mean[c] = momentum * running_mean[c] + (1 - momentum) * mean[c];
        running_variance[c] = momentum * running_variance[c] + (1 - momentum) * unbiased;
      }
    }
    for (int64_t c = 0; c < channels.count; ++c) gain[c] /= std::sqrt(variance[c] + epsilon);
    ALIQUOT_RETURN_IF_ERROR(Normalize<T>(context, channels, mean, gain, offset));
    return Store<T>(context, 1, {running_mean, running_variance, mean, variance});
  }

  Channels channels;
  double epsilon;
  double momentum;
  bool training;
};

// Inputs: dy, x, scale, mean, variance. Outputs: the gradients of x, scale and offset.
struct FusedBatchNormGrad {
  static absl::StatusOr<Kernel> Prepare(PrepareContext& node) {
    ALIQUOT_ASSIGN_OR_RETURN(const Channels channels, FindChannels(node, 2, 5));
    ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 1, node.input(0).shape));
    StateOutputs(node, channels, 2);
    for (const int unused : {3, 4}) node.SetOutput(unused, node.input(0).dtype, {0});
    return KernelOf(node, FusedBatchNormGrad{channels, node.attribute<float>("epsilon"),
                                             node.attribute<int64_t>("is_training") != 0});
  }

  template <typename T>
  absl::Status Run(KernelContext& context) const {
    const auto vectors = ScratchVectors(context);
    const auto scale = vectors[0], mean = vectors[1], inverse = vectors[2], dscale = vectors[3],
               doffset = vectors[4];
    const T* dy = context.input(0).data<T>();
    const T* x = context.input(1).data<T>();
    for (const int i : {0, 1, 2}) Load<T>(context.input(2 + i), vectors[i]);
    for (double& variance : inverse) variance = 1 / std::sqrt(variance + epsilon);
    const auto normalized = [=](int64_t i, int64_t c) { return (x[i] - mean[c]) * inverse[c]; };
    channels.Sum(doffset, [=](int64_t i, int64_t) { return dy[i]; });
    channels.Sum(dscale, [=](int64_t i, int64_t c) { return dy[i] * normalized(i, c); });
    // In training the statistics depend on x too.
    const double weight = 1 / channels.samples();
    ALIQUOT_RETURN_IF_ERROR(channels.Map<T>(context, [=, this](int64_t i, int64_t c) {
      const double through = training ? weight * (doffset[c] + dscale[c] * normalized(i, c)) : 0;
      return scale[c] * inverse[c] * (dy[i] - through);
    }));
    return Store<T>(context, 1, {dscale, doffset});
  }

  Channels channels;
  double epsilon;
  bool training;
};

// Inputs: x, mean, variance, beta, gamma.
struct GlobalNorm {
  static absl::StatusOr<Kernel> Prepare(PrepareContext& node) {
    ALIQUOT_ASSIGN_OR_RETURN(const Channels channels, FindChannels(node, 1, 5));
    StateOutputs(node, channels, 0);
    return KernelOf(node, GlobalNorm{channels, node.attribute<float>("variance_epsilon"),
                                     node.attribute<int64_t>("scale_after_normalization") != 0});
  }

  template <typename T>
  absl::Status Run(KernelContext& context) const {
    const auto vectors = ScratchVectors(context);
    const auto mean = vectors[0], variance = vectors[1], beta = vectors[2], gain = vectors[3];
    for (const int i : {0, 1, 2, 3}) Load<T>(context.input(1 + i), vectors[i]);
    for (int64_t c = 0; c < channels.count; ++c) {
      gain[c] = (scaled ? gain[c] : 1) / std::sqrt(variance[c] + epsilon);
    }
    return Normalize<T>(context, channels, mean, gain, beta);
  }

  Channels channels;
  double epsilon;
  bool scaled;
};

// Inputs: x, mean, variance, gamma, dy. Outputs: the gradients of x, mean, variance, beta, gamma.
struct GlobalNormGrad {
  static absl::StatusOr<Kernel> Prepare(PrepareContext& node) {
    ALIQUOT_ASSIGN_OR_RETURN(const Channels channels, FindChannels(node, 1, 4));
    ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 4, node.input(0).shape));
    StateOutputs(node, channels, 4);
    return KernelOf(node,
                    GlobalNormGrad{channels, node.attribute<float>("variance_epsilon"),
                                   node.attribute<int64_t>("scale_after_normalization") != 0});
  }

  template <typename T>
  absl::Status Run(KernelContext& context) const {
    const auto vectors = ScratchVectors(context);
    const auto gain = vectors[0], dmean = vectors[1], dvariance = vectors[2], dbeta = vectors[3],
               dgamma = vectors[4];
    const T* x = context.input(0).data<T>();
    const T* mean = context.input(1).data<T>();
    const T* dy = context.input(4).data<T>();
    channels.Sum(dbeta, [=](int64_t i, int64_t) { return dy[i]; });
    channels.Sum(dgamma, [=](int64_t i, int64_t c) { return dy[i] * double{x[i] - mean[c]}; });
    for (int64_t c = 0; c < channels.count; ++c) {
      const double variance = context.input(2).data<T>()[c] + epsilon;
      gain[c] = (scaled ? context.input(3).data<T>()[c] : 1) / std::sqrt(variance);
      dmean[c] = -dbeta[c] * gain[c];
      dvariance[c] = -dgamma[c] * gain[c] / (2 * variance);
      dgamma[c] = scaled ? dgamma[c] / std::sqrt(variance) : 0;
    }
    ALIQUOT_RETURN_IF_ERROR(
        channels.Map<T>(context, [=](int64_t i, int64_t c) { return dy[i] * gain[c]; }));
    return Store<T>(context, 1, {dmean, dvariance, dbeta, dgamma});
  }

  Channels channels;
  double epsilon;
  bool scaled;
};

}  // namespace

void RegisterPerChannel() {
  const Attributes format = {{"data_format", "NHWC"}};
  RegisterOp({.name = "BiasAdd",
              .inputs = {2},
              .attributes = format,
              .forwards = {{0, 0}},
              .prepare = PrepareBiasAdd});
  RegisterOp({.name = "BiasAddGrad",
              .attributes = format,
              .forwards = {{0, 0}},
              .prepare = BiasAddGrad::Prepare});

  Attributes fused = {{"data_format", "NHWC"}, {"epsilon", 1e-4F}, {"is_training", 1}};
  RegisterOp({.name = "FusedBatchNormGrad",
              .inputs = {5, 6},
              .outputs = {3, 5},
              .attributes = fused,
              .forwards = {{0, 0}, {1, 0}, {2, 1}, {3, 2}},
              .prepare = FusedBatchNormGrad::Prepare});
  fused.Set("exponential_avg_factor", 1.0F);
  RegisterOp({.name = "FusedBatchNorm",
              .inputs = {5},
              .outputs = {1, 6},
              .attributes = fused,
              .forwards = {{0, 0}, {3, 1}, {4, 2}},
              .prepare = FusedBatchNorm::Prepare});

  const Attributes global = {{"variance_epsilon", 0.0F}, {"scale_after_normalization", 0}};
  const std::vector<std::string> required = {"variance_epsilon", "scale_after_normalization"};
  RegisterOp({.name = "BatchNormWithGlobalNormalization",
              .inputs = {5},
              .attributes = global,
              .required_attributes = required,
              .forwards = {{0, 0}},
              .prepare = GlobalNorm::Prepare});
  RegisterOp({.name = "BatchNormWithGlobalNormalizationGrad",
              .inputs = {5},
              .outputs = {5},
              .attributes = global,
              .required_attributes = required,
              .forwards = {{0, 0}, {4, 0}, {1, 1}, {2, 2}, {3, 4}},
              .prepare = GlobalNormGrad::Prepare});
}

}  // namespace aliquot::ops
