// A task makes a band of rows of a few blocks of channels. It goes through the weights in slices
// that stay in the cache while all its pixels go past them. The band is cut into rectangles within
// which the padding hides the same taps, so that nothing is tested or multiplied for the padding.
#include <algorithm>

#include <absl/container/inlined_vector.h>

#include "kernels/convolution/convolution.h"
#include "kernels/convolution/tile.h"
#include "kernels/sizes.h"
#include "kernels/threads.h"

namespace aliquot::ops {
namespace {

// A band's source and output stay in the cache, unless that leaves too few pixels for its weights.
constexpr int64_t kElementsInBand = 96 << 10;
constexpr int64_t kPixelsInBand = 400;
constexpr int64_t kLeastPixelsInBand = 48;  // Where more bands are made for the threads' sake.
constexpr int64_t kTasksPerThread = 4;
constexpr int64_t kTermsInSlice = 640;
constexpr int64_t kElementsInDepthwiseTask = 8 << 10;  // Small planes go together.

// Neighbouring outputs along one axis that have the same taps inside the source.
struct Stretch {
  int64_t first = 0;
  int64_t count = 0;
  int64_t first_tap = 0;
  int64_t taps = 0;
};
using Stretches = absl::InlinedVector<Stretch, 8>;

Stretches StretchesAlong(const Convolution& problem, int axis) {
  const Window& window = problem.window;
  Stretches stretches;
  for (int64_t at = 0; at < window.output[axis]; ++at) {
    const int64_t start = at * window.strides[axis] - window.pads_before[axis];
    const auto taps_below = [&](int64_t limit) {
      return std::min(CeilDiv(std::max<int64_t>(limit - start, 0), window.dilations[axis]),
                      window.kernel[axis]);
    };
    const int64_t first_tap = taps_below(0), taps = taps_below(problem.size[axis]) - first_tap;
    if (stretches.empty() || stretches.back().first_tap != first_tap ||
        stretches.back().taps != taps) {
      stretches.push_back({at, 0, first_tap, taps});
    }
    ++stretches.back().count;
  }
  return stretches;
}

// One call of a convolution, with all that follows from its sizes.
class DirectRun {
 public:
  DirectRun(const Convolution& problem, const float* x, const float* w, const float* bias, float* y)
      : problem_(problem), x_(x), w_(w), bias_(bias), y_(y) {}

  void Run() const {
    const int64_t columns = window_.output[1], rows = window_.output[0];
    const int64_t teams = CeilDiv(output_blocks_, most_blocks_);
    const int64_t images = problem_.batch * groups_;
    const int threads = internal::TeamSize();
    const int64_t for_threads =
        threads == 1 ? 1 : CeilDiv(kTasksPerThread * threads, images * teams);
    const int64_t elements_in_pixel = planes_ * x_pixel_ * window_.strides[0] * window_.strides[1] +
                                      std::min(most_blocks_, output_blocks_) * lanes_;
    const int64_t pixels_in_band = std::max(kPixelsInBand, kElementsInBand / elements_in_pixel);
    const int64_t bands =
        std::clamp<int64_t>(std::max(rows * columns / pixels_in_band,
                                     std::min(for_threads, rows * columns / kLeastPixelsInBand)),
                            1, rows);
    const int64_t cost = CeilDiv(rows, bands) * columns * w_block_step_ * most_blocks_ / 8;
    ParallelFor(images * bands * teams, cost, [&](int64_t begin, int64_t end) {
      const auto first_block = [&](int64_t team) { return team * output_blocks_ / teams; };
      for (int64_t task = begin; task < end; ++task) {
        const int64_t team = task % teams, band = task / teams % bands;
        Make({.image = task / teams / bands,
              .first_row = band * rows / bands,
              .end_row = (band + 1) * rows / bands,
              .first_block = first_block(team),
              .blocks = first_block(team + 1) - first_block(team),
              .next_block = first_block((team + 1) % teams)});
      }
    });
  }

 private:
  struct Task {
    int64_t image;  // Each group of each sample is one.
    int64_t first_row, end_row;
    int64_t first_block, blocks;
    int64_t next_block;  // The first of the task after it.
  };
  using Runs = absl::InlinedVector<simd::Displacement, 160>;

