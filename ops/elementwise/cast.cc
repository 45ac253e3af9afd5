// Cast and CastLike. Every value passes through a type that holds it exactly.
#include <algorithm>
#include <cmath>

#include <Eigen/Core>

#include "ops/elementwise/elementwise.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/quantized/codes.h"
#include "runtime/graph/missing_ops.h"

namespace aliquot::ops {
namespace {

template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, uint64_t>, uint64_t,
                                std::conditional_t<std::is_integral_v<T>, int64_t, double>>;

// A real that is out of an integer's range saturates, and NaN becomes zero.
template <typename To, typename From>
To Convert(From value) {
  if constexpr (std::is_class_v<From> || std::is_class_v<To>) {
    return static_cast<To>(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                       !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return std::isnan(value) ? 0 : static_cast<To>(value);
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number.
  }
}

using Converter = void (*)(const void* from, void* to, int64_t count);

template <typename To, typename From>
void ConvertAll(const void* from, void* to, int64_t count) {
  const auto* values = static_cast<const From*>(from);
  std::transform(values, values + count, static_cast<To*>(to), Convert<To, From>);
}

template <typename Make>
auto WithType(DType dtype, const Make& make) -> absl::StatusOr<decltype(make(0.0f))> {
  if (dtype == DType::kFloat16) return make(Eigen::half());
  if (dtype == DType::kBfloat16) return make(Eigen::bfloat16());
  using Builtin = Types<float, double, bool, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t,
                        int64_t, uint64_t>;
  return Dispatch(Builtin(), dtype, make);
}

template <typename From>
absl::StatusOr<Converter> Narrowing(DType to) {
  return WithType(to, []<typename To>(To) -> Converter { return ConvertAll<To, From>; });
}

absl::StatusOr<Kernel> PrepareCastTo(PrepareContext& node, DType to) {
  const DType from = node.input(0).dtype;
  if (from == to) {
    node.SetOutput(0, to, node.input(0).shape);
    node.SetView(0, 0);
    return Kernel();
  }
  if (to == DType::kFloat32 && (IsHalf(from) || IsByte(from))) {
    const auto widen = [from](const ElementRun& run) {
      narrow::Widen({from, run.inputs[0]}, 0, 1, reinterpret_cast<float*>(run.output), run.count);
    };
    return PrepareElementwise(node, 1, {to, widen});
  }
  ALIQUOT_ASSIGN_OR_RETURN(const auto stages, WithType(from, []<typename T>(T) {
                             return std::pair<Converter, decltype(&Narrowing<double>)>(
                                 ConvertAll<Wide<T>, T>, Narrowing<Wide<T>>);
                           }));
  ALIQUOT_ASSIGN_OR_RETURN(const Converter narrow, stages.second(to));
  const auto run_both = [=, widen = stages.first](const ElementRun& run) {
    constexpr int64_t kBatch = 256;
    alignas(double) std::byte wide[kBatch * sizeof(double)];
    for (int64_t at = 0; at < run.count; at += kBatch) {
      const int64_t count = std::min(kBatch, run.count - at);
      widen(run.inputs[0] + at * SizeOf(from), wide, count);
      narrow(wide, run.output + at * SizeOf(to), count);
    }
  };
  return PrepareElementwise(node, 1, {to, run_both});
}

absl::StatusOr<Kernel> PrepareCast(PrepareContext& node) {
  const int64_t to = node.attribute<int64_t>("to");
  if (to < 0 || to > UINT8_MAX || SizeOf(static_cast<DType>(to)) == 0) {
    return Unsupported("the element type ", internal::OnnxTypeName(to), " is not supported");
  }
  return PrepareCastTo(node, static_cast<DType>(to));
}

// A constant scalar that has the right type already stays a constant, whatever `like` is.
absl::StatusOr<Kernel> PrepareCastLike(PrepareContext& node) {
  const DType to = node.input(1).dtype;
  if (to != DType::kFloat32 || node.input(0).dtype != to || !node.input(0).shape.empty()) {
    return PrepareCastTo(node, to);
  }
  const absl::StatusOr<const Tensor*> known = node.RequireValue(0);
  if (!known.ok()) return PrepareCastTo(node, to);
  ALIQUOT_ASSIGN_OR_RETURN(Tensor scalar,
                           Tensor::FromValues<float>({}, {*(*known)->data<float>()}));
  node.SetConstantOutput(0, std::move(scalar));
  return Kernel();
}

}  // namespace

// `saturate` and `round_mode` concern 8-bit floats alone, which are refused.
void RegisterCasts() {
  RegisterOp({.name = "Cast",
              .attributes = {{"to", 0}, {"saturate", 1}, {"round_mode", "up"}},
              .required_attributes = {"to"},
              .views = Views::kRelabels,
              .prepare = PrepareCast,
              .cut = CutCoefficientWise,
              .band = BandOfFirstInput});
  RegisterOp({.name = "CastLike",
              .inputs = {2},
              .attributes = {{"saturate", 1}, {"round_mode", "up"}},
              .views = Views::kRelabels,
              .prepare = PrepareCastLike});
}

}  // namespace aliquot::ops
