// Normalisations of images that use each image's own values: LRN and InstanceNormalization.
#include <algorithm>
#include <cmath>

#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/support.h"
#include "ops/tensor/arguments.h"

namespace aliquot::ops {
namespace {

struct Lrn {
  int64_t size;
  float alpha;
  float beta;
  float bias;
};

// Writes the plane of one channel of one image.
template <typename T>
void NormalizeAcrossChannels(const Lrn& lrn, const AroundAxis& dims, int64_t plane, const T* x,
                             T* y) {
  const int64_t channel = plane % dims.size;
  const int64_t count = dims.inner;
  x += plane * count;
  y += plane * count;
  std::fill_n(y, count, 0);
  const int64_t last = std::min(lrn.size / 2, dims.size - 1 - channel);
  for (int64_t offset = -std::min((lrn.size - 1) / 2, channel); offset <= last; ++offset) {
    const T* neighbour = x + offset * count;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] += neighbour[i] * neighbour[i];
  }
  const T scale = static_cast<T>(lrn.alpha) / static_cast<T>(lrn.size);
  const T bias = lrn.bias;
  if (lrn.beta == 0.75F) {  // The default, for which two roots are far faster than a power.
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const T root = std::sqrt(bias + scale * y[i]);
      y[i] = x[i] / (root * std::sqrt(root));
    }
  } else {
    for (int64_t i = 0; i < count; ++i) y[i] = x[i] * std::pow(bias + scale * y[i], -lrn.beta);
  }
}

absl::StatusOr<Kernel> PrepareLrn(PrepareContext& node) {
  const TensorType& x = node.input(0);
  const Lrn lrn = {node.attribute<int64_t>("size"), node.attribute<float>("alpha"),
                   node.attribute<float>("beta"), node.attribute<float>("bias")};
  if (x.shape.rank() < 2) return Invalid("the input ", x, " has no channels");
  if (lrn.size < 1) return Invalid("the size ", lrn.size, " is not positive");
  node.SetOutput(0, x.dtype, x.shape);
  const AroundAxis dims(x.shape, 1);

  return Dispatch(Reals(), x.dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
      ParallelFor(dims.outer * dims.size, dims.inner, [&](int64_t begin, int64_t end) {
        for (int64_t plane = begin; plane < end; ++plane) {
          NormalizeAcrossChannels(lrn, dims, plane, context.input(0).data<T>(), y->data<T>());
        }
      });
      return absl::OkStatus();
    });
  });
}

template <typename T>
void NormalizePlane(const T* x, int64_t count, T scale, T bias, float epsilon, T* y) {
  // Neither sum depends on where the plane lies, so a result is the same in place and out of it.
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += x[i];
  const T mean = static_cast<T>(sum / count);
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < count; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const T factor = static_cast<T>(scale / std::sqrt(squares / count + epsilon));
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = (x[i] - mean) * factor + bias;
}

absl::StatusOr<Kernel> PrepareInstanceNormalization(PrepareContext& node) {
  const TensorType& x = node.input(0);
  if (x.shape.rank() < 2) return Invalid("the input ", x, " has no channels");
  const TensorType per_channel = {x.dtype, {x.shape[1]}};
  if (node.input(1) != per_channel || node.input(2) != per_channel) {
    return Invalid("the scale and bias must be ", per_channel, ", not ", node.input(1), " and ",
                   node.input(2));
  }
  node.SetOutput(0, x.dtype, x.shape);
  const AroundAxis dims(x.shape, 1);
  const float epsilon = node.attribute<float>("epsilon");

  return Dispatch(Reals(), x.dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
      const T* in = context.input(0).data<T>();
      const T* scale = context.input(1).data<T>();
      const T* bias = context.input(2).data<T>();
      ParallelFor(dims.outer * dims.size, dims.inner, [&](int64_t begin, int64_t end) {
        for (int64_t plane = begin; plane < end; ++plane) {
          NormalizePlane(in + plane * dims.inner, dims.inner, scale[plane % dims.size],
                         bias[plane % dims.size], epsilon, y->data<T>() + plane * dims.inner);
        }
      });
      return absl::OkStatus();
    });
  });
}

}  // namespace

void RegisterLocalNorms() {
  RegisterOp({.name = "LRN",
              .attributes = {{"alpha", 1e-4F}, {"beta", 0.75F}, {"bias", 1.0F}, {"size", 0}},
              .required_attributes = {"size"},
              .prepare = PrepareLrn,
              .cut = CutBySamples,
              .band = BandOfFirstInput});
  RegisterOp({.name = "InstanceNormalization",
              .inputs = {3},
              .attributes = {{"epsilon", 1e-5F}},
              .forwards = {{0, 0}},
              .prepare = PrepareInstanceNormalization,
              .cut = CutBySamples});
}

}  // namespace aliquot::ops
