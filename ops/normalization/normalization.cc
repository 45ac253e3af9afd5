// Softmax, LayerNormalization and BatchNormalization, each of which can work in place.
#include <algorithm>
#include <cmath>

#include "kernels/simd.h"
#include "ops/elementwise/activation.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {
namespace {

// The kernel that forwards or allocates output 0, and calls `run(context, x, y, item)` on each
// item.
template <typename T, typename Run>
Kernel ForEachItem(int64_t items, int64_t cost, Run run) {
  return [=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    const T* x = context.input(0).data<T>();
    T* y = output->data<T>();
    ParallelFor(items, cost, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) run(context, x, y, item);
    });
    return absl::OkStatus();
  };
}

// `width` softmaxes side by side, each over `count` elements that lie `stride` apart.
constexpr int64_t kSoftmaxWidth = 128;
template <typename T>
void SoftmaxColumns(const T* x, T* y, int64_t count, int64_t stride, int64_t width,
                    bool logarithm) {
  std::array<T, kSoftmaxWidth> top, powers, factor;
  std::array<double, kSoftmaxWidth> sum = {};
  std::copy_n(x, width, top.begin());
  for (int64_t at = 0; at < count * stride; at += stride) {
    for (int64_t i = 0; i < width; ++i) top[i] = std::max(top[i], x[at + i]);
  }
  for (int64_t at = 0; at < count * stride; at += stride) {
    for (int64_t i = 0; i < width; ++i) y[at + i] = x[at + i] - top[i];
    if constexpr (std::is_same_v<T, float>) {
      simd::Activate({Function::kExp}, y + at, powers.data(), width);
    } else {
      std::transform(y + at, y + at + width, powers.begin(), [](T each) { return std::exp(each); });
    }
    for (int64_t i = 0; i < width; ++i) sum[i] += powers[i];
    if (!logarithm) std::copy_n(powers.begin(), width, y + at);
  }
  for (int64_t i = 0; i < width; ++i) {
    factor[i] = static_cast<T>(logarithm ? std::log(sum[i]) : 1 / sum[i]);
  }
  for (int64_t at = 0; at < count * stride; at += stride) {
    for (int64_t i = 0; i < width; ++i)
      y[at + i] = logarithm ? y[at + i] - factor[i] : y[at + i] * factor[i];
  }
}

absl::StatusOr<Kernel> PrepareSoftmax(PrepareContext& node, bool logarithm) {
  const auto& [dtype, shape, layout] = node.input(0);
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), shape.rank()));
  node.SetOutput(0, dtype, shape);
  const int64_t outer = shape.elements(0, axis);
  const int64_t count = shape[axis];
  const int64_t inner = shape.elements(axis + 1, shape.rank());
  if (dtype == DType::kFloat32 && inner == 1) {
    return ForEachItem<float>(outer, 4 * count, [=](auto&, const float* x, float* y, int64_t row) {
      simd::Softmax(x + row * count, y + row * count, count, logarithm);
    });
  }
  const int64_t strips = CeilDiv(inner, kSoftmaxWidth);
  return Dispatch(Reals(), dtype, [&]<typename T>(T) {
    return ForEachItem<T>(outer * strips, count * kSoftmaxWidth,
                          [=](auto&, const T* x, T* y, int64_t strip) {
                            const int64_t column = strip % strips * kSoftmaxWidth;
                            const int64_t at = strip / strips * count * inner + column;
                            SoftmaxColumns(x + at, y + at, count, inner,
                                           std::min(kSoftmaxWidth, inner - column), logarithm);
                          });
  });
}

// One row of any real type, with a scale and a shift that `walk` broadcasts.
template <typename T>
simd::Moments NormalizeRow(const KernelContext& context, const Walk& walk, const T* x, T* y,
                           int64_t begin, int64_t count, float epsilon) {
  double mean = 0;
  double squares = 0;
  for (const T value : std::span(x + begin, count)) mean += value;
  mean /= static_cast<double>(count);
  for (const T value : std::span(x + begin, count)) squares += (value - mean) * (value - mean);
  const double inverse = 1 / std::sqrt(squares / static_cast<double>(count) + epsilon);
  const T* scale = context.input(1).data<T>();
  const T* shift = context.input(2) ? context.input(2).data<T>() : nullptr;
  walk.ForEachRun(begin, begin + count, [&](const Walk::Offsets& at, int64_t length) {
    for (int64_t i = 0; i < length; ++i, ++begin) {
      y[begin] = static_cast<T>((x[begin] - mean) * inverse * scale[at[0] + i * walk.steps()[0]] +
                                (shift != nullptr ? shift[at[1] + i * walk.steps()[1]] : 0));
    }
  });
  return {static_cast<float>(mean), static_cast<float>(inverse)};
}

