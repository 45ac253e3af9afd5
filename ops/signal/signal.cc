// What speech models need beyond layers: STFT, and _Random, of which ONNX's Random ops are made.
#include <cmath>
#include <complex>
#include <random>
#include <unsupported/Eigen/FFT>

#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"
#include "runtime/execute/draws.h"
#include "runtime/execute/step.h"

namespace aliquot::ops {
namespace {

absl::StatusOr<Kernel> PrepareStft(PrepareContext& node) {
  const auto& [dtype, shape, layout] = node.input(0);
  if (dtype != DType::kFloat32) return UnsupportedType(dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, 2, 3));
  const int64_t parts = shape.rank() == 3 ? shape[2] : 1;
  if (shape.rank() < 2 || shape.rank() > 3 || parts < 1 || parts > 2) {
    return Invalid("the signal has the shape ", shape, ", not [batch, samples, 1 or 2]");
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Ints steps, RequireInts(node, 1));
  ALIQUOT_ASSIGN_OR_RETURN(const Ints lengths, RequireInts(node, 3));
  const int64_t samples = shape[1];
  const int64_t window = node.has_input(2) ? node.input(2).shape.elements() : -1;
  const int64_t length = lengths.size() == 1 ? lengths[0] : window;
  if (steps.size() != 1 || steps[0] < 1)
    return Invalid("the frame step must be one positive number");
  if (length < 1 || length > std::min<int64_t>(samples, INT32_MAX) ||
      (window >= 0 && window != length)) {
    return Invalid("the frame length must be that of the window, and from 1 to ", samples);
  }
  const int64_t step = steps[0];
  const int64_t frames = (samples - length) / step + 1;
  const int64_t bins = node.attribute<int64_t>("onesided") != 0 ? length / 2 + 1 : length;
  node.SetOutput(0, dtype, {shape[0], frames, bins, 2});
  // In floats, the phase of a weak bin would be noise.
  using Complex = std::complex<double>;
  node.SetScratchBytes(2 * length * sizeof(Complex));
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const float* weights = context.input(2).data<float>();
    auto* frame = reinterpret_cast<Complex*>(context.scratch().data());
    Complex* spectrum = length > 1 ? frame + length : frame;
    float* out = y->data<float>();
    Eigen::FFT<double> fft;
    for (int64_t index = 0; index < y->shape()[0] * frames; ++index) {
      const float* x = context.input(0).data<float>() +
                       (index / frames * samples + index % frames * step) * parts;
      for (int64_t i = 0; i < length; ++i, x += parts) {
        frame[i] = Complex(x[0], parts == 2 ? x[1] : 0) * (weights != nullptr ? weights[i] : 1.0);
      }
      if (length > 1) fft.fwd(spectrum, frame, length);
      for (const Complex bin : std::span(spectrum, bins)) {
        *out++ = static_cast<float>(bin.real());
        *out++ = static_cast<float>(bin.imag());
      }
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<Kernel> PrepareRandom(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const Ints dims, RequireInts(node, 0));
  node.SetOutput(0, DType::kFloat32, Shape(dims.begin(), dims.end()));
  const bool normal = node.attribute<int64_t>("normal") != 0;
  const float a = node.attribute<float>("a");
  const float b = node.attribute<float>("b");
  const auto stream = static_cast<uint64_t>(node.attribute<int64_t>("stream"));
  std::optional<uint32_t> seed;
  for (const float given : node.attribute<Floats>("seed")) {
    if (!(std::abs(given) < 0x1p62f)) return Invalid("the seed ", given, " is too large");
    seed = static_cast<uint32_t>(static_cast<int64_t>(given));
  }
  return Kernel([=](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    internal::Step::ContextOf(context).draws->With(
        stream, seed, [&](internal::Draws::Engine& engine) {
          std::normal_distribution<float> bell;
          std::uniform_real_distribution<float> flat;
          for (float& value : y->values<float>()) {
            value = a + (normal ? bell(engine) * b : flat(engine) * (b - a));
          }
        });
    return absl::OkStatus();
  });
}

bool IsPartOfSpectrum(const Rewriter& at, ValueId value) {
  constexpr std::string_view kMoves[] = {"Gather",  "Identity",  "Reshape",   "Slice",
                                         "Squeeze", "Transpose", "Unsqueeze", "Split"};
  for (int node = at.index().producer(value); node >= 0; node = at.index().producer(value)) {
    if (std::ranges::count(kMoves, at.nodes()[node].op) == 0) return at.nodes()[node].op == "STFT";
    value = at.nodes()[node].inputs[0];
  }
  return false;
}

// Whether the node divides a part of a spectrum for an arctangent.
bool IsSlopeOfPhase(const Rewriter& at, int index) {
  const Node& node = at.nodes()[index];
  const int reader = node.op == "Div" ? at.index().sole_reader(node.outputs[0]) : -1;
  return reader >= 0 && at.nodes()[reader].op == "Atan" && IsPartOfSpectrum(at, node.inputs[0]);
}

}  // namespace

// PyTorch's exporter writes atan2(y, x) as atan(y / x), to which it adds π if x < 0 and y > 0, and
// -π for any other y. Where y is exactly 0, as in a real signal's first bin and in silence, that
// gives -π or NaN, but the model was trained on π and 0.
void MendSpectralPhase(Rewriter& at) {
  Node& node = at.node();
  if (node.op == "Atan") {
    const int slope = at.index().producer(at.input(0));
    if (slope < 0 || !IsSlopeOfPhase(at, slope)) return;
    const ValueId y = at.nodes()[slope].inputs[0];
    node.inputs[0] = at.Add("Where", {at.Add("Equal", {y, at.AddScalar(0, y)}), y, at.input(0)});
  } else if (node.op == "Greater" && at.LoneFloat(at.input(1)) == 0) {
    const auto divides_it = [&](int reader) {
      return IsSlopeOfPhase(at, reader) && at.nodes()[reader].inputs[0] == at.input(0);
    };
    const int chooser = at.index().sole_reader(node.outputs[0]);
    if (chooser >= 0 && at.nodes()[chooser].op == "Where" &&
        std::ranges::any_of(at.index().readers(at.input(0)), divides_it)) {
      node.op = "GreaterOrEqual";
    }
  }
}

void RegisterSignalOps() {
  RegisterOp(
      {.name = "STFT", .inputs = {2, 4}, .attributes = {{"onesided", 1}}, .prepare = PrepareStft});
  RegisterOp(
      {.name = "_Random",
       .attributes = {{"normal", 0}, {"stream", 0}, {"seed", Floats()}, {"a", 0.0f}, {"b", 1.0f}},
       .prepare = PrepareRandom,
       .is_random = true});
}

}  // namespace aliquot::ops
