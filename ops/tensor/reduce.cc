// The Reduce ops.
#include <algorithm>
#include <array>
#include <cmath>

#include "ops/prepare/cuts.h"
#include "ops/prepare/support.h"
#include "ops/tensor/arguments.h"
#include "ops/tensor/combine.h"

namespace aliquot::ops {
namespace {

// What is done to each element before they are combined, and to the result afterwards.
enum class Before : uint8_t { kNothing, kAbs, kSquare };
enum class After : uint8_t { kNothing, kAverage, kSqrt, kLog };

// Neighbouring axes that are all reduced or all kept.
struct Group {
  int64_t size = 1;
  bool reduced = false;
  int64_t in_stride = 1;
  int64_t out_stride = 1;
  int64_t out_count = 1;  // The totals that the groups after this one make.
};

// The loops over contiguous elements. They alone are compiled for each op and type.
struct Loops {
  void (*fill)(std::byte* out, int64_t count);
  void (*fold)(const std::byte* in, int64_t count, std::byte* out);   // All into out[0].
  void (*merge)(const std::byte* in, int64_t count, std::byte* out);  // in[i] into out[i].
  void (*finish)(After after, int64_t terms, Tensor& out);
  // As `merge`, of totals in place of elements. Null unless the order of a float sum matters.
  void (*merge_totals)(const std::byte* in, int64_t count, std::byte* out);
};

template <typename T>
void Finish(After after, int64_t terms, Tensor& out) {
  if (after == After::kNothing) return;
  for (T& value : out.values<T>()) {
    if (std::is_integral_v<T> && after == After::kAverage) {
      value = static_cast<T>(value / std::max<int64_t>(terms, 1));
    } else if (after == After::kAverage) {
      value /= static_cast<T>(terms);
    } else if (std::is_floating_point_v<T> || value > 0) {
      value = static_cast<T>(after == After::kSqrt ? std::sqrt(value) : std::log(value));
    }
  }
}

template <typename T, typename Combine, Before kBefore>
struct TypedLoops {
  static T Term(T x) {
    if (kBefore == Before::kSquare) return combine::Multiply<T>()(x, x);
    if (kBefore == Before::kAbs) return x < 0 ? combine::Multiply<T>()(x, static_cast<T>(-1)) : x;
    return x;
  }

  // Long runs are halved, which keeps the rounding error of a sum logarithmic.
  static T Total(const T* in, int64_t count) {
    constexpr int64_t kLanes = 8;
    constexpr int64_t kRun = 2048;
    const Combine combine;
    if (count > kRun) return combine(Total(in, count / 2), Total(in + count / 2, (count + 1) / 2));
    T total = Combine::kIdentity;
    int64_t i = 0;
    if (count >= 2 * kLanes) {
      std::array<T, kLanes> lanes;
      lanes.fill(Combine::kIdentity);
      for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 8
        for (int lane = 0; lane < kLanes; ++lane) {
          lanes[lane] = combine(lanes[lane], Term(in[i + lane]));
        }
      }
      for (const T lane : lanes) total = combine(total, lane);
    }
    for (; i < count; ++i) total = combine(total, Term(in[i]));
    return total;
  }

  static void Fill(std::byte* out, int64_t count) {
    std::fill_n(reinterpret_cast<T*>(out), count, Combine::kIdentity);
  }
  static void Fold(const std::byte* in, int64_t count, std::byte* out) {
    T& total = *reinterpret_cast<T*>(out);
    total = Combine()(total, Total(reinterpret_cast<const T*>(in), count));
  }
  static void Merge(const std::byte* in, int64_t count, std::byte* out) {
    const T* terms = reinterpret_cast<const T*>(in);
    T* totals = reinterpret_cast<T*>(out);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) totals[i] = Combine()(totals[i], Term(terms[i]));
  }
  static constexpr Loops kLoops = {Fill, Fold, Merge, Finish<T>,
                                   std::is_same_v<Combine, combine::Add<float>>
                                       ? TypedLoops<T, Combine, Before::kNothing>::Merge
                                       : nullptr};
};

// Combines the indices [begin, end) of the first group, and all of the groups that follow.
void Accumulate(const Loops& loops, std::span<const Group> groups, int64_t begin, int64_t end,
                const std::byte* in, std::byte* out) {
  const Group& group = groups.front();
  in += begin * group.in_stride;
  out += begin * group.out_stride;
  if (groups.size() == 1) return (group.reduced ? loops.fold : loops.merge)(in, end - begin, out);
  // Many rows are summed in parts, each from zero, so that the totals do not drift. The parts'
  // totals take under a hundredth of the input's size.
  constexpr int64_t kMaxRows = 512;
  if (const int64_t rows = end - begin; group.reduced && loops.merge_totals && rows > kMaxRows) {
    const int64_t part = std::max(kMaxRows, CeilDiv(rows, kMaxRows));
    std::vector<float> totals(group.out_count);
    std::byte* partial = std::as_writable_bytes(std::span(totals)).data();
    for (int64_t row = 0; row < rows; row += part) {
      loops.fill(partial, group.out_count);
      Accumulate(loops, groups, row, std::min(row + part, rows), in, partial);
      loops.merge_totals(partial, group.out_count, out);
    }
    return;
  }
  for (int64_t i = begin; i < end; ++i, in += group.in_stride, out += group.out_stride) {
    Accumulate(loops, groups.subspan(1), 0, groups[1].size, in, out);
  }
}

