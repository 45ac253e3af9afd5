#include "ops/tensorflow/decompositions.h"

#include <algorithm>
#include <limits>

#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Cholesky>
#include <Eigen/Eigenvalues>
#include <Eigen/LU>
#include <Eigen/QR>
#include <Eigen/SVD>

namespace aliquot::ops {
namespace {

// Eigen is slow to compile, so everything here has this one type of matrix.
using Matrix = Eigen::MatrixXd;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

Eigen::Map<Matrix> Map(MatrixView view) { return {view.data, view.rows, view.columns}; }

bool IsWanted(MatrixView view) { return view.rows * view.columns > 0; }

}  // namespace

absl::Status Cholesky(const MatrixProblem& problem) {
  const Eigen::LLT<Matrix> factors(Map(problem.inputs[0]));
  auto lower = Map(problem.outputs[0]);
  lower = factors.matrixLLT();
  if (factors.info() != Eigen::Success) lower.fill(kNaN);
  for (Eigen::Index column = 0; column < lower.cols(); ++column)
    lower.col(column).head(column).fill(0);
  return absl::OkStatus();
}

absl::Status Determinant(const MatrixProblem& problem) {
  *problem.outputs[0].data = Eigen::PartialPivLU<Matrix>(Map(problem.inputs[0])).determinant();
  return absl::OkStatus();
}

absl::Status Solve(const MatrixProblem& problem) {
  const Eigen::PartialPivLU<Matrix> factors(Map(problem.inputs[0]));
  for (Eigen::Index i = 0; i < factors.rows(); ++i) {
    if (factors.matrixLU()(i, i) == 0) return absl::InvalidArgumentError("it is not invertible");
  }
  auto solution = Map(problem.outputs[0]);
  if (problem.inputs.size() > 1) {
    solution = Map(problem.inputs[1]);
  } else {
    solution.setIdentity();
  }
  solution = factors.solve(solution);
  return absl::OkStatus();
}

absl::Status TriangularSolve(const MatrixProblem& problem) {
  const auto matrix = Map(problem.inputs[0]);
  auto solution = Map(problem.outputs[0]);
  solution = Map(problem.inputs[1]);
  if (problem.lower) {
    matrix.triangularView<Eigen::Lower>().solveInPlace(solution);
  } else {
    matrix.triangularView<Eigen::Upper>().solveInPlace(solution);
  }
  return absl::OkStatus();
}

absl::Status Qr(const MatrixProblem& problem) {
  const Eigen::HouseholderQR<Matrix> factors(Map(problem.inputs[0]));
  Matrix q = Matrix::Identity(problem.outputs[0].rows, problem.outputs[0].columns);
  Eigen::VectorXd workspace;
  factors.householderQ().applyThisOnTheLeft(q, workspace);
  Map(problem.outputs[0]) = q;
  auto r = Map(problem.outputs[1]);
  r = factors.matrixQR().topRows(r.rows()).triangularView<Eigen::Upper>();
  return absl::OkStatus();
}

absl::Status Svd(const MatrixProblem& problem) {
  const MatrixView u = problem.outputs[1];
  const MatrixView v = problem.outputs[2];
  unsigned wanted = 0;
  if (IsWanted(u)) {
    wanted = u.rows == u.columns && v.rows == v.columns ? Eigen::ComputeFullU | Eigen::ComputeFullV
                                                        : Eigen::ComputeThinU | Eigen::ComputeThinV;
  }
  const Matrix matrix = Map(problem.inputs[0]);
  if (!matrix.allFinite()) {
    for (const MatrixView output : problem.outputs) Map(output).fill(kNaN);
    return absl::OkStatus();
  }
  const Eigen::JacobiSVD<Matrix, Eigen::HouseholderQRPreconditioner> factors(matrix, wanted);
  std::copy_n(factors.singularValues().data(), factors.singularValues().size(),
              problem.outputs[0].data);
  if (IsWanted(u)) {
    Map(u) = factors.matrixU();
    Map(v) = factors.matrixV();
  }
  return absl::OkStatus();
}

absl::Status SelfAdjointEig(const MatrixProblem& problem) {
  const bool vectors = IsWanted(problem.outputs[1]);
  const Eigen::SelfAdjointEigenSolver<Matrix> solver(
      Map(problem.inputs[0]), vectors ? Eigen::ComputeEigenvectors : Eigen::EigenvaluesOnly);
  if (solver.info() != Eigen::Success) {
    return absl::InvalidArgumentError("its eigenvalues do not converge");
  }
  std::copy_n(solver.eigenvalues().data(), solver.eigenvalues().size(), problem.outputs[0].data);
  if (vectors) Map(problem.outputs[1]) = solver.eigenvectors();
  return absl::OkStatus();
}

}  // namespace aliquot::ops
