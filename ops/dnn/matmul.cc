// MatMul, Gemm, and _Linear: a product with weights that were packed at load.
#include <Eigen/Core>

#include "ops/dnn/onednn.h"
#include "ops/elementwise/activation.h"
#include "ops/support/cuts.h"
#include "ops/support/rewriter.h"
#include "ops/support/strided.h"
#include "ops/support/support.h"

namespace aliquot::ops::dnn {
namespace {

// Multiplies one pair of matrices.
using Multiply =
    std::function<void(const std::byte* a, const std::byte* b, std::byte* y, std::byte* scratch)>;

// Eigen's coefficient-wise product sums in an order that does not depend on the addresses.
template <typename T>
Multiply EigenProduct(int64_t m, int64_t k, int64_t n) {
  using Wrapping = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                               std::type_identity<T>>::type;
  using Matrix = Eigen::Matrix<Wrapping, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  return [=](const std::byte* a, const std::byte* b, std::byte* y, std::byte* /*scratch*/) {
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
    Problem problem{.form = Form::kProduct, .inputs = k, .outputs = n, .size = {m}};
    if (a.elements() == batch.elements() && b.elements() == batch.elements()) {
      problem.batch = batch.elements();
      return PreparePrimitive(node, problem, output);
    }
    const std::shared_ptr<const Primitive> primitive = Primitive::For(problem);
    node.SetScratchBytes(primitive->scratch_bytes());
    multiply = [=](const std::byte* left, const std::byte* right, std::byte* y,
                   std::byte* scratch) {
      primitive->Run(reinterpret_cast<const float*>(left), reinterpret_cast<const float*>(right),
                     nullptr, reinterpret_cast<float*>(y), scratch);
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
                 context.input(1).raw() + (at[1] + i * walk.steps()[1]) * k * n * size, y,
                 context.scratch().data());
      }
    });
    return absl::OkStatus();
  };
}

absl::StatusOr<Kernel> PrepareLinear(PrepareContext& node) {
  const int64_t k = node.attribute<int64_t>("inputs");
  const int64_t n = node.attribute<int64_t>("outputs");
  Shape shape = node.input(0).shape;
  if (shape.empty() || shape.back() != k) {
    return Invalid("cannot multiply ", shape, " by ", Shape{k, n});
  }
  if (PanelWidth() == 0 || node.input(1).shape != Shape{CeilDiv(n, PanelWidth()),
                                                        RoundUp(k, BlockSize()), PanelWidth()}) {
    return Invalid("the weights are not packed for this CPU");
  }
  const int64_t m = shape.elements(0, shape.rank() - 1);
  shape.back() = n;
  return PreparePrimitive(
      node, {.form = Form::kPackedProduct, .inputs = k, .outputs = n, .size = {m}}, shape);
}

bool CutMatMul(CutContext& at) {
  const Shape& output = at.output();
  if (at.input(0).rank() < 2 || at.input(1).rank() < 2 || at.axis == output.rank() - 1)
    return false;
  if (at.axis < output.rank() - 2) CutUnlessBroadcast(at, 1);
  if (at.input_axes[1] == kWhole) at.weighted_rows = output.elements() / output.back();
  return CutUnlessBroadcast(at, 0);
}

bool CutLinear(CutContext& at) {
  at.weighted_rows = at.output().elements() / at.output().back();
  return at.axis < at.output().rank() - 1 && at.CutInput(0, at.axis) && at.CutInput(3, at.axis);
}

}  // namespace

// With constant weights, the Transpose is folded at load, and the Add is fused later.
void LowerGemm(Rewriter& at) {
  if (at.node().op != "Gemm") return;
  if (at.input(0) == kNoValue || at.input(1) == kNoValue || at.node().inputs.size() > 3) {
    return at.Fail(Invalid("it needs 2 or 3 inputs"));
  }
  // The Transpose also refuses what is no matrix, and is a view where it moves nothing.
  const auto matrix = [&](int input, const char* flag) {
    const Ints order = at.Take<int64_t>(flag, 0) != 0 ? Ints{1, 0} : Ints{0, 1};
    return at.Add("Transpose", {at.input(input)}, {{"perm", order}});
  };
  const auto scaled = [&](ValueId value, float factor) {
    return factor == 1 ? value : at.Add("Mul", {value, at.AddScalar(factor, value)});
  };
  const float alpha = at.Take("alpha", 1.0f);
  const float beta = at.Take("beta", 1.0f);
  const std::vector<ValueId> factors = {matrix(0, "transA"), scaled(matrix(1, "transB"), alpha)};
  if (at.input(2) == kNoValue || beta == 0)
    return at.Finish("MatMul", factors, at.node().attributes);
  at.Finish("Add", {at.Add("MatMul", factors, at.node().attributes), scaled(at.input(2), beta)});
}

void RegisterProducts() {
  RegisterOp({.name = "MatMul", .inputs = {2}, .prepare = PrepareMatMul, .cut = CutMatMul});
  RegisterOp({.name = "_Linear",
              .inputs = {2, 4},
              .attributes = WithActivationAttributes({{"inputs", 0}, {"outputs", 0}}),
              .forwards = {{3, 0}},
              .prepare = PrepareLinear,
              .cut = CutLinear});
}

}  // namespace aliquot::ops::dnn
