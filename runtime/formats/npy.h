// NumPy's .npy files. Errors name the file.
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "aliquot/scoped/tensor.h"

namespace aliquot::internal {

// Reads versions 1 to 3, in either byte order and in C or Fortran order.
absl::StatusOr<Tensor> ReadNpy(const std::string& path);

// Fails for bfloat16, which NumPy does not have.
absl::Status WriteNpy(const std::string& path, const Tensor& tensor);

}  // namespace aliquot::internal
