// Ops that read or write where another tensor says: the Gathers and ScatterND.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "ops/prepare/cuts.h"
#include "ops/prepare/support.h"
#include "ops/tensor/arguments.h"
#include "ops/tensor/chunks.h"
#include "ops/tensor/combine.h"
#include "runtime/execute/step.h"
#include "runtime/state/carried_state.h"

namespace aliquot::ops {
namespace {

absl::Status CheckIndices(const TensorType& indices) {
  if (indices.dtype == DType::kInt64 || indices.dtype == DType::kInt32) return absl::OkStatus();
  return Invalid("the indices must be int32 or int64, not ", indices.dtype);
}

// Input 1 holds tuples of indices into the axes [begin, end) of input 0. This turns the tuples from
// `first` on into row-major positions within those axes. Negative indices count from the end.
absl::Status Locate(const KernelContext& context, int begin, int end, int64_t first,
                    std::span<int64_t> positions) {
  const Shape& shape = context.input(0).shape();
  const auto* wide = context.input(1).data<int64_t>();
  const auto* narrow = context.input(1).data<int32_t>();
  int64_t next = first * (end - begin);
  for (int64_t& position : positions) {
    position = 0;
    for (int axis = begin; axis < end; ++axis, ++next) {
      const int64_t index = wide != nullptr ? wide[next] : narrow[next];
      const int64_t size = shape[axis];
      if (index < -size || index >= size) [[unlikely]] {
        return Invalid("the index ", index, " is out of range for axis ", axis, " of ", shape);
      }
      position = position * size + (index < 0 ? index + size : index);
    }
  }
  return absl::OkStatus();
}

// Calls `use(first, positions)` for the tuples [first, last), a few at a time.
template <typename Use>
absl::Status ForPositions(const KernelContext& context, int begin, int end, int64_t first,
                          int64_t last, const Use& use) {
  constexpr int64_t kBatch = 1024;
  int64_t batch[kBatch];
  for (; first < last; first += kBatch) {
    const std::span<int64_t> positions(batch, std::min(kBatch, last - first));
    ALIQUOT_RETURN_IF_ERROR(Locate(context, begin, end, first, positions));
    use(first, positions);
  }
  return absl::OkStatus();
}

size_t BytesFrom(const TensorType& type, int axis) {
  return type.shape.elements(axis, type.shape.rank()) * SizeOf(type.dtype);
}

absl::StatusOr<Kernel> PrepareGather(PrepareContext& node) {
  const TensorType& x = node.input(0);
  const Shape& indices = node.input(1).shape;
  ALIQUOT_RETURN_IF_ERROR(CheckIndices(node.input(1)));
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), x.shape.rank()));
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + axis), indices.begin(), indices.end());
  node.SetOutput(0, x.dtype, std::move(shape));

  return Kernel([axis, dims = AroundAxis(x.shape, axis), count = indices.elements(),
                 chunk = BytesFrom(x, axis + 1)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const std::byte* in = context.input(0).raw();
    internal::WeightWindow* const window = internal::Step::WindowOf(context);
    return ForPositions(context, axis, axis + 1, 0, count, [&](int64_t first, auto positions) {
      const size_t step = window != nullptr ? 1 : positions.size();
      for (int64_t outer = 0; outer < dims.outer; ++outer) {
        const std::byte* const table = in + outer * dims.size * chunk;
        for (size_t i = 0; i < positions.size(); i += step) {
          if (window != nullptr) window->Admit({table + positions[i] * chunk, chunk});
          SelectChunks(table, positions.subspan(i, step), chunk,
                       y->raw() + (outer * count + first + i) * chunk);
        }
      }
    });
  });
}

