// The direct convolution against its definition, on each instruction set that this CPU has. The
// values are small integers, whose sums are exact in any order.
#include "ops/convolution/direct.h"

#include <algorithm>
#include <cmath>
#include <random>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "kernels/convolution/tile.h"
#include "kernels/threads.h"

// After simd.h, which chooses the targets.
#include <hwy/targets.h>

namespace aliquot::ops::dnn {
namespace {

using Floats = std::vector<float>;

class DirectConvolutionTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    lanes_ = simd::ConvolutionLanes();
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  int64_t Between(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random_);
  }

  Floats Integers(int64_t count) {
    Floats values(count);
    for (float& value : values) value = static_cast<float>(Between(-3, 3));
    return values;
  }

  // The pads may be wider than the window.
  void AddRandomAxis(Problem& problem) {
    Window& window = problem.window;
    const int64_t kernel = Between(1, 3), dilation = Between(1, 2), stride = Between(1, 2);
    const int64_t before = Between(0, 3), after = Between(0, 2);
    const int64_t reach = (kernel - 1) * dilation + 1;
    const int64_t size = std::max(Between(1, 6), reach - before - after);
    problem.size.push_back(size);
    window.kernel.push_back(kernel);
    window.strides.push_back(stride);
    window.dilations.push_back(dilation);
    window.pads_before.push_back(before);
    window.pads_after.push_back(after);
    window.output.push_back((size + before + after - reach) / stride + 1);
  }

  // Of one output, without its bias.
  float Sum(const Problem& problem, const float* x, const float* w, int64_t sample, int64_t output,
            int64_t pixel) const {
    const Window& window = problem.window;
    const bool plain = problem.form == Form::kFirstConv;
    const int64_t height = problem.size[0], width = problem.size[1];
    const int64_t inputs = problem.inputs / problem.groups;
    const int64_t taps = window.kernel[0] * window.kernel[1], block = plain ? 1 : lanes_;
    const int64_t first =
        sample * problem.inputs + output / (problem.outputs / problem.groups) * inputs;
    w += output / lanes_ * inputs * taps * lanes_ + output % lanes_;
    float sum = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t row = pixel / window.output[1] * window.strides[0] - window.pads_before[0] +
                          tap / window.kernel[1] * window.dilations[0];
      const int64_t column = pixel % window.output[1] * window.strides[1] - window.pads_before[1] +
                             tap % window.kernel[1] * window.dilations[1];
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      for (int64_t i = 0; i < inputs; ++i) {
        const int64_t term = plain || problem.form == Form::kDepthwiseConv
                                 ? tap * inputs + i
                                 : (i / block * taps + tap) * block + i % block;
        sum += x[(((first + i) / block * height + row) * width + column) * block +
                 (first + i) % block] *
               w[term * lanes_];
      }
    }
    return sum;
  }

  // One element of the source is NaN, which must reach just the outputs that read it.
  void Check(const Problem& problem, int threads) {
    const Window& window = problem.window;
    const int64_t pixels = window.output[0] * window.output[1];
    Floats x = Integers(problem.batch * problem.inputs * problem.size[0] * problem.size[1]);
    x[Between(0, std::ssize(x) - 1)] = NAN;
    const Floats w = Integers(problem.outputs * problem.inputs / problem.groups * window.kernel[0] *
                              window.kernel[1]);
    const Floats bias = Integers(problem.outputs);
    Floats y = Integers(problem.batch * problem.outputs * pixels), expected = y;
    for (int64_t at = 0; at < std::ssize(y); ++at) {
      const int64_t channel = at / (pixels * lanes_) * lanes_ + at % lanes_;
      const int64_t output = channel % problem.outputs;
      const float sum = Sum(problem, x.data(), w.data(), channel / problem.outputs, output,
                            at / lanes_ % pixels) +
                        (problem.has_bias ? bias[output] : 0) + (problem.accumulates ? y[at] : 0);
      const auto [function, alpha, beta] = problem.activation;
      expected[at] = function == Function::kClip                   ? std::clamp(sum, alpha, beta)
                     : function == Function::kLeakyRelu && sum < 0 ? alpha * sum
                                                                   : sum;
    }
    const internal::ThreadCount team(threads);
    DirectConvolution(problem)->Run(x.data(), w.data(), problem.has_bias ? bias.data() : nullptr,
                                    y.data(), nullptr);
    const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    EXPECT_TRUE(std::ranges::equal(y, expected, same));
  }

  int64_t lanes_ = 0;
  std::mt19937_64 random_;
};

constexpr Activation kActivations[] = {{}, {Function::kClip, 0, 6}, {Function::kLeakyRelu, 0.5}};

TEST_P(DirectConvolutionTest, HasEveryWindowAndEpilogue) {
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const bool plain = round % 2 == 0;
    const int64_t groups = plain ? 1 : Between(1, 2);
    Problem problem{.form = plain ? Form::kFirstConv : Form::kBlockedConv,
                    .batch = round % 7 == 0 ? 2 : 1,
                    .inputs = plain ? Between(1, 3) : groups * Between(1, 2) * lanes_,
                    .outputs = groups * Between(1, 5) * lanes_,
                    .groups = groups,
                    .has_bias = Between(0, 1) == 1,
                    .accumulates = Between(0, 1) == 1,
                    .activation = kActivations[round % 3]};
    AddRandomAxis(problem);
    AddRandomAxis(problem);
    Check(problem, 1);
  }
}

TEST_P(DirectConvolutionTest, ConvolvesEachChannelOnItsOwn) {
  for (int round = 0; round < 30; ++round) {
    SCOPED_TRACE(round);
    const int64_t channels = Between(1, 3) * lanes_;
    Problem problem{.form = Form::kDepthwiseConv,
                    .batch = round % 7 == 0 ? 2 : 1,
                    .inputs = channels,
                    .outputs = channels,
                    .groups = channels,
                    .has_bias = Between(0, 1) == 1,
                    .accumulates = Between(0, 1) == 1,
                    .activation = kActivations[round % 3]};
    if (round < 4) {
      const int64_t stride = 1 + round % 2;
      problem.size = {25, 33};
      problem.window = {{3, 3}, {stride, stride}, {1, 1},
                        {1, 1}, {1, 1},           {24 / stride + 1, 32 / stride + 1}};
    } else {
      AddRandomAxis(problem);
      AddRandomAxis(problem);
    }
    Check(problem, round < 2 ? 2 : 1);
  }
}

TEST_P(DirectConvolutionTest, JoinsSlicesOfWeightsAndBandsOfRows) {
  const auto padded = [](int64_t inputs, int64_t outputs, const Ints& size, Activation activation) {
    return Problem{.form = Form::kBlockedConv,
                   .inputs = inputs,
                   .outputs = outputs,
                   .size = size,
                   .window = {{3, 3}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, size},
                   .has_bias = true,
                   .accumulates = true,
                   .activation = activation};
  };
  for (const Activation activation : kActivations) {
    Check(padded(304, 2 * lanes_, {3, 4}, activation), 2);
    Check(padded(lanes_, lanes_, {37, 29}, activation), activation == Activation() ? 1 : 3);
  }
}

INSTANTIATE_TEST_SUITE_P(EachTarget, DirectConvolutionTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

}  // namespace
}  // namespace aliquot::ops::dnn
