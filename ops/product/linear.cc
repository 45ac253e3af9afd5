#include "ops/product/linear.h"

#include <algorithm>

#include "kernels/product/product.h"
#include "ops/elementwise/activation.h"
#include "ops/prepare/epilogue.h"
#include "ops/prepare/support.h"
#include "ops/quantized/codes.h"
#include "runtime/execute/step.h"

namespace aliquot::ops {
namespace {

constexpr int kCodesInput = 1, kScalesInput = 4, kZerosInput = 5;

// Without its pointers.
absl::StatusOr<narrow::Panels> PanelsOf(const PrepareContext& node, int64_t k, int64_t n) {
  const auto& [dtype, shape, layout] = node.input(kCodesInput);
  narrow::Panels panels{.nibbles = node.attribute<int64_t>("nibbles") != 0,
                        .block = node.attribute<int64_t>("block"),
                        .zero = node.attribute<float>("zero"),
                        .allows_16_bits = node.attribute<int64_t>("allows_16_bits") != 0};
  const auto is_floats = [](DType type) { return type == DType::kFloat32 || IsHalf(type); };
  if (panels.nibbles ? dtype != DType::kUint8 : !is_floats(dtype) && !IsByte(dtype)) {
    return UnsupportedType(dtype);
  }
  absl::Status unpacked = Invalid("the weights are not packed in panels");
  const int64_t count = CeilDiv(n, kPanelWidth), width = kPanelWidth * (panels.nibbles ? 4 : 1);
  if (shape.rank() != 3 || shape[0] != count || shape[2] != width) return unpacked;
  panels.rows = shape[1] * (panels.nibbles ? narrow::kNibblesInWord : 1);
  if (panels.rows < k || (IsByte(dtype) && (panels.block < 1 || panels.block > kMaxTensorBytes)))
    return unpacked;
  if (IsByte(dtype)) panels.blocks = CeilDiv(k, panels.block);
  for (const int input : {kScalesInput, kZerosInput}) {
    if (!node.has_input(input)) continue;
    const TensorType& terms = node.input(input);
    if (!is_floats(terms.dtype) && !IsByte(terms.dtype)) return UnsupportedType(terms.dtype);
    if (terms.shape != Shape{count, panels.blocks, kPanelWidth}) return unpacked;
  }
  return panels;
}

// The panels from `first` on, which a window of weights is then holding. Gives their number.
int64_t AdmitPanels(KernelContext& context, int64_t first) {
  const int64_t all = context.input(kCodesInput).shape()[0];
  internal::WeightWindow* const window = internal::Step::WindowOf(context);
  if (window == nullptr) return all;
  const auto panel_bytes = [&](int input) { return context.input(input).bytes() / all; };
  const size_t bytes =
      panel_bytes(kCodesInput) + panel_bytes(kScalesInput) + panel_bytes(kZerosInput);
  const int64_t count =
      std::clamp<int64_t>(static_cast<int64_t>(window->part_bytes() / bytes), 1, all - first);
  for (const int input : {kCodesInput, kScalesInput, kZerosInput}) {
    if (!context.input(input)) continue;
    window->Fetch(
        {context.input(input).raw() + first * panel_bytes(input), count * panel_bytes(input)});
  }
  return count;
}

absl::StatusOr<Kernel> PrepareLinear(PrepareContext& node) {
  const int64_t k = node.attribute<int64_t>("inputs");
  const int64_t n = node.attribute<int64_t>("outputs");
  Shape shape = node.input(0).shape;
  if (shape.empty() || shape.back() != k || std::min(k, n) < 1 || n > kMaxTensorBytes) {
    return Invalid("cannot multiply ", shape, " by ", Shape{k, n});
  }
  ALIQUOT_ASSIGN_OR_RETURN(const narrow::Panels form, PanelsOf(node, k, n));
  const MatrixProduct whole{.m = shape.elements() / k,
                            .k = k,
                            .a = {k},
                            .y = {n},
                            .accumulates = node.has_input(kResidualInput),
                            .activation = FusedActivation(node)};
  shape.back() = n;
  ALIQUOT_RETURN_IF_ERROR(SetOutputWithEpilogue(node, shape, n));
  return [=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(float* const y, OutputWithResidual(context));
    narrow::Panels panels = form;
    panels.codes = CodesOf(context.input(kCodesInput));
    panels.scales = CodesOf(context.input(kScalesInput));
    panels.zeros = CodesOf(context.input(kZerosInput));
    const float* const bias = context.input(kBiasInput).data<float>();
    MatrixProduct part = whole;
    for (int64_t column = 0; column < n; column += part.n) {
      part.n = std::min(AdmitPanels(context, column / kPanelWidth) * kPanelWidth, n - column);
      MultiplyMatrices(part, context.input(0).data<float>(), panels.From(column / kPanelWidth),
                       bias != nullptr ? bias + column : nullptr, y + column);
    }
    return absl::OkStatus();
  };
}

bool CutLinear(CutContext& at) {
  at.weighted_rows = at.output().elements() / at.output().back();
  return at.axis < at.output().rank() - 1 && at.CutInput(0, at.axis) &&
         at.CutInput(kResidualInput, at.axis);
}

}  // namespace

ValueId ToPanels(Expansion& to, ValueId matrix, int64_t rows, int64_t columns, bool transposed,
                 int64_t unit) {
  return to.at().Once(matrix, {kPanelWidth, rows, columns, transposed, unit}, [&] {
    const int64_t panels = CeilDiv(columns, kPanelWidth);
    const int64_t spare = panels * kPanelWidth - columns;
    ValueId value = transposed ? to.Reshape(matrix, {columns, rows * unit})
                               : to.Reshape(matrix, {rows, columns * unit});
    if (spare > 0) {
      value = to.Op(
          "Pad", {value, to.List({0, 0, transposed ? spare : 0, transposed ? 0 : spare * unit})});
    }
    value = transposed
                ? to.Transpose(to.Reshape(value, {panels, kPanelWidth, rows, unit}), {0, 2, 1, 3})
                : to.Transpose(to.Reshape(value, {rows, panels, kPanelWidth * unit}), {1, 0, 2});
    return to.Reshape(value, {panels, rows, kPanelWidth * unit});
  });
}

ValueId AddLinear(Expansion& to, ValueId x, const PackedMatrix& weights) {
  std::vector<ValueId> inputs = {x,        weights.codes,  kNoValue,
                                 kNoValue, weights.scales, weights.zeros};
  while (inputs.back() == kNoValue) inputs.pop_back();
  return to.at().Add("_Linear", std::move(inputs),
                     {{"inputs", weights.depth},
                      {"outputs", weights.columns},
                      {"block", weights.block},
                      {"nibbles", int64_t{weights.nibbles}},
                      {"zero", weights.zero},
                      {"allows_16_bits", int64_t{weights.allows_16_bits}}});
}

void RegisterLinear() {
  RegisterOp({.name = "_Linear",
              .inputs = {2, 6},
              .attributes = WithActivationAttributes({{"inputs", 0},
                                                      {"outputs", 0},
                                                      {"block", 0},
                                                      {"nibbles", 0},
                                                      {"zero", 0.0f},
                                                      {"allows_16_bits", 0}}),
              .forwards = {{kResidualInput, 0}},
              .prepare = PrepareLinear,
              .cut = CutLinear,
              .parted_inputs = {kCodesInput, kScalesInput, kZerosInput}});
}

}  // namespace aliquot::ops
