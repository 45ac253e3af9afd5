// Between floats and integer codes: QuantizeLinear, DequantizeLinear, DynamicQuantizeLinear, and
// _QuantizedAdd, which does both around a sum.
#include <algorithm>
#include <cmath>

#include "kernels/simd.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/quantized/codes.h"
#include "ops/rewrite/lowering.h"
#include "ops/tensor/arguments.h"

namespace aliquot::ops {
namespace {

bool IsCode(DType dtype) {
  return IsByte(dtype) || dtype == DType::kInt16 || dtype == DType::kUint16;
}

// Which elements of a tensor share a scale and a zero point.
class Granularity {
 public:
  static absl::StatusOr<Granularity> Of(const PrepareContext& node) {
    const Shape& x = node.input(0).shape;
    const Shape& scale = node.input(1).shape;
    if (node.has_input(2) && node.input(2).shape.elements() != scale.elements()) {
      return Invalid("the scale is ", node.input(1), ", but the zero point ", node.input(2));
    }
    ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32, 1, 2));
    if (scale.elements() == 1) return Granularity({{1, x.elements()}, 0}, 0);
    ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                             NormalizeAxis(node.attribute<int64_t>("axis"), x.rank()));
    const int64_t block = std::min(node.attribute<int64_t>("block_size"), kMaxTensorBytes);
    Shape expected = block > 0 ? x : Shape{x[axis]};
    if (block > 0) expected[axis] = CeilDiv(x[axis], block);
    if (scale != expected) return Invalid("the scale has the shape ", scale, ", not ", expected);
    return Granularity({x, axis}, std::max<int64_t>(block, 0));
  }

  // Calls `use(first, count, scale, zero)` on runs that make up input 0.
  void ForEachRun(const KernelContext& context,
                  absl::FunctionRef<void(int64_t, int64_t, float, float)> use) const {
    const int64_t inner = dims_.inner;
    ParallelFor(context.input(0).elements(), 1, [&](int64_t at, int64_t end) {
      while (at < end) {
        const int64_t along = at / inner % dims_.size;
        int64_t index = along;
        int64_t count = inner - at % inner;
        if (block_ > 0) {
          const int64_t outer = at / inner / dims_.size;
          index = (outer * CeilDiv(dims_.size, block_) + along / block_) * inner + at % inner;
          count = inner > 1 ? 1 : std::min(block_ - along % block_, dims_.size - along);
        }
        count = std::min(count, end - at);
        use(at, count, ParameterAt(context.input(1), index), ParameterAt(context.input(2), index));
        at += count;
      }
    });
  }

 private:
  Granularity(AroundAxis dims, int64_t block) : dims_(dims), block_(block) {}

  AroundAxis dims_;
  int64_t block_;  // 0 for a scale at each index of the axis.
};

absl::StatusOr<Kernel> PrepareQuantize(PrepareContext& node) {
  if (node.input(0).dtype != DType::kFloat32) return UnsupportedType(node.input(0).dtype);
  DType dtype = node.has_input(2) ? node.input(2).dtype : DType::kUint8;
  if (const int64_t asked = node.attribute<int64_t>("output_dtype"); asked != 0) {
    ALIQUOT_ASSIGN_OR_RETURN(dtype, DTypeFromNumber(asked));
    ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, 2));
  }
  if (!IsCode(dtype)) return UnsupportedType(dtype);
  if (node.attribute<int64_t>("precision") > static_cast<int64_t>(DType::kFloat32)) {
    return Unsupported("'precision' must be float32");
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Granularity granularity, Granularity::Of(node));
  node.SetOutput(0, dtype, node.input(0).shape);
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    granularity.ForEachRun(context, [&](int64_t first, int64_t count, float scale, float zero) {
      narrow::Quantize(context.input(0).data<float>() + first, scale, zero, false, dtype,
                       y->raw() + first * SizeOf(dtype), count);
    });
    return absl::OkStatus();
  });
}

absl::StatusOr<Kernel> PrepareDequantize(PrepareContext& node) {
  const DType dtype = node.input(0).dtype;
  if (!IsCode(dtype) && dtype != DType::kInt32) return UnsupportedType(dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, 2));
  if (node.attribute<int64_t>("output_dtype") > static_cast<int64_t>(DType::kFloat32)) {
    return Unsupported("'output_dtype' must be float32, float16 or bfloat16");
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Granularity granularity, Granularity::Of(node));
  node.SetOutput(0, DType::kFloat32, node.input(0).shape);
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    granularity.ForEachRun(context, [&](int64_t first, int64_t count, float scale, float zero) {
      narrow::Widen(CodesOf(context.input(0)) + first, zero, scale, y->data<float>() + first,
                    count);
    });
    return absl::OkStatus();
  });
}

