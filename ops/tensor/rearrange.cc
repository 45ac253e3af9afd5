// Ops that repeat, reorder or blank out elements: Expand, Tile, DepthToSpace, SpaceToDepth, Trilu.
#include "ops/tensor/rearrange.h"

#include <algorithm>
#include <cstring>

#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/tensor/arguments.h"

namespace aliquot::ops {

absl::StatusOr<Kernel> PrepareCopy(PrepareContext& node, Shape shape, const Shape& walk,
                                   const Strides& strides) {
  const DType dtype = node.input(0).dtype;
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, shape));
  node.SetOutput(0, dtype, std::move(shape));
  if (bytes == 0) return Kernel([](KernelContext&) { return absl::OkStatus(); });
  const StridedCopy copy(dtype, walk, strides);
  if (copy.is_contiguous() && bytes == node.input(0).bytes()) {
    node.SetView(0, 0);
    return Kernel();
  }
  return Kernel([copy](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    copy(context.input(0).raw(), y->raw());
    return absl::OkStatus();
  });
}

namespace {

absl::StatusOr<int64_t> Times(int64_t size, int64_t factor) {
  int64_t product = 0;
  if (factor < 0) return Invalid("the factor ", factor, " is negative");
  if (!__builtin_mul_overflow(size, factor, &product)) return product;
  return Invalid(size, " times ", factor, " overflows the size of a tensor");
}

absl::StatusOr<Kernel> PrepareExpand(PrepareContext& node) {
  const Shape& from = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(const Ints dims, RequireInts(node, 1));
  ALIQUOT_ASSIGN_OR_RETURN(const Shape shape,
                           BroadcastShapes(from, Shape(dims.begin(), dims.end())));
  return PrepareCopy(node, shape, shape, BroadcastStrides(from, shape));
}

absl::StatusOr<Kernel> PrepareTile(PrepareContext& node) {
  const Shape& from = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(const Ints repeats, RequireInts(node, 1));
  if (repeats.size() != from.size()) {
    return Invalid("it has ", repeats.size(), " repeats for the shape ", from);
  }
  if (2 * from.rank() > kMaxRank) return Unsupported("the rank is above ", kMaxRank / 2);
  Shape shape;
  Shape walk;
  Strides strides;
  for (int axis = 0; axis < from.rank(); ++axis) {
    ALIQUOT_ASSIGN_OR_RETURN(shape.emplace_back(), Times(from[axis], repeats[axis]));
    walk.insert(walk.end(), {repeats[axis], from[axis]});
    strides.insert(strides.end(), {0, from.elements(axis + 1, from.rank())});
  }
  return PrepareCopy(node, std::move(shape), walk, strides);
}

// Sees the input as having the shape `split`, and writes its axes in the given order.
absl::StatusOr<Kernel> PreparePermutation(PrepareContext& node, Shape shape, const Shape& split,
                                          std::initializer_list<int> order) {
  ALIQUOT_RETURN_IF_ERROR(ByteSize(node.input(0).dtype, split).status());
  Shape walk;
  Strides strides;
  for (const int axis : order) {
    walk.push_back(split[axis]);
    strides.push_back(split.elements(axis + 1, split.rank()));
  }
  return PrepareCopy(node, std::move(shape), walk, strides);
}

absl::StatusOr<int64_t> ReadBlockSize(const PrepareContext& node) {
  constexpr int64_t kMaxBlockSize = 1 << 16;
  const int64_t block = node.attribute<int64_t>("blocksize");
  if (node.input(0).shape.rank() != 4) return Invalid("the input ", node.input(0), " is no image");
  if (block >= 1 && block <= kMaxBlockSize) return block;
  return Invalid("the blocksize ", block, " is not from 1 to ", kMaxBlockSize);
}

absl::StatusOr<Kernel> PrepareDepthToSpace(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t b, ReadBlockSize(node));
  ALIQUOT_ASSIGN_OR_RETURN(const bool depth_last, Choice<bool>(node, "mode", {"DCR", "CRD"}));
  const Shape& x = node.input(0).shape;
  if (x[1] % (b * b) != 0) return Invalid(x[1], " channels do not make blocks of ", b, " by ", b);
  const int64_t channels = x[1] / (b * b);
  const Shape shape = {x[0], channels, x[2] * b, x[3] * b};
  if (depth_last) {
    return PreparePermutation(node, shape, {x[0], channels, b, b, x[2], x[3]}, {0, 1, 4, 2, 5, 3});
  }
  return PreparePermutation(node, shape, {x[0], b, b, channels, x[2], x[3]}, {0, 3, 4, 1, 5, 2});
}

