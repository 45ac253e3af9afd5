// Linear algebra on batches of matrices. Each matrix is copied to scratch before its results are
// written, so any output can take the place of an input of its size.
#include <algorithm>

#include "ops/prepare/strided.h"
#include "ops/tensorflow/checks.h"
#include "ops/tensorflow/decompositions.h"

namespace aliquot::ops {
namespace {

using Solver = absl::Status (*)(const MatrixProblem&);
using Matrices = absl::InlinedVector<MatrixView, 3>;

// The axes of one item of the batch: a matrix, a vector or a number. None if it is not wanted.
using Item = std::optional<Shape>;

MatrixView ViewOf(const Item& item) {
  if (!item) return {};
  return {nullptr, item->empty() ? 1 : item->front(), item->rank() == 2 ? item->back() : 1};
}

Shape BatchOf(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }
Shape MatrixOf(const Shape& shape) { return {shape.end() - 2, shape.end()}; }

// Calls `visit(row_major_index, element)`. Read in its own order, a square matrix is transposed.
template <typename Visit>
void ForEachElement(MatrixView view, bool transposed, const Visit& visit) {
  for (int64_t row = 0, i = 0; row < view.rows; ++row) {
    for (int64_t column = 0; column < view.columns; ++column, ++i) {
      visit(i, view.data[transposed ? i : column * view.rows + row]);
    }
  }
}

struct BatchedSolver {
  template <typename T>
  absl::Status Run(KernelContext& context) const {
    Matrices from = inputs;
    Matrices to = outputs;
    auto* free = reinterpret_cast<double*>(context.scratch().data());
    for (Matrices* views : {&from, &to}) {
      for (MatrixView& view : *views)
        view.data = std::exchange(free, free + view.rows * view.columns);
    }
    for (int i = 0; i < std::ssize(to); ++i) {
      ALIQUOT_RETURN_IF_ERROR(context.ForwardInputOrAllocateOutput(i).status());
    }
    for (int64_t item = 0; item < batch.elements(); ++item) {
      for (int i = 0; i < std::ssize(from); ++i) {
        const T* values =
            context.input(i).data<T>() + Source(i, item) * from[i].rows * from[i].columns;
        ForEachElement(from[i], adjoint && i == 0, [&](int64_t at, double& x) { x = values[at]; });
      }
      if (from[0].rows * from[0].columns > 0) {
        ALIQUOT_RETURN_IF_ERROR(Annotate(solve({from, to, lower}), "matrix ", item));
      } else {
        // What remains to be said of an empty matrix is a determinant of 1, or a basis.
        for (const MatrixView view : to) {
          ForEachElement(view, false,
                         [&](int64_t at, double& x) { x = at % (view.rows + 1) == 0; });
        }
      }
      for (int i = 0; i < std::ssize(to); ++i) {
        T* values = context.output(i).data<T>() + item * to[i].rows * to[i].columns;
        ForEachElement(to[i], false, [&](int64_t at, double x) { values[at] = static_cast<T>(x); });
      }
    }
    return absl::OkStatus();
  }

  // Which matrix of an input goes into an item of the batch.
  int64_t Source(int input, int64_t item) const {
    int64_t source = 0;
    for (int axis = batch.rank() - 1; axis >= 0; item /= batch[axis--]) {
      source += item % batch[axis] * strides[input][axis];
    }
    return source;
  }

  Solver solve;
  bool adjoint;
  bool lower;
  Shape batch;
  std::vector<Strides> strides;
  Matrices inputs;
  Matrices outputs;
};

// The outputs of one item, from the node and the shape of its first matrix.
using Items = std::vector<Item>;
using StateItems = absl::StatusOr<Items> (*)(const PrepareContext&, int64_t rows, int64_t columns);

absl::StatusOr<Kernel> Prepare(PrepareContext& node, Solver solve, StateItems state_items) {
  const DType dtype = node.input(0).dtype;
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype));
  const bool adjoint = node.attribute<int64_t>("adjoint") != 0;
  BatchedSolver solver = {solve, adjoint, (node.attribute<int64_t>("lower") != 0) != adjoint};
  for (int i = 0; i < node.num_inputs(); ++i) {
    ALIQUOT_RETURN_IF_ERROR(CheckRank(node, i, {2, kUnbounded}));
    ALIQUOT_ASSIGN_OR_RETURN(solver.batch,
                             BroadcastShapes(solver.batch, BatchOf(node.input(i).shape)));
    solver.inputs.push_back(ViewOf(MatrixOf(node.input(i).shape)));
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Items items,
                           state_items(node, solver.inputs[0].rows, solver.inputs[0].columns));
  for (int i = 0; i < std::ssize(items); ++i) {
    Shape shape = items[i] ? solver.batch : Shape{0};
    if (items[i]) shape.insert(shape.end(), items[i]->begin(), items[i]->end());
    ALIQUOT_RETURN_IF_ERROR(ByteSize(dtype, shape).status());
    node.SetOutput(i, dtype, std::move(shape));
    solver.outputs.push_back(ViewOf(items[i]));
  }
  for (int i = 0; i < node.num_inputs(); ++i) {
    const Shape batch = BatchOf(node.input(i).shape);
    solver.strides.push_back(BroadcastStrides(batch, solver.batch));
    if (batch.elements() != solver.batch.elements()) node.ForbidForward(i, 0);
  }
  size_t elements = 0;
  for (const Matrices& views : {solver.inputs, solver.outputs}) {
    for (const MatrixView view : views) elements += view.rows * view.columns;
  }
  node.SetScratchBytes(elements * sizeof(double));
  return Dispatch(Reals(), dtype, [&]<typename T>(T) {
    return Kernel([solver](KernelContext& context) { return solver.Run<T>(context); });
  });
}

