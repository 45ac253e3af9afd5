// Ops that write new rows into a cache: TensorScatter, and the two caches of GroupQueryAttention.
// _ExtendCache grows to the length that its last input gives, and _SlideCache drops its oldest
// rows. Also the op that joins a state's past, for readers other than attention.
#include <cstring>

#include "ops/prepare/support.h"
#include "ops/tensor/arguments.h"
#include "runtime/state/carried_state.h"

namespace aliquot::ops::attention {
namespace {

// A cache as [batch, lines, length] rows.
struct CacheWrite {
  int64_t batch = 0, lines = 0;
  int64_t old_length = 0, length = 0, count = 0;
  size_t row_bytes = 0;
  bool circular = false;

  absl::Status operator()(KernelContext& context) const {
    const int64_t* starts = context.input(2).data<int64_t>();
    for (int64_t b = 0; starts != nullptr && b < batch; ++b) {
      if (starts[b] < 0 || (!circular && starts[b] > length - count)) {
        return Invalid(count, " rows from row ", starts[b], " on leave a cache of ", length);
      }
    }
    const Reason refusal = context.ForwardInputToOutput(0, 0);
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const bool in_place = y->raw() == context.input(0).raw();
    const auto rows_to_write = [&](int64_t line, int64_t first, int64_t rows) {
      std::byte* const to = y->raw() + (line * length + first) * row_bytes;
      internal::CarriedState::BeforeWriting(context, to, rows * row_bytes);
      return to;
    };
    for (int64_t line = 0; line < batch * lines; ++line) {
      const int64_t start = starts != nullptr ? starts[line / lines] % length : 0;
      if (!in_place) {
        const size_t kept = old_length * row_bytes;
        std::byte* const to = rows_to_write(line, 0, length);
        std::memcpy(to, context.input(0).raw() + line * kept, kept);
        std::memset(to + kept, 0, length * row_bytes - kept);
      }
      const std::byte* const fresh = context.input(1).raw() + line * count * row_bytes;
      const int64_t before_end = std::min(count, length - start);
      std::memcpy(rows_to_write(line, start, before_end), fresh, before_end * row_bytes);
      std::memcpy(rows_to_write(line, 0, count - before_end), fresh + before_end * row_bytes,
                  (count - before_end) * row_bytes);
    }
    if (!in_place) context.RecordCopy(context.input(0).bytes(), refusal);
    return absl::OkStatus();
  }
};

absl::Status RowsDoNotFit(const PrepareContext& node) {
  return Invalid("the rows ", node.input(1), " do not fit the cache ", node.input(0));
}

absl::Status CheckOneForEachSequence(const PrepareContext& node, int input) {
  const TensorType wanted = {DType::kInt64, {node.input(0).shape[0]}};
  if (!node.has_input(input) || node.input(input) == wanted) return absl::OkStatus();
  return Invalid("the first rows must be ", wanted, ", not ", node.input(input));
}

// Checks the first three inputs, and states the output.
absl::StatusOr<CacheWrite> DescribeCacheWrite(PrepareContext& node, int64_t any_axis,
                                              int64_t least_length) {
  const TensorType& cache = node.input(0);
  ALIQUOT_ASSIGN_OR_RETURN(const int axis, NormalizeAxis(any_axis, cache.shape.rank()));
  if (axis == 0) return Invalid("the rows cannot be along the first axis, which is the batch");
  TensorType fresh = node.input(1);
  Shape shape = cache.shape;
  shape[axis] = std::max(shape[axis], least_length);
  const int64_t count =
      fresh.shape.rank() == shape.rank() ? std::exchange(fresh.shape[axis], cache.shape[axis]) : 0;
  if (fresh != cache) return RowsDoNotFit(node);
  ALIQUOT_RETURN_IF_ERROR(CheckOneForEachSequence(node, 2));
  node.SetOutput(0, cache.dtype, shape);
  return CacheWrite{.batch = shape[0],
                    .lines = shape.elements(1, axis),
                    .old_length = cache.shape[axis],
                    .length = shape[axis],
                    .count = count,
                    .row_bytes = shape.elements(axis + 1, shape.rank()) * SizeOf(cache.dtype)};
}

absl::StatusOr<Kernel> PrepareCacheWrite(PrepareContext& node, int64_t axis, int64_t least_length,
                                         bool circular) {
  ALIQUOT_ASSIGN_OR_RETURN(CacheWrite write, DescribeCacheWrite(node, axis, least_length));
  if (write.count > write.length) return RowsDoNotFit(node);
  write.circular = circular;
  return write;
}

absl::StatusOr<Kernel> PrepareTensorScatter(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const bool circular, Choice<bool>(node, "mode", {"linear", "circular"}));
  return PrepareCacheWrite(node, node.attribute<int64_t>("axis"), 0, circular);
}

absl::StatusOr<Kernel> PrepareExtendCache(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const Ints total, RequireInts(node, 3));
  if (total.size() != 1) return Invalid("the total length is ", node.input(3), ", not one number");
  return PrepareCacheWrite(node, 2, total[0], /*circular=*/false);
}