absl::StatusOr<Kernel> PrepareLayerNormalization(PrepareContext& node) {
  const DType dtype = node.input(0).dtype;
  const Shape& shape = node.input(0).shape;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  if (node.attribute<int64_t>("stash_type") != static_cast<int64_t>(DType::kFloat32)) {
    return Unsupported("'stash_type' must be float32");
  }
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), shape.rank()));
  const int64_t count = shape.elements(axis, shape.rank());
  std::array<Strides, 2> strides;
  bool same_for_each_row = true;
  for (const int i : {1, 2}) {
    const Shape& part = node.input(node.has_input(i) ? i : 1).shape;
    if (BroadcastShapes(shape, part).value_or(Shape{-1}) != shape) {
      return Invalid("input ", i, " has the shape ", part, ", which does not broadcast to ", shape);
    }
    strides[i - 1] = BroadcastStrides(part, shape);
    const int first = std::max(part.rank() - (shape.rank() - axis), 0);
    same_for_each_row &= part.elements() == count && part.elements(first, part.rank()) == count;
  }
  node.SetOutput(0, dtype, shape);
  Shape reduced = shape;
  std::fill(reduced.begin() + axis, reduced.end(), 1);
  const bool has_moments = node.has_output(1) || node.has_output(2);
  for (int i = 1; has_moments && i <= 2; ++i) node.SetOutput(i, DType::kFloat32, reduced);

  const float epsilon = node.attribute<float>("epsilon");
  const Walk walk(shape, strides);
  return Dispatch(Reals(), dtype, [&]<typename T>(T) -> Kernel {
    const auto normalize = [=](KernelContext& context, const T* x, T* y, int64_t row) {
      if constexpr (std::is_same_v<T, float>) {
        if (same_for_each_row) {
          return simd::Normalize(x + row * count, context.input(1).data<T>(),
                                 context.input(2).data<T>(), epsilon, y + row * count, count);
        }
      }
      return NormalizeRow(context, walk, x, y, row * count, count, epsilon);
    };
    const Kernel rows = ForEachItem<T>(
        reduced.elements(), 2 * count, [=](KernelContext& context, const T* x, T* y, int64_t row) {
          const simd::Moments moments = normalize(context, x, y, row);
          if (!has_moments) return;
          context.output(1).data<float>()[row] = moments.mean;
          context.output(2).data<float>()[row] = moments.inverse_deviation;
        });
    return [=](KernelContext& context) {
      for (int i = 1; has_moments && i <= 2; ++i) {
        ALIQUOT_RETURN_IF_ERROR(context.AllocateOutput(i).status());
      }
      return rows(context);
    };
  });
}

// x * scale + shift, with a scale and a shift for each channel, and then an activation.
absl::StatusOr<Kernel> PrepareAffine(PrepareContext& node) {
  const auto& [dtype, shape, layout] = node.input(0);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  if (shape.empty()) return Invalid("the input is a scalar");
  // The parameters of a blocked image are blocked too.
  const bool blocked =
      shape.rank() == 5 && node.input(1).shape.rank() == 5 && shape.back() == BlockSize();
  const int lanes = blocked ? static_cast<int>(shape.back()) : 1;
  const int64_t channels = shape.rank() > 1 ? shape[1] : 1;
  for (const int i : {1, 2}) {
    if (node.input(i).shape.elements() != channels * lanes) {
      return Invalid("the input ", shape, " has ", channels * lanes,
                     " channels, but a parameter has the shape ", node.input(i).shape);
    }
  }
  node.SetOutput(0, dtype, shape);
  const int64_t size = shape.elements(2, shape.rank());
  const Activation activation = FusedActivation(node);
  return Dispatch(Reals(), dtype, [&, planes = shape[0] * channels]<typename T>(T) {
    return ForEachItem<T>(
        planes, size, [=](KernelContext& context, const T* x, T* y, int64_t plane) {
          const T* scale = context.input(1).data<T>() + plane % channels * lanes;
          const T* shift = context.input(2).data<T>() + plane % channels * lanes;
          if constexpr (std::is_same_v<T, float>) {
            simd::Affine(x + plane * size, scale, shift, lanes, activation, y + plane * size, size);
          } else {
            for (int64_t i = plane * size; i < (plane + 1) * size; ++i)
              y[i] = x[i] * *scale + *shift;
          }
        });
  });
}