// The strides are in bytes.
std::vector<Group> GroupAxes(const TensorType& x, const Ints& axes) {
  std::vector<Group> groups;
  for (int axis = 0; axis < x.shape.rank(); ++axis) {
    if (x.shape[axis] == 1) continue;
    const bool reduced = std::ranges::count(axes, axis) > 0;
    if (groups.empty() || groups.back().reduced != reduced) groups.push_back({1, reduced});
    groups.back().size *= x.shape[axis];
  }
  if (groups.empty()) groups.emplace_back();
  int64_t in_stride = SizeOf(x.dtype);
  int64_t out_stride = in_stride;
  for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
    group->in_stride = std::exchange(in_stride, in_stride * group->size);
    group->out_count = out_stride / static_cast<int64_t>(SizeOf(x.dtype));
    group->out_stride = group->reduced ? 0 : std::exchange(out_stride, out_stride * group->size);
  }
  return groups;
}

absl::StatusOr<Kernel> PrepareLoops(PrepareContext& node, const Loops& loops, After after) {
  const TensorType& x = node.input(0);
  Ints axes;
  if (node.has_input(1) && node.input(1).shape.elements() > 0) {
    ALIQUOT_ASSIGN_OR_RETURN(axes, RequireInts(node, 1));
    ALIQUOT_ASSIGN_OR_RETURN(axes, NormalizeAxes(axes, x.shape.rank()));
  } else if (node.attribute<int64_t>("noop_with_empty_axes") == 0) {
    axes = AllAxes(x.shape.rank());
  }
  Shape shape;
  int64_t terms = 1;
  for (int axis = 0; axis < x.shape.rank(); ++axis) {
    const bool reduced = std::ranges::count(axes, axis) > 0;
    if (reduced) terms *= x.shape[axis];
    if (!reduced || node.attribute<int64_t>("keepdims") != 0) {
      shape.push_back(reduced ? 1 : x.shape[axis]);
    }
  }
  node.SetOutput(0, x.dtype, std::move(shape));

  return Kernel([=, groups = GroupAxes(x, axes)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    loops.fill(y->raw(), y->elements());
    // Each total is summed by one thread, so the result does not depend on their number.
    const Group& first = groups.front();
    const auto accumulate = [&](int64_t begin, int64_t end) {
      Accumulate(loops, groups, begin, end, context.input(0).raw(), y->raw());
    };
    if (terms > 0 && first.reduced) accumulate(0, first.size);
    if (terms > 0 && !first.reduced)
      ParallelFor(first.size, first.in_stride / sizeof(float), accumulate);
    loops.finish(after, terms, *y);
    return absl::OkStatus();
  });
}

template <template <typename> typename Combine, Before kBefore = Before::kNothing,
          typename TypeList = Numbers>
absl::StatusOr<Kernel> PrepareNumbers(PrepareContext& node, After after) {
  return Dispatch(TypeList(), node.input(0).dtype, [&]<typename T>(T) {
    return PrepareLoops(node, TypedLoops<T, Combine<T>, kBefore>::kLoops, after);
  });
}

// A bool is a byte that is 0 or 1, so the largest is "any" and their product is "all".
absl::StatusOr<Kernel> PrepareMax(PrepareContext& node, After after) {
  using Any = TypedLoops<uint8_t, combine::Max<uint8_t>, Before::kNothing>;
  if (node.input(0).dtype == DType::kBool) return PrepareLoops(node, Any::kLoops, after);
  return PrepareNumbers<combine::Max, Before::kNothing, NumbersAndBytes>(node, after);
}

absl::StatusOr<Kernel> PrepareMin(PrepareContext& node, After after) {
  using All = TypedLoops<uint8_t, combine::Multiply<uint8_t>, Before::kNothing>;
  if (node.input(0).dtype == DType::kBool) return PrepareLoops(node, All::kLoops, after);
  return PrepareNumbers<combine::Min, Before::kNothing, NumbersAndBytes>(node, after);
}

bool Register(const char* name, absl::StatusOr<Kernel> (*prepare)(PrepareContext&, After),
              After after = After::kNothing) {
  return RegisterOp({.name = name,
                     .inputs = {1, 2},
                     .attributes = {{"keepdims", 1}, {"noop_with_empty_axes", 0}},
                     .prepare = [=](PrepareContext& node) { return prepare(node, after); },
                     .cut = [](CutContext& at) { return CutBeforeAxes(at, InputInts(at, 1)); }});
}

}  // namespace

void RegisterReductions() {
  Register("ReduceSum", PrepareNumbers<combine::Add>);
  Register("ReduceMean", PrepareNumbers<combine::Add>, After::kAverage);
  Register("ReduceLogSum", PrepareNumbers<combine::Add>, After::kLog);
  Register("ReduceL1", PrepareNumbers<combine::Add, Before::kAbs>);
  Register("ReduceL2", PrepareNumbers<combine::Add, Before::kSquare>, After::kSqrt);
  Register("ReduceSumSquare", PrepareNumbers<combine::Add, Before::kSquare>);
  Register("ReduceProd", PrepareNumbers<combine::Multiply>);
  Register("ReduceMax", PrepareMax);
  Register("ReduceMin", PrepareMin);
}

}  // namespace aliquot::ops
