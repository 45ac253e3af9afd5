// _PanelProduct: floats by weights of 16, 8 or 4 bits, which are widened in scratch, a part of a
// panel at a time, or in registers where there are only a row or two.
#include <algorithm>

#include "kernels/product/tile.h"
#include "ops/prepare/support.h"
#include "ops/quantized/codes.h"
#include "ops/quantized/products.h"

namespace aliquot::ops {
namespace {

using narrow::kPanelColumns;

constexpr int64_t kMaxBandRows = 192;
constexpr int64_t kWidenedRows = 256;  // Of a panel, at a time.
constexpr int64_t kMaxDirectRows = 2;  // Up to here, widening for each row costs less than storing.

// `band` has the rows and the output. `scratch` holds kWidenedRows rows of a panel.
void MultiplyBand(const narrow::Panel& panel, simd::PanelProduct band, float* scratch) {
  if (band.rows <= kMaxDirectRows) {
    for (int64_t row = 0; row < band.rows; ++row) {
      narrow::MultiplyRow(panel, band.a + row * band.a_stride, scratch);
      std::copy_n(scratch, band.columns, band.y + row * band.y_stride);
    }
    return;
  }
  band.b = scratch;
  band.b_stride = kPanelColumns;
  for (int64_t first = 0; first < panel.depth; first += kWidenedRows) {
    band.depth = std::min(kWidenedRows, panel.depth - first);
    band.adds = first > 0;
    narrow::WidenRows(panel, first, first + band.depth, scratch);
    simd::MultiplyPanel(band);
    band.a += band.depth;
  }
}

// The inputs are x, and then the codes, scales and zeros, each in panels.
absl::StatusOr<Kernel> PreparePanelProduct(PrepareContext& node) {
  const int64_t k = node.attribute<int64_t>("inputs");
  const int64_t n = node.attribute<int64_t>("outputs");
  const narrow::Panel form = {.nibbles = node.attribute<int64_t>("nibbles") != 0,
                              .depth = k,
                              .block = node.attribute<int64_t>("block"),
                              .zero = node.attribute<float>("zero")};
  Shape shape = node.input(0).shape;
  if (node.input(0).dtype != DType::kFloat32) return UnsupportedType(node.input(0).dtype);
  if (shape.empty() || shape.back() != k || std::min({k, n, form.block}) < 1 ||
      std::max(n, form.block) > kMaxTensorBytes || (form.nibbles && form.block % 2 != 0)) {
    return Invalid("cannot multiply ", shape, " by ", Shape{k, n});
  }
  const int64_t panels = CeilDiv(n, kPanelColumns);
  for (int i = 1; i <= 3; ++i) {
    if (!node.has_input(i)) continue;
    const auto& [dtype, part, layout] = node.input(i);
    const int64_t rows = CeilDiv(k, i > 1 ? form.block : form.nibbles ? 2 : 1);
    if (part.rank() != 3 || part[0] != panels || part[1] < rows || part[2] != kPanelColumns) {
      return Invalid("input ", i, " is not packed in panels");
    }
    const bool readable = IsHalf(dtype) || IsByte(dtype) || (i > 1 && dtype == DType::kFloat32);
    if (!readable || (i == 1 && form.nibbles && dtype != DType::kUint8)) {
      return UnsupportedType(dtype);
    }
  }
  const int64_t m = shape.elements() / k;
  shape.back() = n;
  node.SetOutput(0, DType::kFloat32, shape);
  if (m == 0) return Kernel();

  const int64_t bands = CeilDiv(m, kMaxBandRows);
  const int64_t band_rows = CeilDiv(m, bands);
  const int64_t tasks = bands * panels;
  const int64_t workers = std::min<int64_t>(node.threads(), tasks);
  const int64_t scratch_floats = std::min(k, kWidenedRows) * kPanelColumns;
  node.SetScratchBytes(workers * scratch_floats * sizeof(float));
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const auto part = [&](int input, int64_t panel) {
      const Tensor& all = context.input(input);
      return all ? CodesOf(all) + panel * all.shape()[1] * kPanelColumns : narrow::Codes();
    };
    ParallelFor(workers, m * k * panels, [&](int64_t begin, int64_t end) {
      float* scratch = reinterpret_cast<float*>(context.scratch().data()) + begin * scratch_floats;
      for (int64_t task = tasks * begin / workers; task < tasks * end / workers; ++task) {
        const int64_t row = task / panels * band_rows;
        const int64_t column = task % panels * kPanelColumns;
        narrow::Panel panel = form;
        panel.codes = part(1, task % panels);
        panel.scales = part(2, task % panels);
        panel.zeros = part(3, task % panels);
        simd::PanelProduct band;
        band.rows = std::min(band_rows, m - row);
        band.columns = std::min(kPanelColumns, n - column);
        band.a = context.input(0).data<float>() + row * k;
        band.a_stride = k;
        band.y = y->data<float>() + row * n + column;
        band.y_stride = n;
        MultiplyBand(panel, band, scratch);
      }
    });
    return absl::OkStatus();
  });
}

bool CutPanelProduct(CutContext& at) {
  at.weighted_rows = at.output().elements() / at.output().back();
  return at.axis < at.output().rank() - 1 && at.CutInput(0, at.axis);
}

}  // namespace

ValueId ToPanels(Expansion& to, ValueId matrix, int64_t rows, int64_t columns, bool transposed) {
  return to.at().Once(matrix, {kPanelColumns, rows, columns, transposed}, [&] {
    const int64_t panels = CeilDiv(columns, kPanelColumns);
    const int64_t spare = panels * kPanelColumns - columns;
    ValueId value =
        transposed ? to.Reshape(matrix, {columns, rows}) : to.Reshape(matrix, {rows, columns});
    if (spare > 0) {
      value =
          to.Op("Pad", {value, to.List({0, 0, transposed ? spare : 0, transposed ? 0 : spare})});
    }
    if (transposed)
      return to.Transpose(to.Reshape(value, {panels, kPanelColumns, rows}), {0, 2, 1});
    return to.Transpose(to.Reshape(value, {rows, panels, kPanelColumns}), {1, 0, 2});
  });
}

void RegisterPanelProduct() {
  RegisterOp(
      {.name = "_PanelProduct",
       .inputs = {2, 4},
       .attributes = {{"inputs", 0}, {"outputs", 0}, {"block", 0}, {"nibbles", 0}, {"zero", 0.0f}},
       .prepare = PreparePanelProduct,
       .cut = CutPanelProduct});
}

}  // namespace aliquot::ops