absl::StatusOr<Kernel> PrepareGatherElements(PrepareContext& node) {
  const TensorType& x = node.input(0);
  const Shape& shape = node.input(1).shape;
  ALIQUOT_RETURN_IF_ERROR(CheckIndices(node.input(1)));
  const int rank = x.shape.rank();
  ALIQUOT_ASSIGN_OR_RETURN(const int axis, NormalizeAxis(node.attribute<int64_t>("axis"), rank));
  bool fits = shape.rank() == rank;
  for (int a = 0; fits && a < rank; ++a) fits = a == axis || shape[a] <= x.shape[a];
  if (!fits) return Invalid("indices of shape ", shape, " do not fit data of shape ", x.shape);
  node.SetOutput(0, x.dtype, shape);

  Shape strides(rank);
  for (int a = 0; a < rank; ++a) strides[a] = x.shape.elements(a + 1, rank);
  const int64_t axis_stride = std::exchange(strides[axis], 0);
  return Kernel([=, width = SizeOf(x.dtype)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    Shape at(rank);
    int64_t base = 0;  // The position of `at` in the data, leaving out the axis.
    const auto gather = [&](int64_t first, std::span<int64_t> positions) {
      for (int64_t& position : positions) {
        position = base + position * axis_stride;
        for (int a = rank - 1; a >= 0; --a) {
          base += strides[a];
          if (++at[a] < shape[a]) break;
          base -= std::exchange(at[a], 0) * strides[a];
        }
      }
      SelectChunks(context.input(0).raw(), positions, width, y->raw() + first * width);
    };
    return ForPositions(context, axis, axis + 1, 0, y->elements(), gather);
  });
}

// What tuples of indices select from the data, after `batch` axes that the two have in common.
struct Selection {
  Shape shape;
  int end = 0;  // The first axis of the data that is not indexed.
  int64_t tuples = 0;
  size_t chunk = 0;
};

absl::StatusOr<Selection> SelectTuples(const PrepareContext& node, int64_t batch) {
  const TensorType& x = node.input(0);
  const Shape& indices = node.input(1).shape;
  ALIQUOT_RETURN_IF_ERROR(CheckIndices(node.input(1)));
  if (batch < 0 || batch >= std::min(indices.rank(), x.shape.rank()) ||
      indices.back() > x.shape.rank() - batch ||
      !std::equal(indices.begin(), indices.begin() + batch, x.shape.begin())) {
    return Invalid("indices of shape ", indices, " do not fit data of shape ", x.shape,
                   batch != 0 ? Text(" with batch_dims ", batch) : "");
  }
  const int end = static_cast<int>(batch + indices.back());
  Shape shape(indices.begin(), indices.end() - 1);
  const int64_t tuples = shape.elements();
  shape.insert(shape.end(), x.shape.begin() + end, x.shape.end());
  return Selection{std::move(shape), end, tuples, BytesFrom(x, end)};
}

absl::StatusOr<Kernel> PrepareGatherND(PrepareContext& node) {
  const TensorType& x = node.input(0);
  const int64_t batch = node.attribute<int64_t>("batch_dims");
  ALIQUOT_ASSIGN_OR_RETURN(const Selection selection, SelectTuples(node, batch));
  node.SetOutput(0, x.dtype, selection.shape);

  return Kernel([=, batches = x.shape.elements(0, batch),
                 batch_bytes = BytesFrom(x, batch)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const int64_t each = selection.tuples / batches;
    for (int64_t b = 0; b < batches; ++b) {
      const auto gather = [&](int64_t first, std::span<int64_t> positions) {
        SelectChunks(context.input(0).raw() + b * batch_bytes, positions, selection.chunk,
                     y->raw() + first * selection.chunk);
      };
      ALIQUOT_RETURN_IF_ERROR(
          ForPositions(context, batch, selection.end, b * each, (b + 1) * each, gather));
    }
    return absl::OkStatus();
  });
}

using Update = void (*)(const std::byte* updates, size_t bytes, std::byte* out);

void Replace(const std::byte* updates, size_t bytes, std::byte* out) {
  std::memcpy(out, updates, bytes);
}

template <typename T, typename Combine>
void Merge(const std::byte* updates, size_t bytes, std::byte* out) {
  const T* first = reinterpret_cast<const T*>(updates);
  T* values = reinterpret_cast<T*>(out);
  const size_t count = bytes / sizeof(T);
  std::transform(values, values + count, first, values, Combine());
}

Kernel ScatterKernel(const Selection& selection, Update update) {
  return [=](KernelContext& context) -> absl::Status {
    const Reason refusal = context.ForwardInputToOutput(0, 0);
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const std::byte* x = context.input(0).raw();
    if (y->raw() != x) {
      internal::CarriedState::BeforeWriting(context, y->raw(), y->bytes());
      std::memcpy(y->raw(), x, y->bytes());
      context.RecordCopy(y->bytes(), refusal);
    }
    const auto scatter = [&, chunk = selection.chunk](int64_t tuple, std::span<int64_t> positions) {
      for (const int64_t position : positions) {
        internal::CarriedState::BeforeWriting(context, y->raw() + position * chunk, chunk);
        update(context.input(2).raw() + tuple++ * chunk, chunk, y->raw() + position * chunk);
      }
    };
    return ForPositions(context, 0, selection.end, 0, selection.tuples, scatter);
  };
}

