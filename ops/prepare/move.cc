#include "ops/prepare/move.h"

#include <algorithm>

#include "allocator/system/pages.h"
#include "runtime/compile/infer.h"

namespace aliquot::ops {
namespace {

constexpr int64_t kMovedSlabBytes = 2 << 20;
constexpr int64_t kTolerableWasteBytes = 16 << 20;

std::byte* PageFloor(std::byte* address) {
  return address - reinterpret_cast<uintptr_t>(address) % internal::SystemPageBytes();
}
std::byte* PageCeiling(std::byte* address) {
  return PageFloor(address + internal::SystemPageBytes() - 1);
}

void AdviseHugeWithin(std::byte* begin, size_t bytes, bool wanted) {
  std::byte* const first = PageCeiling(begin);
  internal::AdviseHugePages(first, PageFloor(begin + bytes) - first, wanted);
}

// The axis to copy along, a slab at a time. On each side a slab is some runs of bytes, one for each
// index of the axes that lie outside, and each run wastes about a page. The outermost axis of the
// output is preferred, since only then can the output be written in huge pages.
int SlabAxis(const Shape& shape, const Strides& from, int64_t bytes) {
  const auto page = static_cast<int64_t>(internal::SystemPageBytes());
  int best = 0;
  int64_t least = INT64_MAX;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] == 1) continue;
    const int64_t runs = shape.elements() / (from[axis] * shape[axis]) + shape.elements(0, axis);
    const int64_t waste = runs * page + bytes / shape[axis];
    if (waste <= std::max(kTolerableWasteBytes, bytes / 3)) return axis;
    if (waste < least) best = axis;
    least = std::min(least, waste);
  }
  return best;
}

void MoveBySlabs(const Tensor& input, Tensor& output, Shape shape, const Strides& from,
                 const Strides& to) {
  auto* const source = const_cast<std::byte*>(input.raw());
  const auto bytes = static_cast<int64_t>(input.bytes());
  const auto width = static_cast<int64_t>(SizeOf(input.dtype()));
  const int axis = SlabAxis(shape, from, bytes);
  const int64_t size = shape[axis];
  const int64_t from_step = from[axis] * width;
  const bool scattered = shape.elements(0, axis) > 1;
  if (scattered) AdviseHugeWithin(output.raw(), output.bytes(), false);
  if (output.bytes() > input.bytes()) internal::ZeroLazily(output.raw(), output.bytes());

  const int64_t slab = std::max<int64_t>(1, kMovedSlabBytes / (bytes / size));
  for (int64_t begin = 0; begin < size; begin += slab) {
    shape[axis] = std::min(slab, size - begin);
    StridedCopy(input.dtype(), shape, from, to)(source + begin * from_step,
                                                output.raw() + begin * to[axis] * width);
    for (std::byte* run = source; run < source + bytes; run += size * from_step) {
      std::byte* const first = std::max(PageCeiling(run), PageFloor(run + begin * from_step));
      std::byte* const last = PageFloor(run + (begin + shape[axis]) * from_step);
      if (first < last) internal::PurgePages(first, last - first);
    }
  }
  if (scattered) AdviseHugeWithin(output.raw(), output.bytes(), true);
}

}  // namespace

bool IsSpent(const PrepareContext& node) {
  return node.attributes().Find(internal::kSpentNote) != nullptr;
}

Kernel MoveSpentInput(Shape shape, Strides from, Strides to) {
  return [shape = std::move(shape), from = std::move(from),
          to = std::move(to)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    MoveBySlabs(context.input(0), *y, shape, from, to);
    return absl::OkStatus();
  };
}

}  // namespace aliquot::ops
