// MatMul and Gemm. Those with constant weights become _Linear.
#include <algorithm>
#include <cmath>

#include <Eigen/Core>

#include "kernels/product/product.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"

namespace aliquot::ops {
namespace {

// Multiplies one pair of matrices.
using Multiply = std::function<void(const std::byte* a, const std::byte* b, std::byte* y)>;

// Eigen's coefficient-wise product sums in an order that does not depend on the addresses.
template <typename T>
Multiply EigenProduct(int64_t m, int64_t k, int64_t n) {
  using Wrapping = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                               std::type_identity<T>>::type;
  using Matrix = Eigen::Matrix<Wrapping, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  return [=](const std::byte* a, const std::byte* b, std::byte* y) {
    const Eigen::Map<const Matrix> left(reinterpret_cast<const Wrapping*>(a), m, k);
    const Eigen::Map<const Matrix> right(reinterpret_cast<const Wrapping*>(b), k, n);
    Eigen::Map<Matrix> result(reinterpret_cast<Wrapping*>(y), m, n);
    result.setZero();
    for (int64_t row = 0; row < m; ++row) {
      for (int64_t i = 0; i < k; ++i) result.row(row) += left(row, i) * right.row(i);
    }
  };
}

absl::StatusOr<Kernel> PrepareMatMul(PrepareContext& node) {
  const DType dtype = node.input(0).dtype;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  Shape a = node.input(0).shape;
  Shape b = node.input(1).shape;
  if (a.rank() == 1) a.insert(a.begin(), 1);
  if (b.rank() == 1) b.push_back(1);
  if (a.empty() || b.empty() || a.back() != b[b.size() - 2]) {
    return Invalid("cannot multiply ", node.input(0).shape, " by ", node.input(1).shape);
  }
  int64_t m = a[a.size() - 2];
  const int64_t k = a.back();
  const int64_t n = b.back();
  a.resize(a.size() - 2);
  b.resize(b.size() - 2);
  ALIQUOT_ASSIGN_OR_RETURN(Shape batch, BroadcastShapes(a, b));
  Shape output = batch;
  if (node.input(0).shape.rank() > 1) output.push_back(m);
  if (node.input(1).shape.rank() > 1) output.push_back(n);
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(dtype, output));
  if (b.elements() == 1) {
    m *= batch.elements();
    a = b = batch = {};
  }

  Multiply multiply;
  if (dtype == DType::kFloat32 && k > 0 && bytes > 0) {
    MatrixProduct product{
        .m = m, .k = k, .n = n, .a = {k, m * k}, .b = {n, k * n}, .y = {n, m * n}};
    if (a.elements() == batch.elements() && b.elements() == batch.elements()) {
      product.batch = batch.elements();
      a = b = batch = {};
    }
    multiply = [product](const std::byte* left, const std::byte* right, std::byte* y) {
      MultiplyMatrices(product, reinterpret_cast<const float*>(left),
                       reinterpret_cast<const float*>(right), nullptr, reinterpret_cast<float*>(y));
    };
  } else {
    ALIQUOT_ASSIGN_OR_RETURN(multiply, Dispatch(Numbers(), dtype, [&]<typename T>(T) {
                               return EigenProduct<T>(m, k, n);
                             }));
  }
  node.SetOutput(0, dtype, output);
  const Walk walk(batch, std::array{BroadcastStrides(a, batch), BroadcastStrides(b, batch)});
  const auto size = static_cast<int64_t>(SizeOf(dtype));
  return [=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * result, context.AllocateOutput(0));
    std::byte* y = result->raw();
    walk.ForEachRun(0, walk.elements(), [&](const Walk::Offsets& at, int64_t count) {
      for (int64_t i = 0; i < count; ++i, y += m * n * size) {
        multiply(context.input(0).raw() + (at[0] + i * walk.steps()[0]) * m * k * size,
                 context.input(1).raw() + (at[1] + i * walk.steps()[1]) * k * n * size, y);
      }
    });
    return absl::OkStatus();
  };
}

// A view where the operand is a vector.
absl::StatusOr<Kernel> PrepareSwapLastAxes(PrepareContext& node) {
  const DType dtype = node.input(0).dtype;
  Shape shape = node.input(0).shape;
  if (shape.rank() < 2) {
    node.SetOutput(0, dtype, shape);
    node.SetView(0, 0);
    return Kernel();
  }
  Strides strides = DenseStrides(shape);
  std::swap(shape[shape.size() - 2], shape.back());
  std::swap(strides[strides.size() - 2], strides.back());
  node.SetOutput(0, dtype, shape);
  return [copy = StridedCopy(dtype, shape, strides)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    copy(context.input(0).raw(), y->raw());
    return absl::OkStatus();
  };
}

