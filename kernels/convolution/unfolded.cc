// Multiplies the weights, as rows, by the windows of a few output pixels at a time, as columns.
// A transposed convolution is several of these: each phase of its stride has taps of its own.
#include <algorithm>
#include <functional>
#include <numeric>

#include <absl/container/inlined_vector.h>

#include "kernels/convolution/convolution.h"
#include "kernels/convolution/tile.h"
#include "kernels/product/tile.h"
#include "kernels/sizes.h"
#include "kernels/threads.h"

namespace aliquot::ops {
namespace {

// A task's outputs, and the weights of one pass over them, stay in the second cache.
constexpr int64_t kSpanColumns = 4 * kPanelWidth;
constexpr int64_t kMostBandRows = 192;
constexpr int64_t kMostUnfoldedDepth = 128;
constexpr int64_t kLine = 16;
constexpr int64_t kMostRowsNotUnfolded = 64;  // More pay for a dense copy.
// Channels that lie a multiple of this apart would drive one another from the first cache.
constexpr int64_t kFloatsThatShareSets = 128;

using Point = absl::InlinedVector<int64_t, 3>;  // One number for each spatial axis.

template <typename List>
int64_t ProductOf(const List& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

template <typename List>
Point PointAt(int64_t index, const List& sizes) {
  Point point(sizes.size());
  for (size_t axis = sizes.size(); axis-- > 0; index /= sizes[axis])
    point[axis] = index % sizes[axis];
  return point;
}

// A column q of the grid is the output at q * output_steps + phase, and reads the input at
// q * input_steps + the offset of each tap.
struct Unfolding {
  explicit Unfolding(const Convolution& problem)
      : transposed(problem.form == Convolution::kTransposed),
        inputs(problem.inputs / problem.groups),
        outputs(problem.outputs / problem.groups) {
    const Window& window = problem.window;
    for (size_t axis = 0; axis < problem.size.size(); ++axis) {
      const int64_t stride = window.strides[axis];
      input_steps.push_back(transposed ? 1 : stride);
      output_steps.push_back(transposed ? stride : 1);
      phases.push_back(std::min(output_steps.back(), window.output[axis]));
      grid.push_back(CeilDiv(window.output[axis], output_steps.back()));
    }
    pixels = ProductOf(grid);
    joins_samples = problem.batch > 1 && pixels < kPanelWidth;
    columns = joins_samples ? problem.batch * pixels : pixels;
    spans = CeilDiv(columns, kSpanColumns);
    rows = EvenPart(outputs, kMostBandRows);
    const int64_t others = (joins_samples ? 1 : problem.batch) * problem.groups * spans;
    if (others < problem.threads)
      rows = std::min(rows, CeilTo(CeilDiv(outputs, problem.threads), kTileRows));
    bands = CeilDiv(outputs, rows);
    tasks = others * bands;
    workers = std::min<int64_t>(problem.threads, tasks);
    if (transposed || joins_samples)
      aside_floats = CeilTo(rows * std::min(columns, kSpanColumns), 16);
    const int64_t depth = std::min(inputs * ProductOf(window.kernel), kMostUnfoldedDepth);
    worker_floats = aside_floats + (transposed ? CeilTo(rows * depth, 16) : 0);
  }

  const bool transposed;
  const int64_t inputs, outputs;  // Of one group.
  Point input_steps, output_steps, phases, grid;
  int64_t pixels = 0;          // In the grid.
  bool joins_samples = false;  // Their grids lie side by side, since one would not fill a panel.
  int64_t columns = 0, spans = 0, rows = 0, bands = 0, tasks = 0, workers = 0;
  int64_t aside_floats = 0;  // For outputs that cannot be made where they belong.
  int64_t worker_floats = 0;
};

class UnfoldingWorker {
 public:
  UnfoldingWorker(const Convolution& problem, const Unfolding& plan,
                  const ConvolutionOperands& operands, float* scratch)
      : problem_(problem), plan_(plan), operands_(operands), scratch_(scratch) {}

  void Run(int64_t task) {
    const int64_t image = task / plan_.spans / plan_.bands;
    const int64_t column = task % plan_.spans * kSpanColumns;
    const int64_t first_sample = image / problem_.groups;
    group_ = image % problem_.groups;
    row_ = task / plan_.spans % plan_.bands * plan_.rows;
    simd::PanelProduct block{.rows = std::min(plan_.rows, plan_.outputs - row_),
                             .columns = std::min(kSpanColumns, plan_.columns - column)};
    ListRuns(first_sample * plan_.pixels + column, block.columns);
    const int64_t channel = group_ * plan_.outputs + row_;
    float* const y = operands_.y + channel * y_plane_;
    const bool is_aside = plan_.aside_floats > 0;
    block.y = is_aside ? scratch_ : y + first_sample * problem_.outputs * y_plane_ + column;
    block.y_stride = is_aside ? block.columns : y_plane_;
    for (int64_t index = 0; index < ProductOf(plan_.phases); ++index) {
      const Point phase = PointAt(index, plan_.phases);
      if (plan_.transposed || taps_.empty()) ListTaps(phase);
      Multiply(block);
      for (int64_t i = 0; operands_.bias != nullptr && i < block.rows; ++i) {
        float* const made = block.y + i * block.y_stride;
        simd::Combine(Arithmetic::kAdd, made, 1, operands_.bias + channel + i, 0, made,
                      block.columns);
      }
      if (is_aside) Scatter(block, phase, y);
    }
  }

 private:
  struct Tap {
    int64_t index;  // In the kernel.
    Point offset;
  };
  // Columns of one panel that are neighbours along the last axis.
  struct ColumnRun {
    int64_t column, count, sample;
    Point first;
  };
  // What one tap reads for a run, but for the padding.
  struct Segment {
    int64_t column, count, source;
  };

  void ListRuns(int64_t first, int64_t count) {
    runs_.clear();
    for (int64_t column = 0; column < count; column += runs_.back().count) {
      Point at = PointAt((first + column) % plan_.pixels, plan_.grid);
      const int64_t length = std::min(
          {count - column, plan_.grid.back() - at.back(), kPanelWidth - column % kPanelWidth});
      runs_.push_back({column, length, (first + column) / plan_.pixels, std::move(at)});
    }
  }

  void ListTaps(const Point& phase) {
    const Window& window = problem_.window;
    taps_ = {{0, {}}};
    for (size_t axis = 0; axis <= last_; ++axis) {
      std::vector<Tap> longer;
      for (const Tap& tap : taps_) {
        for (int64_t i = 0; i < window.kernel[axis]; ++i) {
          int64_t offset = i * window.dilations[axis] - window.pads_before[axis];
          if (plan_.transposed) {
            if ((phase[axis] - offset) % window.strides[axis] != 0) continue;
            offset = (phase[axis] - offset) / window.strides[axis];
          }
          longer.push_back({tap.index * window.kernel[axis] + i, tap.offset});
          longer.back().offset.push_back(offset);
        }
      }
      taps_ = std::move(longer);
    }
  }

  // `block` lacks its operands, and may be several panels wide.
  void Multiply(const simd::PanelProduct& block) {
    const int64_t depth = plan_.inputs * std::ssize(taps_);
    if (depth == 0) {
      for (int64_t i = 0; i < block.rows; ++i)
        std::fill_n(block.y + i * block.y_stride, block.columns, 0.0f);
      return;
    }
    alignas(64) float windows[kMostUnfoldedDepth * kPanelWidth];
    simd::PanelProduct panel = block;
    panel.b = windows;
    panel.b_stride = kPanelWidth;
    const int64_t step = EvenPart(depth, kMostUnfoldedDepth);
    for (int64_t first = 0; first < depth; first += step) {
      panel.depth = std::min(step, depth - first);
      panel.adds = first > 0;
      FindWeights(panel, first, depth);
      terms_.clear();
      auto run = runs_.cbegin();
      for (int64_t column = 0; column < block.columns; column += kPanelWidth) {
        panel.columns = std::min(kPanelWidth, block.columns - column);
        panel.y = block.y + column;
        const auto begin = run;
        while (run != runs_.cend() && run->column < column + kPanelWidth) ++run;
        if (MultiplyWhereItLies(*begin, first, panel)) continue;
        Unfold({begin, run}, first, panel, windows);
        simd::MultiplyPanel(panel);
      }
    }
  }

  // Needs no unfolding if each window of the panel is a run of the source. The sums are the same.
  // The tile of blocked images serves, with channels for its pixels and the source for its weights.
  bool MultiplyWhereItLies(const ColumnRun& run, int64_t first, const simd::PanelProduct& panel) {
    const auto is_whole = [&](const Tap& tap) { return SegmentOf(run, tap).count == kPanelWidth; };
    if (panel.rows > kMostRowsNotUnfolded || plan_.input_steps.back() != 1 ||
        x_plane_ % kFloatsThatShareSets == 0 || !is_whole(taps_.front()) ||
        !is_whole(taps_.back())) {
      return false;
    }
    const int64_t taps = std::ssize(taps_), origin = SegmentOf(run, taps_[0]).source;
    for (int64_t k = std::ssize(terms_); k < panel.depth; ++k) {
      const int64_t source = SegmentOf(run, taps_[(first + k) % taps]).source;
      terms_.push_back(
          {k, (group_ * plan_.inputs + (first + k) / taps) * x_plane_ + source - origin});
    }
    const float* const x = operands_.x + origin;
    for (int64_t k = taps - 1 - first % taps; k < panel.depth; k += taps)
      FetchNextPanel(x + terms_[k].w);
    const int64_t lanes = BlockSize();
    const int64_t blocks = std::min<int64_t>(CurrentTarget().tile_vectors, kPanelWidth / lanes);
    for (int64_t column = 0; column < kPanelWidth; column += blocks * lanes) {
      simd::UpcomingWeights none;
      simd::Convolve({.rows = panel.rows,
                      .columns = 1,
                      .blocks = blocks,
                      .runs = terms_,
                      .x = panel.a,
                      .x_row_step = panel.a_stride,
                      .w = x + column,
                      .w_block_step = lanes,
                      .y = panel.y + column,
                      .y_row_step = panel.y_stride,
                      .y_block_step = lanes,
                      .adds = panel.adds},
                     none);
    }
    return true;
  }

  // The channels lie too far apart for the processor to do this by itself.
  static void FetchNextPanel(const float* from) {
    for (int64_t i = kPanelWidth; i < 2 * kPanelWidth; i += kLine) {
      const uintptr_t next = reinterpret_cast<uintptr_t>(from) + i * sizeof(float);
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);  // NOLINT(*-int-to-ptr)
    }
  }

  void FindWeights(simd::PanelProduct& panel, int64_t first, int64_t depth) const {
    if (!plan_.transposed) {
      panel.a = operands_.w + (group_ * plan_.outputs + row_) * depth + first;
      panel.a_stride = depth;
      return;
    }
    float* const packed = scratch_ + plan_.aside_floats;
    const int64_t kernel = ProductOf(problem_.window.kernel), taps = std::ssize(taps_);
    for (int64_t k = 0; k < panel.depth; ++k) {
      const int64_t input = group_ * plan_.inputs + (first + k) / taps;
      const float* const w =
          operands_.w + (input * plan_.outputs + row_) * kernel + taps_[(first + k) % taps].index;
      for (int64_t i = 0; i < panel.rows; ++i) packed[i * panel.depth + k] = w[i * kernel];
    }
    panel.a = packed;
    panel.a_stride = panel.depth;
  }

  // Fills the rows of `windows` with the terms from `first` on, a tap at a time.
  void Unfold(std::span<const ColumnRun> runs, int64_t first, const simd::PanelProduct& panel,
              float* windows) const {
    const int64_t taps = std::ssize(taps_), step = plan_.input_steps.back();
    const int64_t width = CeilTo(panel.columns, simd::kWidestVector);
    Segment segments[kPanelWidth];
    int64_t tap = first % taps, channel = group_ * plan_.inputs + first / taps;
    for (int64_t start = 0; start < std::min(taps, panel.depth); ++start) {
      int64_t count = 0, covered = 0;
      for (const ColumnRun& run : runs) {
        segments[count] = SegmentOf(run, taps_[tap]);
        if (segments[count].count > 0) covered += segments[count++].count;
      }
      const float* plane = operands_.x + channel * x_plane_;
      for (int64_t k = start; k < panel.depth; k += taps, plane += x_plane_) {
        float* const row = windows + k * kPanelWidth;
        if (covered < width) std::fill_n(row, width, 0.0f);
        for (const Segment& each : std::span(segments, count)) {
          Copy(plane + each.source, step, row + each.column, each.count);
        }
      }
      if (++tap < taps) continue;
      tap = 0;
      ++channel;
    }
  }

  static void Copy(const float* from, int64_t step, float* to, int64_t count) {
    if (step != 1 || count < kLine) {
      for (int64_t i = 0; i < count; ++i) to[i] = from[i * step];
      return;
    }
    simd::Activate({}, from, to, count);
    FetchNextPanel(from);
  }

  Segment SegmentOf(const ColumnRun& run, const Tap& tap) const {
    const int64_t *const first = run.first.data(), *const steps = plan_.input_steps.data();
    const int64_t* const offset = tap.offset.data();
    int64_t source = 0;
    for (size_t axis = 0; axis < last_; ++axis) {
      const int64_t at = first[axis] * steps[axis] + offset[axis];
      if (at < 0 || at >= problem_.size[axis]) return {};
      source = (source + at) * problem_.size[axis + 1];
    }
    const int64_t step = steps[last_], at = first[last_] * step + offset[last_];
    const int64_t room = problem_.size[last_] - at;
    const int64_t begin = at >= 0 ? 0 : CeilDiv(-at, step);
    const int64_t end =
        (run.count - 1) * step < room ? run.count : CeilDiv(std::max<int64_t>(room, 0), step);
    if (end <= begin) return {};
    return {run.column % kPanelWidth + begin, end - begin,
            run.sample * problem_.inputs * x_plane_ + source + at + begin * step};
  }

  // `y` is the band's first channel in the first sample.
  void Scatter(const simd::PanelProduct& block, const Point& phase, float* y) const {
    const std::vector<int64_t>& size = problem_.window.output;
    const int64_t step = plan_.output_steps.back();
    for (const ColumnRun& run : runs_) {
      int64_t target = 0, at = 0;
      bool exists = true;
      for (size_t axis = 0; axis <= last_; ++axis) {
        at = run.first[axis] * plan_.output_steps[axis] + phase[axis];
        exists &= at < size[axis];
        target = target * size[axis] + at;
      }
      if (!exists) continue;
      const int64_t count = std::min(run.count, CeilDiv(size.back() - at, step));
      for (int64_t i = 0; i < block.rows; ++i) {
        const float* const from = block.y + i * block.y_stride + run.column;
        float* const to = y + (run.sample * problem_.outputs + i) * y_plane_ + target;
        for (int64_t j = 0; j < count; ++j) to[j * step] = from[j];
      }
    }
  }

  const Convolution& problem_;
  const Unfolding& plan_;
  const ConvolutionOperands& operands_;
  float* const scratch_;
  const size_t last_ = problem_.size.size() - 1;
  const int64_t x_plane_ = ProductOf(problem_.size);
  const int64_t y_plane_ = ProductOf(problem_.window.output);
  // Of the task in hand.
  int64_t group_ = 0, row_ = 0;
  std::vector<ColumnRun> runs_;
  std::vector<Tap> taps_;
  std::vector<simd::Displacement> terms_;  // Of the slice in hand, once a panel has needed them.
};

}  // namespace

size_t ScratchToUnfold(const Convolution& problem) {
  const Unfolding plan(problem);
  return plan.workers * plan.worker_floats * sizeof(float);
}

void ConvolveByUnfolding(const Convolution& problem, const ConvolutionOperands& operands) {
  const Unfolding plan(problem);
  const int64_t cost = plan.tasks / plan.workers * plan.rows * plan.inputs *
                       ProductOf(problem.window.kernel) * std::min(plan.columns, kSpanColumns) / 8;
  ParallelFor(plan.workers, cost, [&](int64_t begin, int64_t end) {
    UnfoldingWorker worker(problem, plan, operands, operands.scratch + begin * plan.worker_floats);
    for (int64_t task = plan.tasks * begin / plan.workers; task < plan.tasks * end / plan.workers;
         ++task) {
      worker.Run(task);
    }
  });
}

}  // namespace aliquot::ops
