// Linear algebra on one matrix, in double precision. Only decompositions.cc sees Eigen.
#pragma once

#include <cstdint>
#include <span>

#include <absl/status/status.h>

namespace aliquot::ops {

// Dense and column-major.
struct MatrixView {
  double* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
};

// Each function may overwrite its inputs, none of which is empty. The shapes of the outputs say
// which form of a decomposition is wanted; those that are not wanted are empty.
struct MatrixProblem {
  std::span<const MatrixView> inputs;
  std::span<const MatrixView> outputs;
  bool lower = true;  // Which triangle a triangular solve reads.
};

// Reads the lower triangle. Gives NaN, as TensorFlow does, if it is not positive definite.
absl::Status Cholesky(const MatrixProblem& problem);
absl::Status Determinant(const MatrixProblem& problem);
// Gives the inverse if there is no second input. Fails if the matrix is singular.
absl::Status Solve(const MatrixProblem& problem);
absl::Status TriangularSolve(const MatrixProblem& problem);
absl::Status Qr(const MatrixProblem& problem);
absl::Status Svd(const MatrixProblem& problem);
absl::Status SelfAdjointEig(const MatrixProblem& problem);

}  // namespace aliquot::ops