// alpha * product + beta * addend. Integers are rounded once, towards zero, and saturate.
template <typename T>
T ScaledSumOf(float alpha, T product, float beta, T addend) {
  using Real = std::conditional_t<std::is_integral_v<T>, long double, T>;
  const Real sum = alpha * static_cast<Real>(product) + beta * static_cast<Real>(addend);
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    return std::isnan(sum) ? 0
                           : static_cast<T>(std::clamp<Real>(sum, Limits::min(), Limits::max()));
  } else {
    return sum;
  }
}

absl::StatusOr<Kernel> PrepareScaledSum(PrepareContext& node) {
  const DType dtype = node.input(0).dtype;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  const Shape& shape = node.input(0).shape;
  const bool adds = node.has_input(1);
  const Shape addend = adds ? node.input(1).shape : Shape();
  ALIQUOT_ASSIGN_OR_RETURN(const Shape both, BroadcastShapes(shape, addend));
  if (both != shape) return Invalid("C has the shape ", addend, ", but the product ", shape);
  node.SetOutput(0, dtype, shape);
  const float alpha = node.attribute<float>("alpha");
  const float beta = adds ? node.attribute<float>("beta") : 0;
  const Walk walk(shape, std::array{BroadcastStrides(addend, shape)});
  return Dispatch(Numbers(), dtype, [&]<typename T>(T) {
    return Kernel([=](KernelContext& context) -> absl::Status {
      ALIQUOT_ASSIGN_OR_RETURN(Tensor * result, context.ForwardInputOrAllocateOutput(0));
      const T* product = context.input(0).data<T>();
      const T* c = context.input(1).data<T>();
      T* y = result->data<T>();
      walk.ForEachRun(0, walk.elements(), [&](const Walk::Offsets& at, int64_t count) {
        for (int64_t i = 0; i < count; ++i) {
          *y++ = ScaledSumOf(alpha, *product++, beta, adds ? c[at[0] + i * walk.steps()[0]] : T());
        }
      });
      return absl::OkStatus();
    });
  });
}

bool CutMatMul(CutContext& at) {
  const Shape& output = at.output();
  if (at.input(0).rank() < 2 || at.input(1).rank() < 2 || at.axis == output.rank() - 1)
    return false;
  if (at.axis < output.rank() - 2) CutUnlessBroadcast(at, 1);
  if (at.input_axes[1] == kWhole) at.weighted_rows = output.elements() / output.back();
  return CutUnlessBroadcast(at, 0);
}

}  // namespace

// With constant weights, the Transpose is folded at load, and the Add is fused later.
void LowerGemm(Rewriter& at) {
  if (at.node().op != "Gemm") return;
  if (at.input(0) == kNoValue || at.input(1) == kNoValue || at.node().inputs.size() > 3) {
    return at.Fail(Invalid("it needs 2 or 3 inputs"));
  }
  const auto scaled = [&](ValueId value, float factor) {
    return factor == 1 ? value : at.Add("Mul", {value, at.AddScalar(factor, value)});
  };
  const float alpha = at.Take("alpha", 1.0f);
  const float beta = at.Take("beta", 1.0f);
  ValueId a = at.input(0);
  if (at.Take<int64_t>("transA", 0) != 0) a = at.Add("Transpose", {a}, {{"perm", Ints{1, 0}}});
  // This Transpose also refuses what is no matrix, and is a view where it moves nothing.
  const Ints order = at.Take<int64_t>("transB", 0) != 0 ? Ints{1, 0} : Ints{0, 1};
  const ValueId b = at.Add("Transpose", {at.input(1)}, {{"perm", order}});
  const ValueId c = beta != 0 ? at.input(2) : kNoValue;
  const Attributes& unknown = at.node().attributes;
  // Constant weights take alpha at load. Integers would lose its fraction, so they get it last.
  const bool has_float_weights = !at.constant(at.input(1)).values<float>().empty();
  if ((alpha != 1 || (beta != 1 && c != kNoValue)) && !has_float_weights) {
    return at.Finish("_ScaledSum", {at.Add("MatMul", {a, b}, unknown), c},
                     {{"alpha", alpha}, {"beta", beta}});
  }
  if (c == kNoValue) return at.Finish("MatMul", {a, scaled(b, alpha)}, unknown);
  at.Finish("Add", {at.Add("MatMul", {a, scaled(b, alpha)}, unknown), scaled(c, beta)});
}

void RegisterProducts() {
  RegisterOp({.name = "MatMul", .inputs = {2}, .prepare = PrepareMatMul, .cut = CutMatMul});
  RegisterOp({.name = "_SwapLastAxes", .views = Views::kRelabels, .prepare = PrepareSwapLastAxes});
  RegisterOp({.name = "_ScaledSum",
              .inputs = {1, 2},
              .attributes = {{"alpha", 1.0f}, {"beta", 1.0f}},
              .forwards = {{0, 0}},
              .prepare = PrepareScaledSum,
              .cut = CutCoefficientWise});
}

}  // namespace aliquot::ops