absl::StatusOr<Kernel> PrepareSpaceToDepth(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t b, ReadBlockSize(node));
  const Shape& x = node.input(0).shape;
  if (x[2] % b != 0 || x[3] % b != 0) {
    return Invalid("the image ", x, " does not divide into blocks of ", b, " by ", b);
  }
  ALIQUOT_ASSIGN_OR_RETURN(const int64_t channels, Times(x[1], b * b));
  ALIQUOT_ASSIGN_OR_RETURN(const bool depth_first, Choice<bool>(node, "mode", {"DCR", "CRD"}));
  const Shape shape = {x[0], channels, x[2] / b, x[3] / b};
  const Shape split = {x[0], x[1], x[2] / b, b, x[3] / b, b};
  if (depth_first) return PreparePermutation(node, shape, split, {0, 1, 3, 5, 2, 4});
  return PreparePermutation(node, shape, split, {0, 3, 5, 1, 2, 4});
}

// Zeroes what is not on or above (or below) the diagonal `k` of each matrix.
void KeepTriangle(Tensor& matrices, bool upper, int64_t k) {
  const int64_t rows = matrices.shape().end()[-2];
  const int64_t columns = matrices.shape().back();
  const size_t width = SizeOf(matrices.dtype());
  k = std::clamp(k, -rows - 1, columns + 1);
  for (int64_t row = 0, count = matrices.elements() / columns; row < count; ++row) {
    const int64_t edge = std::clamp<int64_t>(row % rows + k + (upper ? 0 : 1), 0, columns);
    std::memset(matrices.raw() + (row * columns + (upper ? 0 : edge)) * width, 0,
                (upper ? edge : columns - edge) * width);
  }
}

absl::StatusOr<Kernel> PrepareTrilu(PrepareContext& node) {
  const TensorType& x = node.input(0);
  if (x.shape.rank() < 2) return Invalid("the input ", x, " is no matrix");
  const bool has_k = node.has_input(1);
  if (has_k && (node.input(1).dtype != DType::kInt64 || node.input(1).shape.elements() != 1)) {
    return Invalid("k must be one int64, not ", node.input(1));
  }
  node.SetOutput(0, x.dtype, x.shape);
  const bool upper = node.attribute<int64_t>("upper") != 0;
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
    const std::byte* in = context.input(0).raw();
    if (y->raw() != in) std::memcpy(y->raw(), in, y->bytes());
    KeepTriangle(*y, upper, has_k ? *context.input(1).data<int64_t>() : 0);
    return absl::OkStatus();
  });
}

bool BandSpaceToDepth(BandContext& at) {
  at.uses[0] = BandContext::Use::kWindow;
  at.stride = at.node.attributes.Get<int64_t>("blocksize");
  at.after = at.stride - 1;
  return true;
}

}  // namespace

void RegisterRearrangements() {
  RegisterOp(
      {.name = "Expand", .inputs = {2}, .views = Views::kRelabels, .prepare = PrepareExpand});
  RegisterOp({.name = "Tile", .inputs = {2}, .views = Views::kRelabels, .prepare = PrepareTile});
  RegisterOp({.name = "DepthToSpace",
              .attributes = {{"blocksize", 0}, {"mode", "DCR"}},
              .required_attributes = {"blocksize"},
              .views = Views::kRelabels,
              .prepare = PrepareDepthToSpace,
              .cut = CutBySamples,
              .band = BandUpsampled});
  RegisterOp({.name = "SpaceToDepth",
              .attributes = {{"blocksize", 0}, {"mode", "DCR"}},
              .required_attributes = {"blocksize"},
              .views = Views::kRelabels,
              .prepare = PrepareSpaceToDepth,
              .cut = CutBySamples,
              .band = BandSpaceToDepth});
  RegisterOp({.name = "Trilu",
              .inputs = {1, 2},
              .attributes = {{"upper", 1}},
              .forwards = {{0, 0}},
              .prepare = PrepareTrilu});
}

}  // namespace aliquot::ops
