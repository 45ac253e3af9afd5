// Concat, Split and Slice. Where each part is one run of bytes they only say so, and the runtime
// makes joins and views. Otherwise they copy.
#include "ops/tensor/slicing.h"

#include <algorithm>
#include <numeric>

#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {
namespace {

// An input or output, and where it starts in the whole.
struct Part {
  int index;
  size_t offset;
  StridedCopy copy;
};

absl::StatusOr<Kernel> PrepareConcat(PrepareContext& node) {
  const DType dtype = node.input(0).dtype;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  Shape shape = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), shape.rank()));
  const size_t step_bytes = shape.elements(axis + 1, shape.rank()) * SizeOf(dtype);
  std::vector<size_t> offsets;
  shape[axis] = 0;
  for (int i = 0; i < node.num_inputs(); ++i) {
    Shape part = node.input(i).shape;
    const int64_t size = part.rank() == shape.rank() ? std::exchange(part[axis], shape[axis]) : 0;
    if (part != shape) {
      return Invalid("cannot join ", node.input(0).shape, " and ", node.input(i).shape,
                     " along axis ", axis);
    }
    offsets.push_back(shape[axis] * step_bytes);
    shape[axis] += size;
    ALIQUOT_RETURN_IF_ERROR(ByteSize(dtype, shape).status());
  }
  node.SetOutput(0, dtype, shape);
  std::vector<Part> parts;
  bool contiguous = true;
  for (int i = 0; i < node.num_inputs() && shape.elements(0, axis) > 1; ++i) {
    const Shape& part = node.input(i).shape;
    if (part.elements() == 0) continue;
    parts.push_back({i, offsets[i], {dtype, part, DenseStrides(part), DenseStrides(shape)}});
    contiguous = contiguous && parts.back().copy.is_contiguous();
  }
  if (contiguous) {
    node.SetJoin(std::move(offsets));
    return Kernel();
  }
  return [parts = std::move(parts)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * whole, context.AllocateOutput(0));
    for (const Part& part : parts) {
      part.copy(context.input(part.index).raw(), whole->raw() + part.offset);
    }
    context.RecordCopy(whole->bytes(), Reason::kNotContiguous);
    return absl::OkStatus();
  };
}

// States the output `index` as a box of input 0, and adds it to `copied` unless it is a view.
void TakeBox(PrepareContext& node, int index, const std::vector<AxisRange>& ranges,
             std::vector<Part>& copied) {
  const TensorType& whole = node.input(0);
  Strides strides = DenseStrides(whole.shape);
  Shape shape;
  size_t offset = 0;
  for (size_t axis = 0; axis < ranges.size(); ++axis) {
    shape.push_back(ranges[axis].count);
    offset += ranges[axis].first * strides[axis] * SizeOf(whole.dtype);
    strides[axis] *= ranges[axis].step;
  }
  node.SetOutput(index, whole.dtype, shape);
  StridedCopy copy(whole.dtype, shape, strides);
  if (copy.is_contiguous()) {
    node.SetView(index, 0, offset);
  } else {
    copied.push_back({index, offset, std::move(copy)});
  }
}

Kernel CopyOut(std::vector<Part> parts) {
  if (parts.empty()) return {};
  return [parts = std::move(parts)](KernelContext& context) -> absl::Status {
    size_t bytes = 0;
    for (const Part& part : parts) {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(part.index));
      part.copy(context.input(0).raw() + part.offset, output->raw());
      bytes += output->bytes();
    }
    context.RecordCopy(bytes, Reason::kNotContiguous);
    return absl::OkStatus();
  };
}

std::vector<AxisRange> Everything(const Shape& shape) {
  std::vector<AxisRange> ranges;
  for (const int64_t dim : shape) ranges.push_back({.count = dim});
  return ranges;
}

