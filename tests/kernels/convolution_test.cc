// Each way to convolve against the definition.
#include "kernels/convolution/convolution.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/threads.h"
#include "tests/kernels/each_target.h"

namespace aliquot::ops {
namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int64_t>;

int64_t Count(const Ints& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

class ConvolutionTest : public OnEachTarget {
 protected:
  // The pads may be wider than the window.
  void AddRandomAxis(Convolution& problem) {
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
  float Sum(const Convolution& problem, const float* x, const float* w, int64_t sample,
            int64_t output, int64_t pixel) const {
    const Window& window = problem.window;
    const bool plain = problem.form == Convolution::kFirst;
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
        const int64_t term = plain || problem.form == Convolution::kDepthwise
                                 ? tap * inputs + i
                                 : (i / block * taps + tap) * block + i % block;
        sum += x[(((first + i) / block * height + row) * width + column) * block +
                 (first + i) % block] *
               w[term * lanes_];
      }
    }
    return sum;
  }

  // One element of the source is `special`, which must reach just the outputs that read it.
  void Check(Convolution problem, int threads, bool tiles = false, float special = NAN) {
    const Window& window = problem.window;
    const int64_t pixels = Count(window.output);
    Floats x = Integers(problem.batch * problem.inputs * Count(problem.size));
    x[Between(0, std::ssize(x) - 1)] = special;
    const Floats w =
        Integers(problem.outputs * problem.inputs / problem.groups * Count(window.kernel));
    const Floats bias = Between(0, 1) == 1 ? Integers(problem.outputs) : Floats();
    Floats y = Integers(problem.batch * problem.outputs * pixels), expected = y;
    float largest = 0;
    for (int64_t at = 0; at < std::ssize(y); ++at) {
      const int64_t channel = at / (pixels * lanes_) * lanes_ + at % lanes_;
      const int64_t output = channel % problem.outputs;
      const float sum = Sum(problem, x.data(), w.data(), channel / problem.outputs, output,
                            at / lanes_ % pixels) +
                        (bias.empty() ? 0 : bias[output]) + (problem.accumulates ? y[at] : 0);
      if (std::isfinite(sum)) largest = std::max(largest, std::abs(sum));
      const auto [function, alpha, beta] = problem.activation;
      expected[at] = function == Function::kClip                   ? std::clamp(sum, alpha, beta)
                     : function == Function::kLeakyRelu && sum < 0 ? alpha * sum
                                                                   : sum;
    }
    const internal::ThreadCount team(problem.threads = threads);
    Floats scratch(tiles ? ScratchForWinograd(problem) / sizeof(float) : 0, NAN);
    (tiles ? ConvolveByWinograd : ConvolveDirectly)(
        problem,
        {x.data(), w.data(), bias.empty() ? nullptr : bias.data(), y.data(), scratch.data()});
    const auto same = [&](float a, float b) {
      return a == b || (std::isnan(a) && std::isnan(b)) ||
             (tiles && std::abs(a - b) < 1e-5 * largest);
    };
    EXPECT_TRUE(std::ranges::equal(y, expected, same));
  }

  // A transposed convolution has the windows of a plain one, from its output to its input.
  void CheckPlain(Convolution problem, bool transposed) {
    const Convolution forward = problem;
    const Window& window = forward.window;
    const int64_t inputs = forward.inputs / forward.groups,
                  outputs = forward.outputs / forward.groups;
    const int64_t taps = Count(window.kernel), pixels = Count(window.output),
                  plane = Count(forward.size);
    if (transposed) {
      problem.form = Convolution::kTransposed;
      std::swap(problem.inputs, problem.outputs);
      std::swap(problem.size, problem.window.output);
    }
    const Floats x = Integers(problem.batch * problem.inputs * Count(problem.size));
    const Floats w = Integers(forward.outputs * inputs * taps), bias = Integers(problem.outputs);
    const int64_t y_plane = Count(problem.window.output);
    Floats expected(problem.batch * problem.outputs * y_plane), y(expected.size(), NAN);
    for (int64_t i = 0; i < std::ssize(y); ++i) expected[i] = bias[i / y_plane % problem.outputs];
    for (int64_t pair = 0; pair < pixels * taps; ++pair) {
      int64_t source = 0, stride = 1, pixel = pair / taps, tap = pair % taps;
      bool is_inside = true;
      for (size_t axis = forward.size.size(); axis-- > 0; stride *= forward.size[axis]) {
        const int64_t at = pixel % window.output[axis] * window.strides[axis] -
                           window.pads_before[axis] +
                           tap % window.kernel[axis] * window.dilations[axis];
        is_inside &= at >= 0 && at < forward.size[axis];
        source += at * stride;
        pixel /= window.output[axis];
        tap /= window.kernel[axis];
      }
      for (int64_t channel = 0; is_inside && channel < forward.batch * forward.outputs; ++channel) {
        for (int64_t i = 0; i < inputs; ++i) {
          const int64_t from = (channel / outputs * inputs + i) * plane + source,
                        to = channel * pixels + pair / taps;
          expected[transposed ? from : to] +=
              x[transposed ? to : from] *
              w[(channel % forward.outputs * inputs + i) * taps + pair % taps];
        }
      }
    }
    const internal::ThreadCount team(problem.threads);
    Floats scratch(ScratchToUnfold(problem) / sizeof(float), NAN);
    ConvolveByUnfolding(problem, {x.data(), w.data(), bias.data(), y.data(), scratch.data()});
    EXPECT_EQ(y, expected);
  }

  const int64_t lanes_ = GetParam().lanes;
};

constexpr Activation kActivations[] = {{}, {Function::kClip, 0, 6}, {Function::kLeakyRelu, 0.5}};

TEST_P(ConvolutionTest, HasEveryWindowAndEpilogue) {
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const bool plain = round % 2 == 0;
    const int64_t groups = plain ? 1 : Between(1, 2);
    Convolution problem{.form = plain ? Convolution::kFirst : Convolution::kBlocked,
                        .batch = round % 7 == 0 ? 2 : 1,
                        .inputs = plain ? Between(1, 3) : groups * Between(1, 2) * lanes_,
                        .outputs = groups * Between(1, 5) * lanes_,
                        .groups = groups,
                        .accumulates = Between(0, 1) == 1,
                        .activation = kActivations[round % 3]};
    AddRandomAxis(problem);
    AddRandomAxis(problem);
    Check(problem, 1);
  }
}