// The inputs are the cache, the new rows, and for each sequence the number of rows that the cache
// holds and the number to drop, which may reach into the new ones. The rest move to the front.
absl::StatusOr<Kernel> PrepareSlideCache(PrepareContext& node) {
  const int64_t window = node.attribute<int64_t>("window");
  ALIQUOT_ASSIGN_OR_RETURN(const CacheWrite sizes, DescribeCacheWrite(node, 2, window));
  ALIQUOT_RETURN_IF_ERROR(CheckOneForEachSequence(node, 3));
  if (sizes.old_length > 0 && sizes.old_length < window) {
    return Invalid("the cache ", node.input(0), " is too short for a window of ", window);
  }
  return [sizes](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    for (int64_t line = 0; line < sizes.batch * sizes.lines; ++line) {
      const int64_t held = context.input(2).data<int64_t>()[line / sizes.lines];
      int64_t dropped = context.input(3).data<int64_t>()[line / sizes.lines];
      if (held < 0 || held > sizes.old_length || dropped < 0) {
        return Invalid("a cache of ", sizes.old_length, " rows does not hold the last ", held);
      }
      std::byte* to = y->raw() + line * sizes.length * sizes.row_bytes;
      int64_t room = sizes.length;
      const auto append = [&](const Tensor& from, int64_t first, int64_t rows) {
        const int64_t skipped = std::min(dropped, rows);
        const int64_t kept = std::min(rows - skipped, room);
        to = std::copy_n(from.raw() + (first + skipped) * sizes.row_bytes, kept * sizes.row_bytes,
                         to);
        dropped -= skipped;
        room -= kept;
      };
      append(context.input(0), line * sizes.old_length, held);
      append(context.input(1), line * sizes.count, sizes.count);
      std::memset(to, 0, room * sizes.row_bytes);
    }
    return absl::OkStatus();
  };
}

absl::StatusOr<Kernel> PrepareReadPast(PrepareContext& node) {
  const auto& [dtype, shape, layout] = node.input(0);
  if (shape.empty()) return Invalid("its input stands for no past");
  node.SetOutput(0, dtype, Shape(shape.begin() + 1, shape.end()));
  return [part = node.attribute<int64_t>(internal::kPartAttribute)](
             KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(const internal::Past* past,
                             internal::CarriedState::PastOf(context, part, context.input(0)));
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    past->CopyTo(y->raw());
    context.RecordCopy(y->bytes(), Reason::kNotContiguous);
    return absl::OkStatus();
  };
}

}  // namespace

void RegisterCacheWrites() {
  RegisterOp({.name = internal::kReadPastOp,
              .attributes = {{internal::kPartAttribute, -1}},
              .prepare = PrepareReadPast,
              .reads_state = true});
  RegisterOp({.name = "TensorScatter",
              .inputs = {2, 3},
              .attributes = {{"axis", -2}, {"mode", "linear"}},
              .forwards = {{0, 0}},
              .prepare = PrepareTensorScatter,
              .updates_in_place = true});
  RegisterOp({.name = "_ExtendCache",
              .inputs = {4},
              .forwards = {{0, 0}},
              .prepare = PrepareExtendCache,
              .updates_in_place = true});
  RegisterOp({.name = "_SlideCache",
              .inputs = {4},
              .attributes = {{"window", 1}},
              .prepare = PrepareSlideCache});
}

}  // namespace aliquot::ops::attention
