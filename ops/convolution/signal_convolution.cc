#include "ops/convolution/signal_convolution.h"

#include <algorithm>

#include "kernels/product/tile.h"
#include "ops/prepare/support.h"
#include "ops/product/product.h"

namespace aliquot::ops::dnn {
namespace {

// The sizes of one group of one sample.
struct SignalSizes {
  explicit SignalSizes(const Problem& problem)
      : signals(problem.batch * problem.groups),
        groups(problem.groups),
        inputs(problem.inputs / groups),
        outputs(problem.outputs / groups),
        length(problem.size[0]),
        output_length(problem.window.output[0]),
        taps(problem.window.kernel[0]),
        stride(problem.window.strides[0]),
        dilation(problem.window.dilations[0]),
        pad(problem.window.pads_before[0]) {}

  int64_t signals, groups, inputs, outputs, length, output_length, taps, stride, dilation, pad;
};

// Multiplies the weights, as they are stored, by the windows of a few output times at once.
class WindowProduct : SignalSizes {
 public:
  explicit WindowProduct(const Problem& problem) : SignalSizes(problem) {}

  static size_t scratch_bytes() { return 0; }

  void Run(const float* source, const float* weights, const float* bias, float* destination,
           std::byte* /*scratch*/) const {
    const int64_t spans = CeilDiv(output_length, kSpan);
    const int64_t bands = CeilDiv(outputs, kMaxOutputs);
    const int64_t rows = CeilDiv(outputs, bands);
    const int64_t depth = inputs * taps;
    ParallelFor(signals * bands * spans, rows * depth * 32, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t signal = task / spans / bands;
        const int64_t row = task / spans % bands * rows;
        const int64_t time = task % spans * kSpan;
        const int64_t channel = signal % groups * outputs + row;
        const simd::PanelProduct block = {
            .rows = std::min(rows, outputs - row),
            .depth = depth,
            .columns = std::min(kSpan, output_length - time),
            .a = weights + channel * depth,
            .a_stride = depth,
            .y = destination + (signal * outputs + row) * output_length + time,
            .y_stride = output_length};
        Multiply(block, source + signal * inputs * length, time);
        for (int64_t i = 0; bias != nullptr && i < block.rows; ++i) {
          float* const y = block.y + i * output_length;
          simd::Combine(Arithmetic::kAdd, y, 1, bias + channel + i, 0, y, block.columns);
        }
      }
    });
  }

 private:
  // A block of the output, and the weights of one pass over it, stay in the second cache.
  static constexpr int64_t kSpan = 4 * simd::kPanelWidth;
  static constexpr int64_t kMaxOutputs = 192;
  static constexpr int64_t kMaxDepth = 128;

  // `block` is several panels wide, and lacks `b`, which is the windows of x from `time` on.
  void Multiply(const simd::PanelProduct& block, const float* x, int64_t time) const {
    alignas(kAlignment) float windows[kMaxDepth * simd::kPanelWidth];
    simd::PanelProduct panel = block;
    panel.b = windows;
    panel.b_stride = simd::kPanelWidth;
    const int64_t step = CeilDiv(block.depth, CeilDiv(block.depth, kMaxDepth));
    for (int64_t first = 0; first < block.depth; first += step, panel.a += step) {
      panel.depth = std::min(step, block.depth - first);
      panel.adds = first > 0;
      for (int64_t column = 0; column < block.columns; column += simd::kPanelWidth) {
        const float* input = x + first / taps * length;
        for (int64_t i = 0, tap = first % taps; i < panel.depth; ++i) {
          Sample(input, (time + column) * stride - pad + tap * dilation,
                 windows + i * simd::kPanelWidth);
          if (++tap < taps) continue;
          tap = 0;
          input += length;
        }
        panel.columns = std::min(simd::kPanelWidth, block.columns - column);
        panel.y = block.y + column;
        simd::MultiplyPanel(panel);
      }
    }
  }

  // Fills a row of a panel with every `stride`th element from `at` on, and with zeros outside.
  void Sample(const float* x, int64_t at, float* row) const {
    if (stride == 1) {
      const int64_t begin = std::clamp<int64_t>(-at, 0, simd::kPanelWidth);
      const int64_t end = std::clamp<int64_t>(length - at, begin, simd::kPanelWidth);
      if (end - begin < simd::kPanelWidth) std::fill_n(row, simd::kPanelWidth, 0.0f);
      if (end > begin) simd::Activate({}, x + (at + begin), row + begin, end - begin);
      // The channels lie too far apart for the processor to fetch the next panel's by itself.
      constexpr int64_t kLine = 16;
      for (int64_t i = at + simd::kPanelWidth;
           i >= 0 && i < std::min(length, at + 2 * simd::kPanelWidth); i += kLine) {
        __builtin_prefetch(x + i, 0, 2);
      }
      return;
    }
    for (int64_t i = 0; i < simd::kPanelWidth; ++i, at += stride) {
      row[i] = at >= 0 && at < length ? x[at] : 0;
    }
  }
};

