// Seeded values for inputs and weights that are not given.
#pragma once

#include <algorithm>
#include <random>

#include "aliquot/allocator/status.h"
#include "aliquot/scoped/tensor.h"

namespace aliquot::tools {

// Reals lie in [-scale, scale), the same on every platform. Integers are 0 or 1, which suits
// indices and masks alike. Other types are zeros.
inline absl::StatusOr<Tensor> RandomTensor(DType dtype, Shape shape, std::mt19937_64& random,
                                           double scale = 1) {
  ALIQUOT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, std::move(shape)));
  std::fill_n(tensor.raw(), tensor.bytes(), std::byte{0});
  const auto real = [&] { return (static_cast<double>(random() >> 11) * 0x1p-52 - 1) * scale; };
  const auto bit = [&] { return random() % 2 == 1; };
  std::ranges::generate(tensor.values<float>(), real);
  std::ranges::generate(tensor.values<double>(), real);
  std::ranges::generate(tensor.values<int32_t>(), bit);
  std::ranges::generate(tensor.values<int64_t>(), bit);
  std::ranges::generate(tensor.values<int8_t>(), bit);
  std::ranges::generate(tensor.values<uint8_t>(), bit);
  std::ranges::generate(tensor.values<bool>(), bit);
  return tensor;
}

}  // namespace aliquot::tools