  void Make(const Task& task) const {
    const int64_t group_block = task.image % groups_ * output_blocks_;
    const auto weights_of = [&](int64_t block) {
      return w_ + (group_block + block) * w_block_step_;
    };
    const int64_t y_row_step = window_.output[1] * lanes_;
    simd::ConvolutionPatch patch{.blocks = task.blocks,
                                 .whole_blocks = !plain_ && !depthwise_,
                                 .depthwise = depthwise_,
                                 .x_row_step = window_.strides[0] * x_row_,
                                 .x_column_step = window_.strides[1] * x_pixel_,
                                 .x_block_step = x_plane_,
                                 .w = weights_of(task.first_block),
                                 .w_block_step = w_block_step_,
                                 .y_row_step = y_row_step,
                                 .y_block_step = window_.output[0] * y_row_step};
    float* const y = y_ + (task.image * output_blocks_ + task.first_block) * patch.y_block_step;
    const auto [function, alpha, beta] = problem_.activation;
    Runs runs;
    for (int64_t first = 0; first < planes_; first += planes_in_slice_) {
      const int64_t end = std::min(first + planes_in_slice_, planes_);
      const bool is_last = end == planes_;
      patch.bias = first == 0 && bias_ != nullptr
                       ? bias_ + (group_block + task.first_block) * lanes_
                       : nullptr;
      patch.adds = first > 0 || problem_.accumulates;
      if (is_last && function == Function::kClip) patch.least = alpha, patch.most = beta;
      const auto next = reinterpret_cast<uintptr_t>(is_last ? weights_of(task.next_block)
                                                            : patch.w + end * w_plane_);
      simd::UpcomingWeights upcoming{next, next + planes_in_slice_ * w_plane_ * sizeof(float),
                                     task.blocks};
      for (const Stretch& rows : row_stretches_) {
        const int64_t top = std::max(rows.first, task.first_row);
        patch.rows = std::min(rows.first + rows.count, task.end_row) - top;
        if (patch.rows <= 0) continue;
        for (const Stretch& columns : column_stretches_) {
          patch.columns = columns.count;
          patch.y = y + top * y_row_step + columns.first * lanes_;
          ListRuns(runs, rows, columns, first, end);
          patch.runs = runs;
          AimAtSource(patch, task, top, rows, columns);
          simd::Convolve(patch, upcoming);
        }
      }
    }
    if (function == Function::kNone || function == Function::kClip) return;
    for (int64_t block = 0; block < task.blocks; ++block) {
      float* const done = y + block * patch.y_block_step + task.first_row * y_row_step;
      simd::Activate(problem_.activation, done, done, (task.end_row - task.first_row) * y_row_step);
    }
  }

  // A run is one tap of one plane.
  void ListRuns(Runs& runs, const Stretch& rows, const Stretch& columns, int64_t first_plane,
                int64_t end_plane) const {
    runs.resize((end_plane - first_plane) * rows.taps * columns.taps);
    simd::Displacement* run = runs.data();
    for (int64_t plane = first_plane; plane < end_plane; ++plane) {
      for (int64_t i = 0; i < rows.taps; ++i) {
        const int64_t x = plane * x_plane_ + i * window_.dilations[0] * x_row_;
        const int64_t tap = (rows.first_tap + i) * window_.kernel[1] + columns.first_tap;
        for (int64_t j = 0; j < columns.taps; ++j) {
          *run++ = {x + j * window_.dilations[1] * x_pixel_, plane * w_plane_ + (tap + j) * w_tap_};
        }
      }
    }
  }

  // At the first tap of the patch's first pixel. A patch that lies in the padding reads nothing.
  void AimAtSource(simd::ConvolutionPatch& patch, const Task& task, int64_t top,
                   const Stretch& rows, const Stretch& columns) const {
    const auto coordinate = [&](int axis, int64_t output, int64_t tap) {
      return output * window_.strides[axis] - window_.pads_before[axis] +
             tap * window_.dilations[axis];
    };
    const int64_t plane =
        depthwise_ ? task.image * output_blocks_ + task.first_block : task.image * planes_;
    patch.x = x_ + plane * x_plane_;
    if (patch.runs.empty()) return;
    patch.x += coordinate(0, top, rows.first_tap) * x_row_ +
               coordinate(1, columns.first, columns.first_tap) * x_pixel_;
  }

  const Convolution& problem_;
  const float* const x_;
  const float* const w_;
  const float* const bias_;
  float* const y_;
  const Window& window_ = problem_.window;
  const Stretches row_stretches_ = StretchesAlong(problem_, 0);
  const Stretches column_stretches_ = StretchesAlong(problem_, 1);
  const bool plain_ = problem_.form == Convolution::kFirst;
  const bool depthwise_ = problem_.form == Convolution::kDepthwise;
  const int64_t groups_ = depthwise_ ? 1 : problem_.groups;
  const int64_t lanes_ = BlockSize();
  const int64_t taps_ = window_.kernel[0] * window_.kernel[1];
  // Distances in the source, whose planes are channels if it is plain and blocks if not.
  const int64_t x_pixel_ = plain_ ? 1 : lanes_;
  const int64_t x_row_ = problem_.size[1] * x_pixel_;
  const int64_t x_plane_ = problem_.size[0] * x_row_;
  const int64_t most_blocks_ =
      depthwise_ ? CeilDiv(kElementsInDepthwiseTask, std::max<int64_t>(x_plane_, 1))
                 : CurrentTarget().tile_vectors;
  const int64_t planes_ =
      depthwise_ ? 1 : problem_.inputs / groups_ / x_pixel_;  // For each output.
  const int64_t terms_in_run_ = depthwise_ ? 1 : x_pixel_;
  const int64_t output_blocks_ = problem_.outputs / groups_ / lanes_;  // Of one group.
  // Distances in the weights.
  const int64_t w_tap_ = (plain_ ? planes_ : terms_in_run_) * lanes_;
  const int64_t w_plane_ = plain_ ? lanes_ : taps_ * w_tap_;
  const int64_t w_block_step_ = planes_ * terms_in_run_ * taps_ * lanes_;
  const int64_t planes_in_slice_ =
      CeilDiv(planes_, CeilDiv(planes_ * terms_in_run_ * taps_, kTermsInSlice));
};

}  // namespace

void ConvolveDirectly(const Convolution& problem, const ConvolutionOperands& operands) {
  DirectRun(problem, operands.x, operands.w, operands.bias, operands.y).Run();
}

}  // namespace aliquot::ops
