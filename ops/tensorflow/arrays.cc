// TensorFlow's ops that pick, fill and rearrange elements.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include <absl/hash/hash.h>

#include "ops/tensorflow/checks.h"

namespace aliquot::ops {
namespace {

absl::StatusOr<Kernel> PrepareNoOp(PrepareContext& node) {
  node.SetOutput(0, DType::kFloat32, {0});  // What control edges name.
  return Kernel();
}

absl::StatusOr<Kernel> PrepareZerosLike(PrepareContext& node) {
  node.SetOutput(0, node.input(0).dtype, node.input(0).shape);
  return Kernel([](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * zeros, context.ForwardInputOrAllocateOutput(0));
    std::memset(zeros->raw(), 0, zeros->bytes());
    return absl::OkStatus();
  });
}

// The condition is a scalar, picks rows, or has the shape of the operands.
absl::StatusOr<Kernel> PrepareSelect(PrepareContext& node) {
  const TensorType& type = node.input(1);
  const Shape& picks = node.input(0).shape;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kBool, 0, 1));
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, type.dtype, 1));
  ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 2, type.shape));
  const bool picks_rows = picks.rank() == 1 && !type.shape.empty() && picks[0] == type.shape[0];
  if (!picks.empty() && !picks_rows) ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 0, type.shape));
  node.SetOutput(0, type.dtype, type.shape);
  return Dispatch(NumbersAndBool(), type.dtype, []<typename T>(T) {
    return Kernel([](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
      const std::span<const bool> condition = context.input(0).values<bool>();
      const std::array from = {context.input(2).data<T>(), context.input(1).data<T>()};
      const int64_t run = output->elements() / std::ssize(condition);
      T* to = output->data<T>();
      for (int64_t row = 0; row < std::ssize(condition); ++row) {
        const T* chosen = from[condition[row] ? 1 : 0];
        for (int64_t i = row * run; i < (row + 1) * run; ++i) to[i] = chosen[i];
      }
      return absl::OkStatus();
    });
  });
}

absl::StatusOr<Kernel> PrepareMatrixSetDiag(PrepareContext& node) {
  const TensorType& type = node.input(0);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, type.dtype));
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 0, {2, kUnbounded}));
  const int64_t rows = type.shape.end()[-2];
  const int64_t columns = type.shape.back();
  const int64_t length = std::min(rows, columns);
  Shape diagonals(type.shape.begin(), type.shape.end() - 1);
  diagonals.back() = length;
  ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 1, diagonals));
  node.SetOutput(0, type.dtype, type.shape);
  return Kernel([=, size = SizeOf(type.dtype)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    const Tensor& diagonal = context.input(1);
    if (output->raw() != context.input(0).raw()) {
      std::memcpy(output->raw(), context.input(0).raw(), output->bytes());
    }
    for (int64_t i = 0, count = diagonal.elements(); i < count; ++i) {
      const int64_t at = i / length * rows * columns + i % length * (columns + 1);
      std::memcpy(output->raw() + at * size, diagonal.raw() + i * size, size);
    }
    return absl::OkStatus();
  });
}

// The distinct values move to the front, never past the one being read, so they can replace the
// input. The scratch is a hash table of their places.
template <typename T, typename Index>
absl::Status Unique(KernelContext& context) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * distinct, context.ForwardInputOrAllocateOutput(0));
  ALIQUOT_ASSIGN_OR_RETURN(Tensor * places, context.AllocateOutput(1));
  const std::span table(reinterpret_cast<Index*>(context.scratch().data()),
                        context.scratch().size() / sizeof(Index));
  std::ranges::fill(table, -1);
  T* found = distinct->data<T>();
  Index* place = places->data<Index>();
  Index count = 0;
  for (const T value : context.input(0).values<T>()) {
    Index unlisted = -1;  // A NaN equals nothing, so it stays out of the table.
    Index* entry = &unlisted;
    for (size_t slot = absl::Hash<T>()(value); !std::isnan(value); ++slot) {
      entry = &table[slot & (table.size() - 1)];
      if (*entry < 0 || found[*entry] == value) break;
    }
    if (*entry < 0) found[*entry = count++] = value;
    *place++ = *entry;
  }
  return context.ShrinkOutput(0, {count});
}

