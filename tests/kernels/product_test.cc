// Each format of weights against the definition.
#include "kernels/product/product.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/product/integer.h"
#include "kernels/threads.h"
#include "tests/kernels/each_target.h"

namespace aliquot::ops {
namespace {

using Floats = std::vector<float>;

template <typename T>
narrow::Codes CodesIn(DType dtype, const std::vector<T>& all) {
  return {dtype, reinterpret_cast<const std::byte*>(all.data())};
}

// The place of an element in panels of that many rows.
int64_t PlaceOf(int64_t rows, int64_t row, int64_t column) {
  return (column / kPanelWidth * rows + row) * kPanelWidth + column % kPanelWidth;
}

class ProductTest : public OnEachTarget {
 protected:
  static constexpr int64_t kColumns = 4 * kPanelWidth + 5, kPadded = 5 * kPanelWidth;

  void Pose(int64_t m, int64_t k) {
    product_ = {.m = m,
                .k = k,
                .n = kColumns,
                .a = {k},
                .b = {kColumns},
                .y = {kColumns},
                .accumulates = true};
    a_ = Normals(m * k);
    residual_ = Normals(m * kColumns);
  }

  template <typename Weights>
  Floats Multiply(const Weights& b) const {
    Floats y = residual_;
    MultiplyMatrices(product_, a_.data(), b, bias_.data(), y.data());
    return y;
  }

  void ExpectProductBy(const Floats& b, const Floats& y, double tolerance) const {
    double worst = 0, largest = 0;
    for (int64_t at = 0; at < std::ssize(y); ++at) {
      double sum = static_cast<double>(residual_[at]) + bias_[at % kColumns];
      for (int64_t i = 0; i < product_.k; ++i) {
        sum += static_cast<double>(a_[at / kColumns * product_.k + i]) *
               b[i * kColumns + at % kColumns];
      }
      ASSERT_FALSE(std::isnan(y[at]));
      worst = std::max(worst, std::abs(sum - y[at]));
      largest = std::max(largest, std::abs(sum));
    }
    EXPECT_LT(worst, tolerance * largest);
  }

  MatrixProduct product_;
  Floats a_, residual_;
  const Floats bias_ = Normals(kColumns);
};

TEST_P(ProductTest, FloatsGiveTheSameBitsInEveryWidthAndWithAnyRows) {
  constexpr int64_t kDepth = 531;
  Floats b(kDepth * kColumns), wide(kDepth * kPadded);
  std::vector<uint16_t> brain(wide.size()), half(wide.size());
  for (int64_t at = 0; at < std::ssize(b); ++at) {
    const auto sign = static_cast<uint32_t>(Between(0, 1)),
               digits = static_cast<uint32_t>(Between(0, 127));
    const auto exponent = static_cast<int32_t>(Between(-4, 2));
    const int64_t place = PlaceOf(kDepth, at / kColumns, at % kColumns);
    brain[place] = sign << 15 | (127 + exponent) << 7 | digits;
    half[place] = sign << 15 | (15 + exponent) << 10 | digits << 3;
    b[at] = wide[place] = std::bit_cast<float>(static_cast<uint32_t>(brain[place]) << 16);
  }
  Pose(13, kDepth);
  const Floats all = Multiply(b.data());
  ExpectProductBy(b, all, 1e-6);
  for (const int64_t m : {13, 7, 6, 3, 2, 1}) {
    const internal::ThreadCount team(1 + static_cast<int>(m % 2));
    product_.m = m;
    residual_.resize(m * kColumns);
    const Floats first(all.begin(), all.begin() + m * kColumns);
    EXPECT_TRUE(Multiply(b.data()) == first) << m;
    for (const narrow::Codes codes :
         {CodesIn(DType::kFloat32, wide), CodesIn(DType::kBfloat16, brain),
          CodesIn(DType::kFloat16, half)}) {
      EXPECT_TRUE(Multiply(narrow::Panels{codes, kDepth}) == first)
          << m << " rows by " << static_cast<int>(codes.dtype);
    }
  }
}

TEST_P(ProductTest, IntegersOfEightAndFourBitsAreScaledByBlocks) {
  const struct {
    int64_t m, k, block;
    bool nibbles;
  } cases[] = {{1, 203, 32, true}, {3, 70, 16, true},  {8, 2100, 128, true}, {9, 50, 8, true},
               {1, 37, 6, true},   {1, 70, 32, false}, {2, 33, 33, false},   {7, 70, 16, false}};
  for (const auto [m, k, block, nibbles] : cases) {
    SCOPED_TRACE(k);
    const int64_t rows = CeilTo(k, narrow::kNibblesInWord), blocks = CeilDiv(k, block);
    const Floats scales = Normals(blocks * kPadded), zeros = Integers(blocks * kPadded);
    std::vector<uint8_t> codes(rows * kPadded);
    Floats b(k * kColumns);
    for (int64_t at = 0; at < std::ssize(b); ++at) {
      const int64_t row = at / kColumns, column = at % kColumns,
                    code = Between(0, nibbles ? 15 : 255);
      const int64_t place = nibbles ? PlaceOf(rows / 8, row / 8, column) * 4 + row % 8 / 2
                                    : PlaceOf(rows, row, column);
      codes[place] |= code << (nibbles ? row % 2 * 4 : 0);
      const int64_t terms = PlaceOf(blocks, row / block, column);
      b[at] = (static_cast<float>(code) - zeros[terms]) * scales[terms];
    }
    narrow::Panels panels{CodesIn(DType::kUint8, codes),
                          rows,
                          nibbles,
                          block,
                          blocks,
                          CodesIn(DType::kFloat32, scales),
                          CodesIn(DType::kFloat32, zeros)};
    Pose(m, k);
    ExpectProductBy(b, Multiply(panels), 2e-6);
    panels.allows_16_bits = true;
    ExpectProductBy(b, Multiply(panels), 5e-5);
    a_[k / 2] = NAN;
    EXPECT_TRUE(std::isnan(Multiply(panels)[7]));
  }
}

TEST_P(ProductTest, BytesByBytesAreExact) {
  for (int round = 0; round < 24; ++round) {
    const int64_t m = round == 0 ? 101 : Between(1, 14), k = Between(1, 70), n = Between(1, 90);
    const int64_t most = narrow::IntegerProductSaturates() ? 64 : 127;
    std::vector<uint8_t> x(m * k);
    for (uint8_t& each : x) each = round % 3 == 0 ? 255 : Between(0, 255);
    std::vector<int8_t> weights(narrow::BytesOfStrips(k, n));
    const bool adds = round % 2 == 1;
    std::vector<int32_t> y(m * n, 7), expected(m * n, adds ? 7 : 0);
    for (int64_t at = 0; at < k * n; ++at) {
      const auto weight = static_cast<int8_t>(round == 3 ? most : Between(-most, most));
      weights[narrow::PlaceInStrips(k, at / n, at % n)] = weight;
      for (int64_t row = 0; row < m; ++row)
        expected[row * n + at % n] += (x[row * k + at / n] - narrow::kSourceBias) * weight;
    }
    narrow::MultiplyIntegers({m, k, n, x.data(), weights.data(), y.data(), adds});
    EXPECT_EQ(y, expected) << round;
  }
}

INSTANTIATE_TEST_SUITE_P(EachTarget, ProductTest, OnEachTarget::Targets(), OnEachTarget::NameOf);

}  // namespace
}  // namespace aliquot::ops