absl::StatusOr<Kernel> PrepareSplit(PrepareContext& node) {
  const Shape& shape = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), shape.rank()));
  ALIQUOT_ASSIGN_OR_RETURN(Ints sizes, RequireInts(node, 1));
  const int count = node.num_outputs();
  const int64_t declared = node.attribute<int64_t>("num_outputs");
  if (declared != 0 && declared != count) {
    return Invalid("'num_outputs' is ", declared, ", but it has ", count, " outputs");
  }
  if (sizes.empty()) {
    const int64_t size = CeilDiv(shape[axis], count);
    for (int i = 0; i < count; ++i) {
      sizes.push_back(std::clamp<int64_t>(shape[axis] - i * size, 0, size));
    }
  }
  const auto misfit = [&] {
    return Invalid("the sizes ", Shape(sizes.begin(), sizes.end()), " do not split axis ", axis,
                   " of ", shape, " into ", count);
  };
  if (std::ssize(sizes) != count) return misfit();
  std::vector<AxisRange> ranges = Everything(shape);
  std::vector<Part> copied;
  for (int i = 0; i < count; ++i) {
    if (sizes[i] < 0 || sizes[i] > shape[axis] - ranges[axis].first) return misfit();
    ranges[axis].count = sizes[i];
    if (node.has_output(i)) TakeBox(node, i, ranges, copied);
    ranges[axis].first += sizes[i];
  }
  if (ranges[axis].first != shape[axis]) return misfit();
  return CopyOut(std::move(copied));
}

absl::StatusOr<Kernel> PrepareSlice(PrepareContext& node) {
  Ints lists[4];
  for (int i = 0; i < 4; ++i) {
    ALIQUOT_ASSIGN_OR_RETURN(lists[i], RequireInts(node, i + 1));
  }
  ALIQUOT_ASSIGN_OR_RETURN(
      const std::vector<AxisRange> ranges,
      SliceRanges(node.input(0).shape, lists[0], lists[1], lists[2], lists[3]));
  std::vector<Part> copied;
  TakeBox(node, 0, ranges, copied);
  return CopyOut(std::move(copied));
}

bool CutSlice(CutContext& at) {
  const AxisRange range = (*SliceRanges(at.input(0), InputInts(at, 1), InputInts(at, 2),
                                        InputInts(at, 3), InputInts(at, 4)))[at.axis];
  return range.step == 1 && range.count == at.input(0)[at.axis] && at.CutInput(0, at.axis);
}

bool BandSlice(BandContext& at) {
  const auto list = [&](size_t input) {
    return *ConstantInts(at.graph, at.has_input(input) ? at.node.inputs[input] : kNoValue);
  };
  const AxisRange rows =
      (*SliceRanges(at.input(0), list(1), list(2), list(3), list(4)))[BandContext::kRowAxis];
  return rows.step == 1 && rows.count == at.input(0)[BandContext::kRowAxis] && BandOfFirstInput(at);
}

}  // namespace

void RegisterSlicing() {
  RegisterOp({.name = "Concat",
              .inputs = {1, kUnbounded},
              .attributes = {{"axis", 0}},
              .required_attributes = {"axis"},
              .views = Views::kJoins,
              .prepare = PrepareConcat,
              .cut = [](CutContext& at) { return CutBeforeAxis(at) && CutAllInputs(at); },
              .band = BandUnlessAlongRows});
  RegisterOp({.name = "Split",
              .inputs = {1, 2},
              .outputs = {1, kUnbounded},
              .attributes = {{"axis", 0}, {"num_outputs", 0}},
              .views = Views::kSlices,
              .prepare = PrepareSplit,
              .cut = CutBeforeAxis});
  RegisterOp({.name = "Slice",
              .inputs = {3, 5},
              .views = Views::kSlices,
              .prepare = PrepareSlice,
              .cut = CutSlice,
              .band = BandSlice});
}

absl::StatusOr<std::vector<AxisRange>> SliceRanges(const Shape& shape, const Ints& starts,
                                                   const Ints& ends, Ints axes, const Ints& steps) {
  if (axes.empty()) {
    axes.resize(starts.size());
    std::iota(axes.begin(), axes.end(), 0);
  }
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      (!steps.empty() && steps.size() != starts.size())) {
    return Invalid("starts, ends, axes and steps differ in length");
  }
  ALIQUOT_ASSIGN_OR_RETURN(axes, NormalizeAxes(std::move(axes), shape.rank()));
  std::vector<AxisRange> ranges = Everything(shape);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t size = shape[axes[i]];
    if (!steps.empty() && steps[i] == 0) return Invalid("a step is zero");
    if (size == 0) continue;
    const int64_t step = steps.empty() ? 1 : std::clamp(steps[i], -size, size);
    const auto clamp = [&](int64_t at, int64_t least) {
      return std::clamp(at < 0 ? at + size : at, least, step > 0 ? size : size - 1);
    };
    const int64_t first = clamp(starts[i], 0);
    const int64_t span = (clamp(ends[i], step > 0 ? 0 : -1) - first) * (step > 0 ? 1 : -1);
    ranges[axes[i]] = {first, span > 0 ? CeilDiv(span, std::abs(step)) : 0, step};
  }
  return ranges;
}

}  // namespace aliquot::ops