absl::Status QuantizeDynamically(KernelContext& context) {
  for (int i = 0; i < 3; ++i) ALIQUOT_RETURN_IF_ERROR(context.AllocateOutput(i).status());
  const std::span<const float> x = context.input(0).values<float>();
  const Coding coding = CodingOf(x);
  *context.output(1).data<float>() = coding.scale;
  *context.output(2).data<uint8_t>() = static_cast<uint8_t>(coding.zero);
  std::byte* y = context.output(0).raw();
  ParallelFor(std::ssize(x), 1, [&](int64_t begin, int64_t end) {
    narrow::Quantize(&x[begin], coding.scale, coding.zero, false, DType::kUint8, y + begin,
                     end - begin);
  });
  return absl::OkStatus();
}

absl::StatusOr<Kernel> PrepareDynamicQuantize(PrepareContext& node) {
  if (node.input(0).dtype != DType::kFloat32) return UnsupportedType(node.input(0).dtype);
  node.SetOutput(0, DType::kUint8, node.input(0).shape);
  node.SetOutput(1, DType::kFloat32, {});
  node.SetOutput(2, DType::kUint8, {});
  return Kernel(QuantizeDynamically);
}

// The inputs are a, b, and then the scale and the zero point of a, of b and of the sum.
absl::StatusOr<Kernel> PrepareQuantizedAdd(PrepareContext& node) {
  const DType dtype = node.input(7).dtype;
  for (int i = 0; i < 8; ++i) {
    const TensorType& type = node.input(i);
    if (i >= 2 && type.shape.elements() != 1) return Invalid("input ", i, " is no scalar");
    const bool is_scale = i >= 2 && i % 2 == 0;
    if (is_scale ? type.dtype != DType::kFloat32 : !IsByte(type.dtype)) {
      return UnsupportedType(type.dtype);
    }
  }
  const Shape& a = node.input(0).shape;
  const Shape& b = node.input(1).shape;
  ALIQUOT_ASSIGN_OR_RETURN(const Shape shape, BroadcastShapes(a, b));
  node.SetOutput(0, dtype, shape);
  const Walk walk(shape, std::array{BroadcastStrides(a, shape), BroadcastStrides(b, shape)});
  const bool rectify = node.attribute<int64_t>("rectify") != 0;
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    float terms[8];
    for (int i = 2; i < 8; ++i) terms[i] = ParameterAt(context.input(i));
    ParallelFor(walk.elements(), 1, [&](int64_t begin, int64_t end) {
      constexpr int64_t kBatch = 1024;
      alignas(kAlignment) float wide[2][kBatch];
      std::byte* y = output->raw() + begin;
      walk.ForEachRun(begin, end, [&](const Walk::Offsets& at, int64_t length) {
        for (int64_t done = 0; done < length; done += kBatch) {
          const int64_t count = std::min(kBatch, length - done);
          for (const int i : {0, 1}) {
            const int64_t step = walk.steps()[i];
            narrow::Widen(CodesOf(context.input(i)) + (at[i] + done * step), terms[2 * i + 3],
                          terms[2 * i + 2], wide[i], step != 0 ? count : 1);
          }
          simd::Combine(Arithmetic::kAdd, wide[0], walk.steps()[0], wide[1], walk.steps()[1],
                        wide[0], count);
          narrow::Quantize(wide[0], terms[6], terms[7], rectify, dtype, y + done, count);
        }
        y += length;
      });
    });
    return absl::OkStatus();
  });
}

bool CutPerTensor(CutContext& at) { return at.input(1).elements() == 1 && at.CutInput(0, at.axis); }

bool BandPerTensor(BandContext& at) { return at.input(1).elements() == 1 && BandOfFirstInput(at); }

}  // namespace

Coding CodingOf(std::span<const float> values) {
  float low = 0;
  float high = 0;
  narrow::ExtendRange(values.data(), std::ssize(values), low, high);
  const float scale = high > low ? (high - low) / 255 : 1;
  const float shift = -low / scale;
  return {scale, shift > 0 ? std::nearbyint(std::min(shift, 255.0f)) : 0};
}

// `saturate` concerns 8-bit floats alone, which are refused.
void RegisterQuantization() {
  RegisterOp(
      {.name = "QuantizeLinear",
       .inputs = {2, 3},
       .attributes =
           {{"axis", 1}, {"block_size", 0}, {"output_dtype", 0}, {"precision", 0}, {"saturate", 1}},
       .prepare = PrepareQuantize,
       .cut = CutPerTensor,
       .band = BandPerTensor});
  RegisterOp({.name = "DequantizeLinear",
              .inputs = {2, 3},
              .attributes = {{"axis", 1}, {"block_size", 0}, {"output_dtype", 0}},
              .prepare = PrepareDequantize,
              .cut = CutPerTensor,
              .band = BandPerTensor});
  RegisterOp({.name = "DynamicQuantizeLinear", .outputs = {3}, .prepare = PrepareDynamicQuantize});
  RegisterOp({.name = "_QuantizedAdd",
              .inputs = {8},
              .attributes = {{"rectify", 0}},
              .forwards = {{0, 0}, {1, 0}},
              .prepare = PrepareQuantizedAdd,
              .cut = CutCoefficientWise,
              .band = BandCoefficientWise});
}

}  // namespace aliquot::ops
