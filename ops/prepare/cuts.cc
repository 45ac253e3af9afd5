#include "ops/prepare/cuts.h"

#include <algorithm>

#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {

int LeadingAxis(const Shape& shape) {
  const auto longer = std::ranges::find_if(shape, [](int64_t dim) { return dim > 1; });
  return longer == shape.end() ? kWhole : static_cast<int>(longer - shape.begin());
}

int AxisAttribute(const CutContext& at) {
  return *NormalizeAxis(at.node.attributes.Get<int64_t>("axis"), at.input(0).rank());
}

Ints InputInts(const CutContext& at, size_t input) {
  return *ConstantInts(at.graph, at.has_input(input) ? at.node.inputs[input] : kNoValue);
}

bool CutAllInputs(CutContext& at) {
  for (size_t i = 0; i < at.node.inputs.size(); ++i) at.CutInput(i, at.axis);
  return true;
}

bool CutLeadingAxis(CutContext& at, size_t input) {
  return !at.has_input(input) || at.CutInput(input, LeadingAxis(at.input(input)));
}

bool CutUnlessBroadcast(CutContext& at, size_t input) {
  if (!at.has_input(input)) return true;
  const int own = at.axis - at.output().rank() + at.input(input).rank();
  return own < 0 || at.input(input)[own] == 1 || at.CutInput(input, own);
}

bool CutCoefficientWise(CutContext& at) {
  for (size_t i = 0; i < at.node.inputs.size(); ++i) CutUnlessBroadcast(at, i);
  return true;
}

bool CutBySamples(CutContext& at) { return at.axis == 0 && at.CutInput(0, 0); }

bool CutByPlanes(CutContext& at) {
  return at.axis <= 1 && at.node.outputs.size() == 1 && at.CutInput(0, at.axis);
}

bool CutBeforeAxis(CutContext& at) {
  return at.axis < AxisAttribute(at) && at.CutInput(0, at.axis);
}

bool CutBeforeAxes(CutContext& at, const Ints& axes) {
  const Ints normalized = *NormalizeAxes(axes, at.input(0).rank());
  return !axes.empty() && std::ranges::min(normalized) > at.axis && at.CutInput(0, at.axis);
}

}  // namespace aliquot::ops