TEST_P(ConvolutionTest, ConvolvesEachChannelOnItsOwn) {
  for (int round = 0; round < 30; ++round) {
    SCOPED_TRACE(round);
    const int64_t channels = Between(1, 3) * lanes_;
    Convolution problem{.form = Convolution::kDepthwise,
                        .batch = round % 7 == 0 ? 2 : 1,
                        .inputs = channels,
                        .outputs = channels,
                        .groups = channels,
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

TEST_P(ConvolutionTest, JoinsSlicesOfWeightsAndBandsOfRows) {
  const auto padded = [](int64_t inputs, int64_t outputs, const Ints& size, Activation activation) {
    return Convolution{.form = Convolution::kBlocked,
                       .inputs = inputs,
                       .outputs = outputs,
                       .size = size,
                       .window = {{3, 3}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, size},
                       .accumulates = true,
                       .activation = activation};
  };
  for (const Activation activation : kActivations) {
    Check(padded(304, 2 * lanes_, {3, 4}, activation), 2);
    Check(padded(lanes_, lanes_, {37, 29}, activation), activation == Activation() ? 1 : 3);
  }
}

TEST_P(ConvolutionTest, WinogradKeepsNanAndInfinityInTheirWindows) {
  for (int round = 0; round < 12; ++round) {
    SCOPED_TRACE(round);
    const Ints size = {Between(3, 9), round == 0 ? 130 : Between(3, 14)};
    const Ints before = {Between(0, 2), Between(0, 1)}, after = {Between(0, 1), Between(0, 2)};
    const Ints output = {size[0] + before[0] + after[0] - 2, size[1] + before[1] + after[1] - 2};
    Check({.form = Convolution::kBlocked,
           .batch = round % 4 == 0 ? 2 : 1,
           .inputs = round == 1 ? 144 : Between(1, 3) * lanes_,
           .outputs = Between(1, round == 0 ? 1 : 5) * lanes_,
           .size = size,
           .window = {{3, 3}, {1, 1}, {1, 1}, before, after, output},
           .accumulates = Between(0, 1) == 1,
           .activation = kActivations[round % 3],
           .tile_shift = Between(0, kWinogradTile - 1)},
          1 + round % 3, /*tiles=*/true, round % 2 == 0 ? NAN : kInfinity);
  }
}

TEST_P(ConvolutionTest, UnfoldsAnyRankGroupsAndTransposition) {
  for (int round = 0; round < 48; ++round) {
    SCOPED_TRACE(round);
    const int64_t groups = Between(1, 3);
    Convolution problem{.batch = round % 8 < 2 ? 19 : Between(1, 2),
                        .inputs = groups * Between(1, 3),
                        .outputs = groups * Between(1, 3),
                        .groups = groups,
                        .threads = 1 + round % 3};
    for (int64_t rank = round % 8 < 2 ? 1 : Between(1, 3); rank > 0; --rank) AddRandomAxis(problem);
    CheckPlain(problem, /*transposed=*/round % 2 == 1);
  }
  for (const bool transposed : {false, true}) {
    CheckPlain(
        {.inputs = 2, .outputs = 3, .size = {901}, .window = {{5}, {3}, {1}, {2}, {2}, {301}}},
        transposed);
    CheckPlain(
        {.inputs = 50, .outputs = 200, .size = {3}, .window = {{3}, {1}, {1}, {1}, {1}, {3}}},
        transposed);
    // Long rows, most of which are read where they lie.
    CheckPlain(
        {.inputs = 29, .outputs = 7, .size = {333}, .window = {{5}, {1}, {3}, {6}, {6}, {333}}},
        transposed);
    CheckPlain({.inputs = 4,
                .outputs = 6,
                .size = {4, 210},
                .groups = 2,
                .window = {{3, 2}, {1, 1}, {1, 2}, {1, 1}, {1, 1}, {4, 210}}},
               transposed);
  }
}

INSTANTIATE_TEST_SUITE_P(EachTarget, ConvolutionTest, OnEachTarget::Targets(),
                         OnEachTarget::NameOf);

}  // namespace
}  // namespace aliquot::ops
