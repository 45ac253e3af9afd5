// Small things that most tests need.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "aliquot/allocator/status.h"
#include "aliquot/scoped/tensor.h"

namespace aliquot {

// The value, or an exception that fails the test with the error.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

// For EXPECT_TRUE: whether the result is an error whose message has `part`.
inline testing::AssertionResult FailsWith(const absl::Status& status, const std::string& part) {
  if (!status.ok() && status.message().find(part) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "expected an error with \"" << part << "\", got " << status;
}
template <typename T>
testing::AssertionResult FailsWith(const absl::StatusOr<T>& result, const std::string& part) {
  return FailsWith(result.status(), part);
}

template <typename T = float>
Tensor TensorOf(Shape shape, const std::vector<T>& values) {
  return Must(Tensor::FromValues<T>(std::move(shape), values));
}

template <typename T = float>
std::vector<T> ValuesOf(const Tensor& tensor) {
  return {tensor.values<T>().begin(), tensor.values<T>().end()};
}

}  // namespace aliquot
