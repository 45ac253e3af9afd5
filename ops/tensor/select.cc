// Ops that find or place single elements: NonZero, TopK and ScatterElements.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/tensor/arguments.h"
#include "ops/tensor/combine.h"

namespace aliquot::ops {
namespace {

// Moves `at` to the next position in `shape`.
void StepThrough(const Shape& shape, Shape& at) {
  for (int axis = shape.rank() - 1; axis >= 0 && ++at[axis] == shape[axis]; --axis) at[axis] = 0;
}

template <typename T>
bool IsNonZero(const std::byte* element) {
  return *reinterpret_cast<const T*>(element) != 0;
}

absl::StatusOr<Kernel> PrepareNonZero(PrepareContext& node) {
  using Test = bool (*)(const std::byte*);
  using Tested = Types<bool, float, double, int32_t, int64_t, uint8_t>;
  ALIQUOT_ASSIGN_OR_RETURN(
      const Test is_set,
      Dispatch(Tested(), node.input(0).dtype, []<typename T>(T) -> Test { return IsNonZero<T>; }));
  const Shape& shape = node.input(0).shape;
  node.SetBoundedOutput(0, DType::kInt64, {std::max(shape.rank(), 1), shape.elements()});
  return Kernel([=, width = SizeOf(node.input(0).dtype)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const std::byte* const first = context.input(0).raw();
    const std::byte* const end = first + context.input(0).bytes();
    int64_t count = 0;
    for (const std::byte* x = first; x != end; x += width) count += is_set(x) ? 1 : 0;
    const int rows = std::max(shape.rank(), 1);  // A scalar counts as a vector of one.
    int64_t* column = y->data<int64_t>();
    Shape at(rows);
    for (const std::byte* x = first; x != end; x += width, StepThrough(shape, at)) {
      if (!is_set(x)) continue;
      for (int axis = 0; axis < rows; ++axis) column[axis * count] = at[axis];
      ++column;
    }
    return context.ShrinkOutput(0, {rows, count});
  });
}

// A number whose order is that of the element, with NaN above all others.
template <typename T>
uint64_t RankOf(const std::byte* element) {
  constexpr uint64_t kSign = uint64_t{1} << 63;
  const T value = *reinterpret_cast<const T*>(element);
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) return UINT64_MAX;
    const auto bits = std::bit_cast<uint64_t>(value + 0.0);
    return (bits & kSign) != 0 ? ~bits : bits | kSign;
  } else {
    return static_cast<uint64_t>(value) ^ (std::is_signed_v<T> ? kSign : 0);
  }
}

absl::StatusOr<Kernel> PrepareTopK(PrepareContext& node) {
  const TensorType& x = node.input(0);
  using Rank = uint64_t (*)(const std::byte*);
  using Ranked = Types<float, double, int32_t, int64_t, uint64_t, int8_t, uint8_t, int16_t>;
  ALIQUOT_ASSIGN_OR_RETURN(const Rank rank, Dispatch(Ranked(), x.dtype, []<typename T>(T) -> Rank {
                             return RankOf<T>;
                           }));
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), x.shape.rank()));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints given, RequireInts(node, 1));
  const AroundAxis dims(x.shape, axis);
  const int64_t k =
      node.has_input(1) ? (given.size() == 1 ? given[0] : -1) : node.attribute<int64_t>("k");
  if (k < 0 || k > dims.size) return Invalid("k must be one number from 0 to ", dims.size);
  Shape shape = x.shape;
  shape[axis] = k;
  node.SetOutput(0, x.dtype, shape);
  node.SetOutput(1, DType::kInt64, shape);
  using Entry = std::pair<uint64_t, int64_t>;  // Of equal elements, the first comes first.
  node.SetScratchBytes(k * sizeof(Entry));
  const uint64_t flip = node.attribute<int64_t>("largest") != 0 ? UINT64_MAX : 0;
  return Kernel([=, width = SizeOf(x.dtype)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * values, context.AllocateOutput(0));
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * indices, context.AllocateOutput(1));
    auto* best = reinterpret_cast<Entry*>(context.scratch().data());  // A heap, worst on top.
    for (int64_t line = 0; line < dims.outer * dims.inner; ++line) {
      const auto at = [&](int64_t size, int64_t i) {
        return (line / dims.inner * size + i) * dims.inner + line % dims.inner;
      };
      const std::byte* first = context.input(0).raw() + at(dims.size, 0) * width;
      for (int64_t i = 0; i < dims.size; ++i) {
        const Entry entry = {rank(first + i * dims.inner * width) ^ flip, i};
        if (i >= k && entry >= best[0]) continue;
        if (i >= k) std::pop_heap(best, best + k);
        best[std::min(i, k - 1)] = entry;
        std::push_heap(best, best + std::min(i + 1, k));
      }
      std::sort_heap(best, best + k);
      for (int64_t i = 0; i < k; ++i) {
        indices->data<int64_t>()[at(k, i)] = best[i].second;
        std::memcpy(values->raw() + at(k, i) * width, first + best[i].second * dims.inner * width,
                    width);
      }
    }
    return absl::OkStatus();
  });
}

