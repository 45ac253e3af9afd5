// Ops that walk along one axis: ArgMax, ArgMin, CumSum and CumProd.
#include <algorithm>
#include <array>
#include <cmath>

#include "ops/prepare/support.h"
#include "ops/tensor/arguments.h"
#include "ops/tensor/combine.h"

namespace aliquot::ops {
namespace {

// The first or last of the largest or smallest elements. A NaN beats any number, as in NumPy.
template <typename T>
int64_t FindExtreme(const T* x, int64_t size, int64_t stride, bool largest, bool last) {
  int64_t found = last ? size - 1 : 0;
  T best = x[found * stride];
  for (int64_t step = 1; step < size && !std::isnan(best); ++step) {
    const int64_t index = last ? size - 1 - step : step;
    const T value = x[index * stride];
    if (largest ? value <= best : value >= best) continue;
    best = value;
    found = index;
  }
  return found;
}

absl::StatusOr<Kernel> PrepareArgExtreme(PrepareContext& node, bool largest) {
  const TensorType& x = node.input(0);
  ALIQUOT_ASSIGN_OR_RETURN(const int axis,
                           NormalizeAxis(node.attribute<int64_t>("axis"), x.shape.rank()));
  const AroundAxis dims(x.shape, axis);
  if (dims.size == 0) return Invalid("axis ", axis, " of ", x.shape, " is empty");
  Shape shape = x.shape;
  shape[axis] = 1;
  if (node.attribute<int64_t>("keepdims") == 0) shape.erase(shape.begin() + axis);
  node.SetOutput(0, DType::kInt64, std::move(shape));
  const bool last = node.attribute<int64_t>("select_last_index") != 0;

  return Dispatch(NumbersAndBytes(), x.dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
      const T* in = context.input(0).data<T>();
      ParallelFor(y->elements(), dims.size, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const T* first = in + i / dims.inner * dims.size * dims.inner + i % dims.inner;
          y->data<int64_t>()[i] = FindExtreme(first, dims.size, dims.inner, largest, last);
        }
      });
      return absl::OkStatus();
    });
  });
}

// By strips of columns. The totals of floats are doubles, so that a long sum does not drift.
template <template <typename> typename Combine, typename T>
void RunningTotal(const T* in, const AroundAxis& dims, bool exclusive, bool reverse, T* out) {
  using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
  constexpr int64_t kStrip = 256;
  std::array<Total, kStrip> totals;
  for (int64_t outer = 0; outer < dims.outer; ++outer) {
    for (int64_t column = 0; column < dims.inner; column += kStrip) {
      const int64_t width = std::min(kStrip, dims.inner - column);
      std::fill_n(totals.begin(), width, Combine<Total>::kIdentity);
      for (int64_t i = 0; i < dims.size; ++i) {
        const int64_t row = outer * dims.size + (reverse ? dims.size - 1 - i : i);
        for (int64_t j = 0, at = row * dims.inner + column; j < width; ++j, ++at) {
          const Total before = std::exchange(totals[j], Combine<Total>()(totals[j], in[at]));
          out[at] = static_cast<T>(exclusive ? before : totals[j]);
        }
      }
    }
  }
}

template <template <typename> typename Combine>
absl::StatusOr<Kernel> PrepareRunningTotal(PrepareContext& node) {
  const TensorType& x = node.input(0);
  ALIQUOT_ASSIGN_OR_RETURN(const Ints given, RequireInts(node, 1));
  if (given.size() != 1) return Invalid("it needs one axis, not ", given.size());
  ALIQUOT_ASSIGN_OR_RETURN(const int axis, NormalizeAxis(given[0], x.shape.rank()));
  node.SetOutput(0, x.dtype, x.shape);
  const AroundAxis dims(x.shape, axis);
  const bool exclusive = node.attribute<int64_t>("exclusive") != 0;
  const bool reverse = node.attribute<int64_t>("reverse") != 0;

  return Dispatch(Numbers(), x.dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
      RunningTotal<Combine>(context.input(0).data<T>(), dims, exclusive, reverse, y->data<T>());
      return absl::OkStatus();
    });
  });
}

bool RegisterArgExtreme(const char* name, bool largest) {
  return RegisterOp(
      {.name = name,
       .attributes = {{"axis", 0}, {"keepdims", 1}, {"select_last_index", 0}},
       .prepare = [=](PrepareContext& node) { return PrepareArgExtreme(node, largest); }});
}

}  // namespace

void RegisterScans() {
  RegisterArgExtreme("ArgMax", true);
  RegisterArgExtreme("ArgMin", false);
  RegisterOp({.name = "CumSum",
              .inputs = {2},
              .attributes = {{"exclusive", 0}, {"reverse", 0}},
              .prepare = PrepareRunningTotal<combine::Add>});
  RegisterOp({.name = "CumProd",
              .inputs = {2},
              .attributes = {{"exclusive", 0}, {"reverse", 0}},
              .prepare = PrepareRunningTotal<combine::Multiply>});
}

}  // namespace aliquot::ops
