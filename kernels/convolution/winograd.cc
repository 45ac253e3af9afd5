// F(4×4, 3×3), after Lavin and Gray (arXiv 1509.09308): a tile of 6×6 inputs and the weights are
// each transformed to 36 numbers, which are multiplied pairwise and summed over the channels. That
// is 36 products of matrices, with a quarter of the work. The weights are transformed in scratch,
// again for each few dozen tiles, so they stay their size.
#include <algorithm>
#include <cmath>

#include "kernels/convolution/convolution.h"
#include "kernels/product/tile.h"
#include "kernels/sizes.h"
#include "kernels/threads.h"

#ifndef ALIQUOT_WINOGRAD_PLAN
#define ALIQUOT_WINOGRAD_PLAN
namespace aliquot::ops::winograd {

constexpr int64_t kOut = kWinogradTile, kIn = kOut + 2, kTerms = kIn * kIn;
constexpr int64_t kLineFloats = 16;
constexpr int64_t kMostDepth = 64;
// A task's tiles stay in the cache, unless that leaves too few to pay for the weights' transform.
constexpr int64_t kFloatsOfTiles = 96 << 10;
constexpr int64_t kLeastTiles = 24, kMostTiles = 48, kTilesToSaveScratch = 12;

struct Plan {
  explicit Plan(const Convolution& problem)
      : across(CeilDiv(problem.window.output[1], kOut)),
        in_image(across * CeilDiv(problem.tile_shift + problem.window.output[0], kOut)),
        all(problem.batch * in_image),
        depth(EvenPart(problem.inputs / BlockSize(), kMostDepth / BlockSize()) * BlockSize()),
        slices(CeilDiv(problem.inputs, depth)),
        width(std::max(kLineFloats, 2 * BlockSize())),
        strips(CeilDiv(problem.outputs, width)) {
    const int64_t most =
        problem.saves_scratch
            ? kTilesToSaveScratch
            : std::clamp(kFloatsOfTiles / kTerms / problem.inputs, kLeastTiles, kMostTiles);
    groups = CeilDiv(all, most);
    if (groups >= problem.threads) {
      groups = std::min(all, CeilTo(groups, problem.threads));
    } else {
      shares = std::min<int64_t>(strips, problem.threads);
    }
    workers = std::min<int64_t>(problem.threads, groups * shares);
    // A line more, so that the 36 matrices do not share sets of the cache.
    const auto stride = [](int64_t floats) {
      return CeilTo(floats, 2 * kLineFloats) + kLineFloats;
    };
    x_stride = stride(CeilDiv(all, groups) * depth);
    w_stride = stride(depth * width);
    y_stride = stride(CeilDiv(all, groups) * width);
  }

  int64_t worker_floats() const { return kTerms * (slices * x_stride + w_stride + y_stride); }

  const int64_t across, in_image, all;  // Tiles.
  const int64_t depth, slices;          // Of the input channels.
  const int64_t width, strips;          // Of the output channels.
  int64_t groups = 0;                   // Of tiles. A task has one, and a share of the strips.
  int64_t shares = 1;
  int64_t workers = 0;
  int64_t x_stride = 0, w_stride = 0, y_stride = 0;  // From one of the 36 matrices to the next.
};

}  // namespace aliquot::ops::winograd
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/convolution/winograd.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace aliquot::ops::winograd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, simd::kMaxLanes>;
using Vector = hn::Vec<Floats>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());

// The points are 0, ±kA, ±kB and infinity. These round several times less than 1 and 2 do.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;

HWY_INLINE Vector Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vector value, float* to) { hn::StoreU(value, Floats(), to); }
HWY_INLINE Vector Times(float a, Vector x) { return hn::Mul(hn::Set(Floats(), a), x); }
HWY_INLINE Vector AddTimes(Vector y, float a, Vector x) {
  return hn::MulAdd(hn::Set(Floats(), a), x, y);
}