absl::StatusOr<Kernel> PrepareUnique(PrepareContext& node) {
  const TensorType& type = node.input(0);
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 0, {1}));
  const int64_t index_type = node.attribute<int64_t>("out_idx");
  if (!std::in_range<uint8_t>(index_type)) return Invalid("out_idx is not a type");
  return Dispatch(
      Integers(), static_cast<DType>(index_type),
      [&]<typename Index>(Index) -> absl::StatusOr<Kernel> {
        if (!std::in_range<Index>(type.shape[0]))
          return Invalid("out_idx cannot index ", type.shape);
        node.SetBoundedOutput(0, type.dtype, type.shape);
        node.SetOutput(1, DTypeOf<Index>(), type.shape);
        node.SetScratchBytes(std::bit_ceil<size_t>(type.shape[0] * 3 / 2 + 1) * sizeof(Index));
        return Dispatch(NumbersAndBool(), type.dtype,
                        []<typename T>(T) { return Kernel(Unique<T, Index>); });
      });
}

// Turning the hue keeps a pixel's least and greatest value. Hues count in sixths of the circle.
template <typename T>
void TurnHue(const T* from, T turn, T* to) {
  const T red = from[0];
  const T green = from[1];
  const T blue = from[2];
  const T top = std::max({red, green, blue});
  const T range = top - std::min({red, green, blue});
  const T hue = range == 0     ? 0
                : top == red   ? (green - blue) / range
                : top == green ? 2 + (blue - red) / range
                               : 4 + (red - green) / range;
  for (int channel = 0; channel < 3; ++channel) {
    const T angle = hue + turn - 2 * channel;
    const T distance = std::abs(angle - 6 * std::floor(angle / 6 + T(0.5)));
    to[channel] = top - range * std::clamp<T>(distance - 1, 0, 1);
  }
}

absl::StatusOr<Kernel> PrepareAdjustHue(PrepareContext& node) {
  const TensorType& type = node.input(0);
  ALIQUOT_RETURN_IF_ERROR(CheckRank(node, 0, {3, kUnbounded}));
  if (type.shape.back() != 3) return Invalid("the images ", type.shape, " need 3 channels");
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32));
  ALIQUOT_RETURN_IF_ERROR(CheckShape(node, 1, {}));
  node.SetOutput(0, type.dtype, type.shape);
  return Kernel([](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    const float turn = 6 * *context.input(1).data<float>();
    const auto* from = context.input(0).data<float>();
    auto* to = output->data<float>();
    ParallelFor(output->elements() / 3, 16, [&](int64_t begin, int64_t end) {
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        TurnHue(from + 3 * pixel, turn, to + 3 * pixel);
      }
    });
    return absl::OkStatus();
  });
}

// The sizes for ONNX's Split: equal ones, or those given, of which one may be -1 for the rest.
absl::StatusOr<Kernel> PrepareSplitSizes(PrepareContext& node) {
  const Shape& shape = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), shape.rank()));
  const int64_t count = node.attribute<int64_t>("count");
  ALIQUOT_ASSIGN_OR_RETURN(Ints sizes, RequireInts(node, 1));
  if (!node.has_input(1)) {
    if (count < 1 || shape[axis] % count != 0) {
      return Invalid("axis ", axis, " of ", shape, " does not split evenly into ", count);
    }
    sizes.assign(count, shape[axis] / count);
  } else if (std::ssize(sizes) != count) {
    return Invalid("it has ", sizes.size(), " sizes for ", count, " outputs");
  } else if (const auto open = std::ranges::find(sizes, -1); open != sizes.end()) {
    int64_t rest = shape[axis];
    for (const int64_t size : sizes) rest -= std::clamp<int64_t>(size, 0, rest);
    *open = rest;
  }
  node.SetConstantOutput(0, IntsTensor(sizes));
  return Kernel();
}

}  // namespace

void RegisterArrays() {
  RegisterOp({.name = "NoOp", .inputs = {0}, .prepare = PrepareNoOp});
  RegisterOp({.name = "ZerosLike", .forwards = {{0, 0}}, .prepare = PrepareZerosLike});
  RegisterOp(
      {.name = "Select", .inputs = {3}, .forwards = {{1, 0}, {2, 0}}, .prepare = PrepareSelect});
  RegisterOp({.name = "MatrixSetDiag",
              .inputs = {2},
              .forwards = {{0, 0}},
              .prepare = PrepareMatrixSetDiag});
  // ONNX's Unique sorts, and has other outputs.
  RegisterOp({.name = "UniqueInOrder",
              .outputs = {2},
              .attributes = {{"out_idx", static_cast<int64_t>(DType::kInt32)}},
              .forwards = {{0, 0}},
              .prepare = PrepareUnique});
  RegisterOp(
      {.name = "AdjustHue", .inputs = {2}, .forwards = {{0, 0}}, .prepare = PrepareAdjustHue});
  RegisterOp({.name = "_SplitSizes",
              .inputs = {1, 2},
              .attributes = {{"axis", 0}, {"count", 1}},
              .prepare = PrepareSplitSizes});
}

}  // namespace aliquot::ops