absl::Status CheckSquare(int64_t rows, int64_t columns) {
  if (rows == columns) return absl::OkStatus();
  return Invalid("the matrix is ", rows, " by ", columns, ", not square");
}

// A matrix like the last input, which is the right-hand side if there is one.
absl::StatusOr<Items> SolutionItems(const PrepareContext& node, int64_t rows, int64_t columns) {
  ALIQUOT_RETURN_IF_ERROR(CheckSquare(rows, columns));
  const Shape solution = MatrixOf(node.input(node.num_inputs() - 1).shape);
  if (solution[0] == rows) return Items{solution};
  return Invalid("the matrix has ", rows, " rows, but the right-hand side has ", solution[0]);
}

absl::StatusOr<Items> DeterminantItems(const PrepareContext&, int64_t rows, int64_t columns) {
  ALIQUOT_RETURN_IF_ERROR(CheckSquare(rows, columns));
  return Items{Shape()};
}

absl::StatusOr<Items> QrItems(const PrepareContext& node, int64_t rows, int64_t columns) {
  const bool full = node.attribute<int64_t>("full_matrices") != 0;
  const int64_t inner = full ? rows : std::min(rows, columns);
  return Items{Shape{rows, inner}, Shape{inner, columns}};
}

absl::StatusOr<Items> SvdItems(const PrepareContext& node, int64_t rows, int64_t columns) {
  const int64_t rank = std::min(rows, columns);
  const bool full = node.attribute<int64_t>("full_matrices") != 0;
  if (node.attribute<int64_t>("compute_uv") == 0) return Items{Shape{rank}, {}, {}};
  return Items{Shape{rank}, Shape{rows, full ? rows : rank}, Shape{columns, full ? columns : rank}};
}

absl::StatusOr<Items> EigItems(const PrepareContext& node, int64_t rows, int64_t columns) {
  ALIQUOT_RETURN_IF_ERROR(CheckSquare(rows, columns));
  if (node.attribute<int64_t>("compute_v") == 0) return Items{Shape{rows}, {}};
  return Items{Shape{rows}, Shape{rows, rows}};
}

void Register(OpDef op, Solver solve, StateItems state_items) {
  op.prepare = [=](PrepareContext& node) { return Prepare(node, solve, state_items); };
  RegisterOp(std::move(op));
}

}  // namespace

void RegisterLinearAlgebra() {
  Register({.name = "Cholesky", .forwards = {{0, 0}}}, Cholesky, SolutionItems);
  Register({.name = "MatrixDeterminant", .forwards = {{0, 0}}}, Determinant, DeterminantItems);
  Register({.name = "MatrixInverse", .attributes = {{"adjoint", 0}}, .forwards = {{0, 0}}}, Solve,
           SolutionItems);
  Register({.name = "MatrixSolve",
            .inputs = {2},
            .attributes = {{"adjoint", 0}},
            .forwards = {{1, 0}, {0, 0}}},
           Solve, SolutionItems);
  Register({.name = "MatrixTriangularSolve",
            .inputs = {2},
            .attributes = {{"adjoint", 0}, {"lower", 1}},
            .forwards = {{1, 0}, {0, 0}}},
           TriangularSolve, SolutionItems);
  Register({.name = "Qr",
            .outputs = {2},
            .attributes = {{"full_matrices", 0}},
            .forwards = {{0, 0}, {0, 1}}},
           Qr, QrItems);
  Register({.name = "Svd",
            .outputs = {1, 3},
            .attributes = {{"compute_uv", 1}, {"full_matrices", 0}},
            .forwards = {{0, 1}, {0, 2}}},
           Svd, SvdItems);
  Register({.name = "SelfAdjointEigV2",
            .outputs = {1, 2},
            .attributes = {{"compute_v", 1}},
            .forwards = {{0, 1}}},
           SelfAdjointEig, EigItems);
}

}  // namespace aliquot::ops
