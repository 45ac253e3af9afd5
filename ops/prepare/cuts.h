// The rules for OpDef::cut that several ops share, and the parts from which others make theirs.
#pragma once

#include "aliquot/runtime/kernel.h"

namespace aliquot::ops {

inline constexpr int kWhole = CutContext::kWhole;

// The first axis that is longer than 1; kWhole if there is none.
int LeadingAxis(const Shape& shape);

// The node has been prepared, so these are valid, and the integers constant.
int AxisAttribute(const CutContext& at);
Ints InputInts(const CutContext& at, size_t input);

// As CutContext::CutInput.
bool CutAllInputs(CutContext& at);
bool CutLeadingAxis(CutContext& at, size_t input);
bool CutUnlessBroadcast(CutContext& at, size_t input);

bool CutCoefficientWise(CutContext& at);
bool CutBySamples(CutContext& at);
bool CutByPlanes(CutContext& at);    // Samples, or else channels.
bool CutBeforeAxis(CutContext& at);  // Before the attribute "axis".
bool CutBeforeAxes(CutContext& at, const Ints& axes);

}  // namespace aliquot::ops