bool CutAffine(CutContext& at) {
  return at.output().rank() > 1 && CutByPlanes(at) &&
         (at.axis == 0 || (CutLeadingAxis(at, 1) && CutLeadingAxis(at, 2)));
}

}  // namespace

// With constant parameters, all but the last node is folded at load.
void LowerBatchNormalization(Rewriter& at) {
  Node& node = at.node();
  if (node.op != "BatchNormalization") return;
  if (node.inputs.size() != 5 || std::ranges::count(node.inputs, kNoValue) > 0) {
    return at.Fail(Invalid("it needs 5 inputs"));
  }
  while (node.outputs.size() > 1 && node.outputs.back() == kNoValue) node.outputs.pop_back();
  if (at.Take<int64_t>("training_mode", 0) != 0 || node.outputs.size() > 1) {
    return at.Fail(Unsupported("'training_mode' and its outputs are not supported"));
  }
  at.Take("momentum", 0.0f);  // It has no effect outside training.
  const ValueId variance = at.input(4);
  const ValueId epsilon = at.AddScalar(at.Take("epsilon", 1e-5f), variance);
  const ValueId scale =
      at.Add("Div", {at.input(1), at.Add("Sqrt", {at.Add("Add", {variance, epsilon})})});
  const ValueId shift = at.Add("Sub", {at.input(2), at.Add("Mul", {at.input(3), scale})});
  at.Finish("_Affine", {at.input(0), scale, shift}, node.attributes);
}

// Before opset 13 a Softmax is read as one of a matrix, which is needless along the last axis.
void UnflattenSoftmax(Rewriter& at) {
  if (at.node().op != "Reshape") return;
  const Node* softmax = at.SoleProducer(at.input(0), "Softmax");
  const Node* flatten = softmax != nullptr ? at.Producer(softmax->inputs[0], "Flatten") : nullptr;
  if (flatten == nullptr || softmax->attributes.Get<int64_t>("axis") != -1) return;
  const ValueId x = flatten->inputs[0];
  if (flatten->attributes.Get<int64_t>("axis") == at.rank(x) - 1 &&
      at.HaveSameType(x, at.node().outputs[0])) {
    at.Finish("Softmax", {x}, softmax->attributes);
  }
}

void RegisterNormalizations() {
  for (const bool logarithm : {false, true}) {
    RegisterOp({.name = logarithm ? "LogSoftmax" : "Softmax",
                .attributes = {{"axis", -1}},
                .forwards = {{0, 0}},
                .prepare = [=](PrepareContext& node) { return PrepareSoftmax(node, logarithm); },
                .cut = CutBeforeAxis,
                .band = BandUnlessAlongRows});
  }
  RegisterOp({.name = "LayerNormalization",
              .inputs = {2, 3},
              .outputs = {1, 3},
              .attributes = {{"axis", -1}, {"epsilon", 1e-5f}, {"stash_type", 1}},
              .forwards = {{0, 0}},
              .prepare = PrepareLayerNormalization,
              .cut = [](CutContext& at) { return CutBeforeAxis(at) && CutCoefficientWise(at); }});
  RegisterOp({.name = "_Affine",
              .inputs = {3},
              .attributes = WithActivationAttributes({}),
              .forwards = {{0, 0}},
              .prepare = PrepareAffine,
              .cut = CutAffine,
              .band = BandOfFirstInput});
}

}  // namespace aliquot::ops
