#include "ops/prepare/bands.h"

#include "ops/prepare/support.h"

namespace aliquot::internal {

RowRange BandContext::Needs(size_t input, RowRange rows) const {
  if (uses[input] == Use::kSameRows) return rows;
  const auto divide = [&](int64_t row) { return row / factor - (row % factor < 0 ? 1 : 0); };
  return {divide(rows.begin * stride - before), divide((rows.end - 1) * stride + after) + 1};
}

RowRange BandContext::InWholeGrains(RowRange rows) const {
  const auto floor = [&](int64_t row) {
    return row - ((row + grain_shift) % grain + grain) % grain;
  };
  return {floor(rows.begin), floor(rows.end + grain - 1)};
}

}  // namespace aliquot::internal

namespace aliquot::ops {
namespace {

using RowUse = BandContext::Use;
constexpr int kRows = BandContext::kRowAxis;

Ints SpatialSize(const BandContext& at, size_t axes) {
  const auto first = at.input(0).begin() + (at.has_channels_last ? 1 : kRows);
  return {first, first + axes};
}

}  // namespace

bool BandCoefficientWise(BandContext& at) {
  for (size_t i = 0; i < at.uses.size(); ++i) {
    if (!at.has_input(i)) continue;
    const int own = kRows - at.output().rank() + at.input(i).rank();
    if (own < 0 || at.input(i)[own] == 1) continue;
    if (own != kRows) return false;
    at.uses[i] = RowUse::kSameRows;
  }
  return true;
}

bool BandOfFirstInput(BandContext& at) {
  at.uses[0] = RowUse::kSameRows;
  return true;
}

bool BandOfAllInputs(BandContext& at) {
  std::ranges::fill(at.uses, RowUse::kSameRows);
  return true;
}

bool BandUnlessAlongRows(BandContext& at) {
  return *NormalizeAxis(at.node.attributes.Get<int64_t>("axis"), at.output().rank()) != kRows &&
         BandOfAllInputs(at);
}

bool BandUpsampled(BandContext& at) {
  at.uses[0] = RowUse::kWindow;
  at.factor = at.output()[kRows] / at.input(0)[kRows];
  at.makes_more = true;
  return at.factor * at.input(0)[kRows] == at.output()[kRows];
}

bool BandSlidingWindow(BandContext& at, const Ints& kernel) {
  const Attributes& attributes = at.node.attributes;
  const size_t axes = std::max(kernel.size(), attributes.Get<Ints>("kernel_shape").size());
  const Window window = *SlidingWindow(attributes, SpatialSize(at, axes), kernel);
  const size_t axis = at.has_channels_last ? 1 : 0;  // Of the window.
  if (axis >= axes) return false;
  at.uses[0] = RowUse::kWindow;
  at.stride = window.strides[axis];
  at.before = window.pads_before[axis];
  at.after = (window.kernel[axis] - 1) * window.dilations[axis] - at.before;
  // Only a band at an edge of the image is padded there.
  at.fit = [window, axis](Graph&, Node& node, RowRange needs, RowRange given) {
    Ints pads = window.pads_before;
    pads.insert(pads.end(), window.pads_after.begin(), window.pads_after.end());
    pads[axis] = given.begin - needs.begin;
    pads[window.pads_before.size() + axis] = needs.end - given.end;
    node.attributes.Set("pads", std::move(pads));
    node.attributes.Set("auto_pad", "NOTSET");
  };
  // Each row needs some of the input, and what `ceil_mode` adds must not be counted as padding.
  const int64_t rows = at.input(0)[kRows];
  const RowRange last = at.Needs(0, {window.output[axis] - 1, window.output[axis]});
  return at.after >= 0 && last.begin < rows &&
         (attributes.Get<int64_t>("count_include_pad") == 0 ||
          last.end <= rows + window.pads_after[axis]);
}

bool BandTransposedWindow(BandContext& at, const Ints& kernel) {
  const Window window =
      *TransposedWindow(at.node.attributes, SpatialSize(at, kernel.size()), kernel);
  const int64_t reach = (window.kernel[0] - 1) * window.dilations[0] + 1;
  const int64_t pad = window.pads_before[0];
  at.uses[0] = RowUse::kWindow;
  at.factor = window.strides[0];
  at.makes_more = true;
  // The rows that contribute, and enough others for the band to lie within what the node makes. At
  // an edge, that must be a row at least.
  at.before = std::max<int64_t>(reach - pad - at.factor, 0);
  at.after = std::max(pad, at.factor - (reach - pad - window.pads_after[0]));
  return at.node.attributes.Get<Ints>("output_shape").empty() && pad >= 0 &&
         at.Needs(0, {window.output[0] - 1, window.output[0]}).begin < at.input(0)[kRows];
}

}  // namespace aliquot::ops