// Each of these three transforms one row or column of vectors, which lie the given steps apart.
HWY_INLINE void TransformInputs(const float* x, int64_t step, float* y, int64_t y_step) {
  const Vector x1 = Load(x + step), x2 = Load(x + 2 * step), x3 = Load(x + 3 * step),
               x4 = Load(x + 4 * step);
  const Vector even_a = AddTimes(x4, -kBB, x2), odd_a = AddTimes(x3, -kBB, x1);
  const Vector even_b = AddTimes(x4, -kAA, x2), odd_b = AddTimes(x3, -kAA, x1);
  Store(AddTimes(AddTimes(x4, -(kAA + kBB), x2), kAA * kBB, Load(x)), y);
  Store(AddTimes(even_a, kA, odd_a), y + y_step);
  Store(AddTimes(even_a, -kA, odd_a), y + 2 * y_step);
  Store(AddTimes(even_b, kB, odd_b), y + 3 * y_step);
  Store(AddTimes(even_b, -kB, odd_b), y + 4 * y_step);
  Store(AddTimes(AddTimes(Load(x + 5 * step), -(kAA + kBB), x3), kAA * kBB, x1), y + 5 * y_step);
}

// Without the factor of each point, which TransformOutputs applies, to fewer numbers.
HWY_INLINE void TransformWeights(const float* w, int64_t step, float* y, int64_t y_step) {
  const Vector w0 = Load(w), w1 = Load(w + step), w2 = Load(w + 2 * step);
  const Vector even_a = AddTimes(w0, kAA, w2), even_b = AddTimes(w0, kBB, w2);
  Store(w0, y);
  Store(AddTimes(even_a, kA, w1), y + y_step);
  Store(AddTimes(even_a, -kA, w1), y + 2 * y_step);
  Store(AddTimes(even_b, kB, w1), y + 3 * y_step);
  Store(AddTimes(even_b, -kB, w1), y + 4 * y_step);
  Store(w2, y + 5 * y_step);
}

HWY_INLINE void TransformOutputs(const float* m, int64_t step, float* y, int64_t y_step) {
  constexpr float kOfZero = 1 / (kAA * kBB);
  constexpr float kOfA = 1 / (2 * kAA * (kAA - kBB)), kOfB = 1 / (2 * kBB * (kBB - kAA));
  const Vector m1 = Load(m + step), m2 = Load(m + 2 * step), m3 = Load(m + 3 * step),
               m4 = Load(m + 4 * step);
  const Vector even_a = hn::Add(m1, m2), odd_a = hn::Sub(m1, m2);
  const Vector even_b = hn::Add(m3, m4), odd_b = hn::Sub(m3, m4);
  Store(AddTimes(AddTimes(Times(kOfZero, Load(m)), kOfA, even_a), kOfB, even_b), y);
  Store(AddTimes(Times(kOfA * kA, odd_a), kOfB * kB, odd_b), y + y_step);
  Store(AddTimes(Times(kOfA * kAA, even_a), kOfB * kBB, even_b), y + 2 * y_step);
  Store(AddTimes(AddTimes(Load(m + 5 * step), kOfA * kAA * kA, odd_a), kOfB * kBB * kB, odd_b),
        y + 3 * y_step);
}

// It may point past any object.
HWY_INLINE void Prefetch(const float* base, int64_t floats) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + floats * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(*-int-to-ptr)
}

class Worker {
 public:
  Worker(const Convolution& problem, const Plan& plan, const ConvolutionOperands& operands,
         float* scratch)
      : problem_(problem), plan_(plan), operands_(operands), x_terms_(scratch) {}