// Multiplies a few input times by the weights, as they are stored, which gives the window that each
// adds to the output. Workers share out the output channels.
class OverlappedProduct : SignalSizes {
 public:
  OverlappedProduct(const Problem& problem, int threads)
      : SignalSizes(problem),
        channels_(std::clamp<int64_t>(kMaxColumns / taps, 1, CeilDiv(outputs, threads))),
        parts_(CeilDiv(outputs, channels_)),
        workers_(std::min<int64_t>(threads, signals * parts_)),
        worker_floats_(RoundUp(kTimes * (inputs + channels_ * taps), simd::kWidestVector)) {}

  size_t scratch_bytes() const { return workers_ * worker_floats_ * sizeof(float); }

  void Run(const float* source, const float* weights, const float* bias, float* destination,
           std::byte* scratch) const {
    const int64_t tasks = signals * parts_;
    ParallelFor(workers_, tasks * length * inputs * taps, [&](int64_t begin, int64_t end) {
      for (int64_t task = tasks * begin / workers_; task < tasks * end / workers_; ++task) {
        const int64_t signal = task / parts_;
        const int64_t group = signal % groups;
        const int64_t first = task % parts_ * channels_;
        const int64_t count = std::min(channels_, outputs - first);
        float* const y = destination + (signal * outputs + first) * output_length;
        for (int64_t i = 0; i < count; ++i) {
          std::fill_n(y + i * output_length, output_length,
                      bias != nullptr ? bias[group * outputs + first + i] : 0);
        }
        AddChannels(source + signal * inputs * length,
                    weights + (group * inputs * outputs + first) * taps, count, y,
                    reinterpret_cast<float*>(scratch) + begin * worker_floats_);
      }
    });
  }

 private:
  static constexpr int64_t kTimes = 96;
  static constexpr int64_t kMaxColumns = 512;

  void AddChannels(const float* x, const float* weights, int64_t count, float* y,
                   float* rows) const {
    float* const windows = rows + kTimes * inputs;
    const int64_t width = count * taps;
    for (int64_t time = 0; time < length; time += kTimes) {
      const int64_t times = std::min(kTimes, length - time);
      simd::Transpose(x + time, length, rows, inputs, inputs, times);
      MultiplyMatrices(
          {.m = times, .k = inputs, .n = width, .a = {inputs}, .b = {outputs * taps}, .y = {width}},
          rows, weights, nullptr, windows);
      for (int64_t channel = 0; channel < count; ++channel) {
        for (int64_t i = 0; i < times; ++i) {
          AddWindow(windows + i * width + channel * taps, (time + i) * stride - pad,
                    y + channel * output_length);
        }
      }
    }
  }

  void AddWindow(const float* window, int64_t at, float* y) const {
    const int64_t count = taps;
    if (dilation == 1 && at >= 0 && at + count <= output_length) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) y[at + i] += window[i];
      return;
    }
    for (int64_t i = 0; i < count; ++i, at += dilation) {
      if (at >= 0 && at < output_length) y[at] += window[i];
    }
  }

  int64_t channels_;  // In one part.
  int64_t parts_;
  int64_t workers_;
  int64_t worker_floats_;
};

template <typename Product>
Kernel KernelOfSignalProduct(PrepareContext& node, Product product) {
  node.SetScratchBytes(product.scratch_bytes());
  return [product](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    product.Run(context.input(0).data<float>(), context.input(1).data<float>(),
                context.input(2).data<float>(), y->data<float>(), context.scratch().data());
    return absl::OkStatus();
  };
}

}  // namespace

absl::StatusOr<Kernel> PrepareSignalConvolution(PrepareContext& node, const Problem& problem,
                                                const Shape& output) {
  if (node.input(0).dtype != DType::kFloat32) return UnsupportedType(node.input(0).dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32));
  if (node.has_input(2) && node.input(2).shape.elements() != problem.outputs) {
    return Invalid("the bias has the shape ", node.input(2).shape, ", for ", problem.outputs,
                   " channels");
  }
  node.SetOutput(0, DType::kFloat32, output);
  if (problem.form == Form::kPlainConv) return KernelOfSignalProduct(node, WindowProduct(problem));
  return KernelOfSignalProduct(node, OverlappedProduct(problem, node.threads()));
}

}  // namespace aliquot::ops::dnn