// An integer's is rounded down.
template <typename T, typename Total>
T MeanOf(Total total, int64_t terms) {
  if constexpr (std::is_integral_v<T>) total -= (total % terms + terms) % terms;
  return static_cast<T>(total / terms);
}

// Each element becomes the mean of itself and all its updates, which sorting brings together.
template <typename T>
Kernel ScatterMeanKernel(const Selection& selection) {
  using Total = std::conditional_t<std::is_integral_v<T>, __int128_t, long double>;
  return [=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.ForwardInputOrAllocateOutput(0));
    const std::byte* x = context.input(0).raw();
    if (y->raw() != x) std::memcpy(y->raw(), x, y->bytes());
    const std::span positions(reinterpret_cast<int64_t*>(context.scratch().data()),
                              selection.tuples);
    const std::span order(positions.data() + positions.size(), positions.size());
    ALIQUOT_RETURN_IF_ERROR(Locate(context, 0, selection.end, 0, positions));
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t tuple) { return std::pair(positions[tuple], tuple); });
    const auto width = static_cast<int64_t>(selection.chunk / sizeof(T));
    const T* updates = context.input(2).data<T>();
    for (auto first = order.begin(), last = first; first != order.end(); first = last) {
      while (last != order.end() && positions[*last] == positions[*first]) ++last;
      T* values = y->data<T>() + positions[*first] * width;
      for (int64_t i = 0; i < width; ++i) {
        Total total = values[i];
        for (const int64_t tuple : std::span(first, last)) total += updates[tuple * width + i];
        values[i] = MeanOf<T>(total, last - first + 1);
      }
    }
    return absl::OkStatus();
  };
}

absl::StatusOr<Kernel> PrepareScatterND(PrepareContext& node) {
  const TensorType& x = node.input(0);
  ALIQUOT_ASSIGN_OR_RETURN(
      const int reduction,
      Choice<int>(node, "reduction", {"none", "add", "mul", "max", "min", "mean"}));
  ALIQUOT_ASSIGN_OR_RETURN(const Selection selection, SelectTuples(node, 0));
  if (const TensorType expected = {x.dtype, selection.shape}; node.input(2) != expected) {
    return Invalid("the updates must be ", expected, ", not ", node.input(2));
  }
  node.SetOutput(0, x.dtype, x.shape);
  if (reduction == 0) return ScatterKernel(selection, Replace);
  return Dispatch(Numbers(), x.dtype, [&]<typename T>(T) {
    constexpr Update kUpdates[] = {Replace, Merge<T, combine::Add<T>>,
                                   Merge<T, combine::Multiply<T>>, Merge<T, combine::Max<T>>,
                                   Merge<T, combine::Min<T>>};
    if (reduction < std::ssize(kUpdates)) return ScatterKernel(selection, kUpdates[reduction]);
    // The tuples may be empty, and then their number has no other limit.
    node.SetScratchBytes(2 * sizeof(int64_t) * std::min<size_t>(selection.tuples, kMaxTensorBytes));
    return ScatterMeanKernel<T>(selection);
  });
}

bool CutGather(CutContext& at) {
  const int from = AxisAttribute(at);
  if (at.axis < from) return at.CutInput(0, at.axis);
  return at.axis < from + at.input(1).rank() && at.CutInput(1, at.axis - from);
}

}  // namespace

void RegisterIndexing() {
  RegisterOp({.name = "Gather",
              .inputs = {2},
              .attributes = {{"axis", 0}},
              .prepare = PrepareGather,
              .cut = CutGather,
              .parted_inputs = {0}});
  RegisterOp({.name = "GatherElements",
              .inputs = {2},
              .attributes = {{"axis", 0}},
              .prepare = PrepareGatherElements});
  RegisterOp({.name = "GatherND",
              .inputs = {2},
              .attributes = {{"batch_dims", 0}},
              .prepare = PrepareGatherND});
  RegisterOp({.name = "ScatterND",
              .inputs = {3},
              .attributes = {{"reduction", "none"}},
              .forwards = {{0, 0}},
              .prepare = PrepareScatterND,
              .updates_in_place = true});
}

}  // namespace aliquot::ops