  void Run(int64_t task) {
    const int64_t group = task % plan_.groups, share = task / plan_.groups;
    const int64_t first = plan_.all * group / plan_.groups;
    count_ = plan_.all * (group + 1) / plan_.groups - first;
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t at = (first + i) % plan_.in_image;
      tiles_[i] = {(first + i) / plan_.in_image, at / plan_.across * kOut - problem_.tile_shift,
                   at % plan_.across * kOut};
    }
    for (int64_t input = 0; input < problem_.inputs; input += kLineFloats) SpreadInputs(input);
    for (int64_t strip = plan_.strips * share / plan_.shares;
         strip < plan_.strips * (share + 1) / plan_.shares; ++strip) {
      const int64_t output = strip * plan_.width;
      const int64_t columns = std::min(plan_.width, problem_.outputs - output);
      for (int64_t slice = 0; slice < plan_.slices; ++slice) Multiply(slice, output, columns);
      for (int64_t j = 0; j < columns; j += kLanes) GatherOutputs(output + j, y_terms_ + j);
    }
  }

 private:
  struct Tile {
    int64_t sample, row, column;  // Of its first output.
  };

  const float* SourceOf(const Tile& tile, int64_t input) const {
    return operands_.x + (tile.sample * problem_.inputs + input) * height_ * width_;
  }
  const float* WeightsOf(int64_t output, int64_t input) const {
    return operands_.w + (output * problem_.inputs + input * kLanes) * 9;
  }

  // Copies a tile that reaches into the padding.
  HWY_NOINLINE void CopyEdge(const float* plane, int64_t top, int64_t left, float* to) const {
    for (int64_t row = top; row < top + kIn; ++row) {
      for (int64_t column = left; column < left + kIn; ++column, to += kLanes) {
        const bool is_inside = row >= 0 && row < height_ && column >= 0 && column < width_;
        Store(is_inside ? Load(plane + (row * width_ + column) * kLanes) : hn::Zero(Floats()), to);
      }
    }
  }

  // Transforms as many channels of each tile as fill a line of the cache.
  HWY_NOINLINE void SpreadInputs(int64_t first) const {
    const int64_t stride = plan_.x_stride, depth = plan_.depth;
    const int64_t blocks = std::min(kLineFloats, problem_.inputs - first) / kLanes;
    float* targets[kLineFloats / kLanes];
    for (int64_t j = 0; j < blocks; ++j) {
      const int64_t input = first + j * kLanes;
      targets[j] = x_terms_ + input / depth * kTerms * stride + input % depth;
    }
    HWY_ALIGN float edge[kTerms * kLanes], half[kTerms * kLanes];
    for (int64_t t = 0; t < count_; ++t) {
      const int64_t top = tiles_[t].row - pad_top_, left = tiles_[t].column - pad_left_;
      const bool is_inside = top >= 0 && top + kIn <= height_ && left >= 0 && left + kIn <= width_;
      const int64_t row_step = (is_inside ? width_ : kIn) * kLanes;
      for (int64_t j = 0; j < blocks; ++j) {
        const float* const plane = SourceOf(tiles_[t], first + j * kLanes);
        if (!is_inside) CopyEdge(plane, top, left, edge);
        const float* const x = is_inside ? plane + (top * width_ + left) * kLanes : edge;
#pragma GCC unroll 6
        for (int64_t i = 0; i < kIn; ++i) {
          for (int64_t ahead = 0; ahead < kOut * kLanes; ahead += kLineFloats) {
            Prefetch(x, i * row_step + (kIn + 2 * kOut) * kLanes + ahead);
          }
          TransformInputs(x + i * row_step, kLanes, half + i * kIn * kLanes, kLanes);
        }
        for (int64_t i = 0; i < kIn; ++i) {
          TransformInputs(half + i * kLanes, kIn * kLanes, targets[j] + t * depth + i * stride,
                          kIn * stride);
        }
      }
    }
  }

  HWY_NOINLINE void SpreadWeights(int64_t input, int64_t depth, int64_t output,
                                  int64_t columns) const {
    constexpr int64_t kTap = kLanes * kLanes;
    const int64_t stride = plan_.w_stride;
    HWY_ALIGN float half[3 * kIn * kLanes];
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < columns; j += kLanes) {
        const float* const w = WeightsOf(output + j, input + k - k % kLanes) + k % kLanes * kLanes;
#pragma GCC unroll 3
        for (int64_t i = 0; i < 3; ++i)
          TransformWeights(w + i * 3 * kTap, kTap, half + i * kIn * kLanes, kLanes);
        float* const target = w_terms_ + k * plan_.width + j;
#pragma GCC unroll 6
        for (int64_t i = 0; i < kIn; ++i) {
          TransformWeights(half + i * kLanes, kIn * kLanes, target + i * stride, kIn * stride);
        }
      }
    }
  }

  void Multiply(int64_t slice, int64_t output, int64_t columns) const {
    const int64_t input = slice * plan_.depth,
                  depth = std::min(plan_.depth, problem_.inputs - input);
    SpreadWeights(input, depth, output, columns);
    simd::PanelProduct product{.rows = count_,
                               .depth = depth,
                               .columns = columns,
                               .a_stride = plan_.depth,
                               .b_stride = plan_.width,
                               .y_stride = plan_.width,
                               .adds = slice > 0};
    // Meanwhile the next weights are fetched, a share of one block's with each product.
    const bool is_last = slice + 1 == plan_.slices;
    const int64_t next_output = is_last ? output + columns : output, blocks = plan_.width / kLanes;
    const int64_t share = CeilDiv(plan_.depth * 9 * kLanes, kTerms / blocks);
    for (int64_t term = 0; term < kTerms; ++term) {
      product.a = x_terms_ + (slice * kTerms + term) * plan_.x_stride;
      product.b = w_terms_ + term * plan_.w_stride;
      product.y = y_terms_ + term * plan_.y_stride;
      const int64_t block = next_output + term % blocks * kLanes;
      product.next_bytes =
          block < problem_.outputs ? share * static_cast<int64_t>(sizeof(float)) : 0;
      if (product.next_bytes > 0)
        product.next = WeightsOf(block, is_last ? 0 : input + depth) + term / blocks * share;
      simd::MultiplyPanel(product);
    }
  }

  // The definition, for a tile in which the transforms have spread a NaN or an infinity.
  HWY_NOINLINE void ConvolveExactly(const Tile& tile, int64_t output, float* sums) const {
    std::fill_n(sums, kOut * kOut * kLanes, 0.0f);
    for (int64_t at = 0; at < kOut * kOut * 9; ++at) {
      const int64_t pixel = at / 9, tap = at % 9;
      const int64_t row = tile.row + pixel / kOut + tap / 3 - pad_top_;
      const int64_t column = tile.column + pixel % kOut + tap % 3 - pad_left_;
      if (row < 0 || row >= height_ || column < 0 || column >= width_) continue;
      Vector sum = Load(sums + pixel * kLanes);
      for (int64_t input = 0; input < problem_.inputs; input += kLanes) {
        const float* const x = SourceOf(tile, input) + (row * width_ + column) * kLanes;
        const float* const w = WeightsOf(output, input) + tap * kLanes * kLanes;
        for (int64_t k = 0; k < kLanes; ++k) sum = AddTimes(sum, x[k], Load(w + k * kLanes));
      }
      Store(sum, sums + pixel * kLanes);
    }
  }

  // Finishes one block of channels of each tile.
  HWY_NOINLINE void GatherOutputs(int64_t output, const float* terms) const {
    const Floats d;
    const int64_t height = problem_.window.output[0], width = problem_.window.output[1];
    const int64_t stride = plan_.y_stride;
    const Activation activation = problem_.activation;
    const bool clips = activation.function == Function::kClip, adds = problem_.accumulates;
    const Vector least = hn::Set(d, clips ? activation.alpha : -kInfinity);
    const Vector most = hn::Set(d, clips ? activation.beta : kInfinity);
    const Vector bias = operands_.bias != nullptr ? Load(operands_.bias + output) : hn::Zero(d);
    HWY_ALIGN float half[kOut * kIn * kLanes], sums[kOut * kOut * kLanes];
    for (int64_t t = 0; t < count_; ++t, terms += plan_.width) {
      const Tile tile = tiles_[t];
      const int64_t top = std::max<int64_t>(tile.row, 0);
      float* const y = operands_.y + (tile.sample * problem_.outputs + output) * height * width +
                       (top * width + tile.column) * kLanes;
      for (int64_t i = 0; i < kIn; ++i) {
        TransformOutputs(terms + i * stride, kIn * stride, half + i * kLanes, kIn * kLanes);
      }
      Vector total = hn::Zero(d);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kOut; ++i) {
        for (int64_t ahead = 0; ahead < kOut * kLanes; ahead += kLineFloats) {
          Prefetch(y, (i * width + 3 * kOut) * kLanes + ahead);
        }
        float* const row = sums + i * kOut * kLanes;
        TransformOutputs(half + i * kIn * kLanes, kLanes, row, kLanes);
        total = hn::Add(total, hn::Add(hn::Add(Load(row), Load(row + kLanes)),
                                       hn::Add(Load(row + 2 * kLanes), Load(row + 3 * kLanes))));
      }
      if (!hn::AllTrue(d, hn::Lt(hn::Abs(total), hn::Set(d, kInfinity))))
        ConvolveExactly(tile, output, sums);
      const int64_t rows = std::min(kOut, height - tile.row),
                    columns = std::min(kOut, width - tile.column);
      for (int64_t i = top - tile.row; i < rows; ++i) {
        float* const row = y + (tile.row + i - top) * width * kLanes;
        for (int64_t j = 0; j < columns; ++j) {
          Vector sum = hn::Add(Load(sums + (i * kOut + j) * kLanes), bias);
          if (adds) sum = hn::Add(sum, Load(row + j * kLanes));
          sum = hn::IfThenElse(hn::Lt(sum, least), least, sum);
          Store(hn::IfThenElse(hn::Gt(sum, most), most, sum), row + j * kLanes);
        }
        if (!clips && activation.function != Function::kNone)
          simd::Activate(activation, row, row, columns * kLanes);
      }
    }
  }

  const Convolution& problem_;
  const Plan plan_;
  const ConvolutionOperands operands_;
  float* const x_terms_;  // [slice, term, tile, depth]
  float* const w_terms_ =
      x_terms_ + kTerms * plan_.slices * plan_.x_stride;       // [term, depth, width]
  float* const y_terms_ = w_terms_ + kTerms * plan_.w_stride;  // [term, tile, width]
  const int64_t height_ = problem_.size[0], width_ = problem_.size[1];
  const int64_t pad_top_ = problem_.window.pads_before[0],
                pad_left_ = problem_.window.pads_before[1];
  Tile tiles_[kMostTiles];
  int64_t count_ = 0;
};