using MergeOne = void (*)(const std::byte* update, std::byte* out);

template <typename T, typename Combine>
void MergeElement(const std::byte* update, std::byte* out) {
  T& value = *reinterpret_cast<T*>(out);
  value = Combine()(value, *reinterpret_cast<const T*>(update));
}

absl::StatusOr<Kernel> PrepareScatterElements(PrepareContext& node) {
  const TensorType& x = node.input(0);
  const auto& [index_type, shape, layout] = node.input(1);
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), x.shape.rank()));
  ALIQUOT_ASSIGN_OR_RETURN(const int reduction,
                           Choice<int>(node, "reduction", {"none", "add", "mul", "max", "min"}));
  if (index_type != DType::kInt64 && index_type != DType::kInt32) {
    return Invalid("the indices must be int32 or int64, not ", index_type);
  }
  bool fits = shape.rank() == x.shape.rank() && node.input(2).dtype == x.dtype &&
              node.input(2).shape == shape;
  for (int a = 0; fits && a < shape.rank(); ++a) fits = a == axis || shape[a] <= x.shape[a];
  if (!fits)
    return Invalid("indices of ", shape, " and updates of ", node.input(2), " do not fit ", x);
  MergeOne merge = nullptr;
  if (reduction != 0) {
    ALIQUOT_ASSIGN_OR_RETURN(
        merge, Dispatch(Numbers(), x.dtype, [&]<typename T>(T) {
          constexpr MergeOne kMerges[] = {
              MergeElement<T, combine::Add<T>>, MergeElement<T, combine::Multiply<T>>,
              MergeElement<T, combine::Max<T>>, MergeElement<T, combine::Min<T>>};
          return kMerges[reduction - 1];
        }));
  }
  node.SetOutput(0, x.dtype, x.shape);
  return Kernel([=, strides = DenseStrides(x.shape),
                 width = SizeOf(x.dtype)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
    if (y->raw() != context.input(0).raw())
      std::memcpy(y->raw(), context.input(0).raw(), y->bytes());
    const Tensor& indices = context.input(1);
    const int64_t size = y->shape()[axis];
    Shape at(strides.size());
    for (int64_t i = 0, count = indices.elements(); i < count;
         ++i, StepThrough(indices.shape(), at)) {
      const int64_t index = indices.dtype() == DType::kInt64 ? indices.data<int64_t>()[i]
                                                             : indices.data<int32_t>()[i];
      if (index < -size || index >= size) {
        return Invalid("the index ", index, " is out of range for axis ", axis, " of ", y->shape());
      }
      int64_t position = ((index < 0 ? index + size : index) - at[axis]) * strides[axis];
      for (int a = 0; a < at.rank(); ++a) position += at[a] * strides[a];
      const std::byte* update = context.input(2).raw() + i * width;
      if (merge != nullptr) {
        merge(update, y->raw() + position * width);
      } else {
        std::memcpy(y->raw() + position * width, update, width);
      }
    }
    return absl::OkStatus();
  });
}

}  // namespace

// TopK's `k` is an attribute before opset 10. Its output is sorted whether or not that is asked.
void RegisterSelection() {
  RegisterOp({.name = "NonZero", .prepare = PrepareNonZero});
  RegisterOp({.name = "TopK",
              .inputs = {1, 2},
              .outputs = {2},
              .attributes = {{"axis", -1}, {"k", -1}, {"largest", 1}, {"sorted", 1}},
              .prepare = PrepareTopK});
  RegisterOp({.name = "ScatterElements",
              .inputs = {3},
              .attributes = {{"axis", 0}, {"reduction", "none"}},
              .forwards = {{0, 0}},
              .prepare = PrepareScatterElements});
}

}  // namespace aliquot::ops