void RunTasks(const Convolution& problem, const Plan& plan, const ConvolutionOperands& operands,
              int64_t first_worker, int64_t end_worker) {
  Worker worker(problem, plan, operands, operands.scratch + first_worker * plan.worker_floats());
  const int64_t tasks = plan.groups * plan.shares;
  for (int64_t task = tasks * first_worker / plan.workers; task < tasks * end_worker / plan.workers;
       ++task) {
    worker.Run(task);
  }
}

}  // namespace aliquot::ops::winograd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace aliquot::ops {
namespace winograd {

HWY_EXPORT(RunTasks);

void Convolve(const Convolution& problem, const ConvolutionOperands& operands) {
  const Plan plan(problem);
  ParallelFor(plan.workers, plan.all * problem.inputs * problem.outputs,
              [&](int64_t begin, int64_t end) {
                HWY_DYNAMIC_DISPATCH(RunTasks)(problem, plan, operands, begin, end);
              });
}

}  // namespace winograd

int64_t LeastPixelsForWinograd(int64_t inputs, int64_t outputs) {
  // Layers with fewer are often masks and counts, whose sums should stay exact.
  constexpr int64_t kLeastChannels = 16;
  // In multiplications: to transform a channel of a tile, and a weight that comes from memory.
  constexpr double kPerChannel = 400, kPerWeight = 300;
  constexpr double kPixelsInTile = 13;  // Those at the edges are not full.
  if (std::min(inputs, outputs) < kLeastChannels) return 0;
  const auto in = static_cast<double>(inputs), out = static_cast<double>(outputs);
  const double tile = winograd::kTerms + kPerChannel * (in + out) / (in * out);
  const double saved_by_pixel = 9 - tile / kPixelsInTile;
  return saved_by_pixel > 0 ? std::llround(kPerWeight / saved_by_pixel) : 0;
}

size_t ScratchForWinograd(const Convolution& problem) {
  const winograd::Plan plan(problem);
  return plan.workers * plan.worker_floats() * sizeof(float);
}

void ConvolveByWinograd(const Convolution& problem, const ConvolutionOperands& operands) {
  winograd::Convolve(problem, operands);
}

}  // namespace aliquot::ops
#endif
