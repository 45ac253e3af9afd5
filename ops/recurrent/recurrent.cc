// RNN, GRU and LSTM. The product with the input is an ordinary MatMul over all steps at once, and
// _Recur does what has to go step by step, for one direction.
#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include "kernels/product/product.h"
#include "ops/prepare/support.h"
#include "ops/product/linear.h"
#include "ops/quantized/codes.h"
#include "ops/quantized/products.h"

namespace aliquot::ops {
namespace {

enum Cell : uint8_t { kRnn = 1, kGru = 3, kLstm = 4 };  // By the number of gates.

enum RecurInput : uint8_t {
  kGates,          // [steps, batch, gates * hidden], with the biases.
  kRecurrence,     // In panels. Of a GRU, for the update and reset gates only.
  kNewRecurrence,  // The rest of a GRU's.
  kExtra,          // The bias of that, or the peepholes of an LSTM.
  kLengths,
  kFirstHidden,
  kFirstCell,
};

void CombineRows(Arithmetic arithmetic, const float* a, const float* b, float* y, int64_t count) {
  simd::Combine(arithmetic, a, 1, b, 1, y, count);
}

struct RecurKernel {
  absl::Status operator()(KernelContext& context) const {
    for (int i = 0; i < 3; ++i) ALIQUOT_RETURN_IF_ERROR(context.AllocateOutput(i).status());
    const std::span<const int32_t> lengths = context.input(kLengths).values<int32_t>();
    for (const int32_t length : lengths) {
      if (length < 0 || length > steps)
        return Invalid("a sequence has ", length, " of ", steps, " steps");
    }
    for (const int i : {1, 2}) {
      const std::span<float> state = context.output(i).values<float>();
      const float* first = context.input(kFirstHidden + i - 1).data<float>();
      first != nullptr ? std::copy_n(first, state.size(), state.begin())
                       : std::fill_n(state.begin(), state.size(), 0.0f);
    }
    float* const y = context.output(0).data<float>();
    float* const h = context.output(1).data<float>();
    float* const sums = reinterpret_cast<float*>(context.scratch().data());
    float* const spare = sums + batch * width;
    if (!lengths.empty()) std::fill_n(y, steps * batch * hidden, 0.0f);

    for (int64_t step = 0; step < steps; ++step) {
      // The row of the input and of the output that each sequence is at; negative once it is over.
      const auto row_of = [&](int64_t b) {
        const int64_t length = lengths.empty() ? steps : lengths[b];
        return step < length ? (reverse ? length - 1 - step : step) * batch + b : -1;
      };
      for (int64_t b = 0; b < batch; ++b) {
        std::copy_n(context.input(kGates).data<float>() + std::max<int64_t>(row_of(b), 0) * width,
                    width, sums + b * width);
      }
      Multiply(quantized ? RoundToCodes(h, spare) : h, context.input(kRecurrence),
               cell == kGru ? 2 * hidden : width, nullptr, sums, true);
      if (cell == kGru) AddResetHidden(context, h, sums, spare);
      for (int64_t b = 0; b < batch; ++b) {
        if (row_of(b) < 0) continue;
        Update(sums + b * width, context.input(kExtra).data<float>(), h + b * hidden,
               context.output(2).data<float>() + b * hidden, spare);
        std::copy_n(h + b * hidden, hidden, y + row_of(b) * hidden);
      }
    }
    return absl::OkStatus();
  }

  // Gives the state as its 8-bit codes tell it. The codes lie behind it in the scratch.
  const float* RoundToCodes(const float* h, float* rounded) const {
    const int64_t count = batch * hidden;
    auto* const codes = reinterpret_cast<std::byte*>(rounded + count);
    const Coding coding = CodingOf(std::span(h, count));
    narrow::Quantize(h, coding.scale, coding.zero, false, DType::kUint8, codes, count);
    narrow::Widen({DType::kUint8, codes}, coding.zero, coding.scale, rounded, count);
    return rounded;
  }

  void Multiply(const float* x, const Tensor& panels, int64_t columns, const float* bias, float* y,
                bool into_gates) const {
    MultiplyMatrices({.m = batch,
                      .k = hidden,
                      .n = columns,
                      .a = {hidden},
                      .y = {into_gates ? width : hidden},
                      .accumulates = into_gates},
                     x, {CodesOf(panels), hidden}, bias, y);
  }

  void Activate(int function, float* x, int64_t count) const {
    if (clip < kInfinity) simd::Activate({Function::kClip, -clip, clip}, x, x, count);
    simd::Activate(functions[function], x, x, count);
  }

  // Activates a GRU's first two gates, and completes the sum of its third.
  void AddResetHidden(KernelContext& context, const float* h, float* sums, float* spare) const {
    const Tensor& weights = context.input(kNewRecurrence);
    const float* bias = context.input(kExtra).data<float>();
    if (linear_first) Multiply(h, weights, hidden, bias, spare, false);
    for (int64_t b = 0; b < batch; ++b) {
      float* gates = sums + b * width;
      float* reset = spare + b * hidden;
      Activate(0, gates, 2 * hidden);
      CombineRows(Arithmetic::kMul, gates + hidden, linear_first ? reset : h + b * hidden, reset,
                  hidden);
      if (linear_first)
        CombineRows(Arithmetic::kAdd, gates + 2 * hidden, reset, gates + 2 * hidden, hidden);
    }
    if (!linear_first) Multiply(spare, weights, hidden, bias, sums + 2 * hidden, true);
  }

  // Makes one sequence's next state from the sums of its gates.
  void Update(float* gates, const float* peepholes, float* h, float* c, float* spare) const {
    using enum Arithmetic;
    const auto gate = [&](int index) { return gates + index * hidden; };
    const auto combine = [&](Arithmetic how, const float* a, const float* b, float* y) {
      CombineRows(how, a, b, y, hidden);
    };
    if (cell == kRnn) {
      Activate(0, gates, hidden);
      std::copy_n(gates, hidden, h);
    } else if (cell == kGru) {
      Activate(1, gate(2), hidden);
      combine(kSub, h, gate(2), h);
      combine(kMul, h, gate(0), h);
      combine(kAdd, h, gate(2), h);
    } else {
      enum : uint8_t { kInput, kOutput, kForget, kCandidate };
      const auto open = [&](int index) {
        if (peepholes != nullptr) {
          combine(kMul, peepholes + index * hidden, c, spare);
          combine(kAdd, gate(index), spare, gate(index));
        }
        Activate(0, gate(index), hidden);
      };
      open(kInput);
      open(kForget);
      const float one = 1;
      if (coupled) simd::Combine(kSub, &one, 0, gate(kInput), 1, gate(kForget), hidden);
      Activate(1, gate(kCandidate), hidden);
      combine(kMul, gate(kInput), gate(kCandidate), spare);
      combine(kMul, gate(kForget), c, c);
      combine(kAdd, c, spare, c);
      open(kOutput);
      simd::Activate(functions[2], c, h, hidden);
      combine(kMul, h, gate(kOutput), h);
    }
  }

  int64_t cell, steps, batch, hidden, width;
  bool reverse, coupled, linear_first, quantized;
  float clip;
  std::array<Activation, 3> functions = {};
};

absl::StatusOr<Kernel> PrepareRecur(PrepareContext& node) {
  const auto& [dtype, shape, layout] = node.input(kGates);
  if (dtype != DType::kFloat32) return UnsupportedType(dtype);
  const auto flag = [&](const char* name) { return node.attribute<int64_t>(name); };
  const int64_t cell = flag("gates");
  if (shape.rank() != 3 || (cell != kRnn && cell != kGru && cell != kLstm) || shape[2] == 0 ||
      shape[2] % cell != 0 || node.has_input(kNewRecurrence) != (cell == kGru)) {
    return Invalid("the gates have the shape ", shape);
  }
  const int64_t batch = shape[1];
  const int64_t hidden = shape[2] / cell;
  const auto panels = [&](int64_t gates) {
    return Shape{CeilDiv(gates * hidden, kPanelWidth), hidden, kPanelWidth};
  };
  const Shape expected[] = {shape,          panels(cell == kGru ? 2 : cell),
                            panels(1),      {(cell == kLstm ? 3 : 1) * hidden},
                            {batch},        {batch, hidden},
                            {batch, hidden}};
  constexpr const char* kNames[] = {"X",         "R",        "R", "B or P", "sequence_lens",
                                    "initial_h", "initial_c"};
  for (int i = 1; i < node.num_inputs(); ++i) {
    const TensorType wanted = {i == kLengths ? DType::kInt32 : dtype, expected[i]};
    if (node.has_input(i) && node.input(i) != wanted) {
      return Invalid(kNames[i], " is ", node.input(i), " for each direction, not ", wanted);
    }
  }
  RecurKernel kernel = {cell,
                        shape[0],
                        batch,
                        hidden,
                        shape[2],
                        flag("reverse") != 0,
                        flag("input_forget") != 0,
                        flag("linear_before_reset") != 0,
                        flag("quantized") != 0,
                        node.attribute<float>("clip")};
  const Floats& functions = node.attribute<Floats>("functions");
  for (size_t i = 0; i < 3 && 3 * i + 2 < functions.size(); ++i) {
    kernel.functions[i] = {static_cast<Function>(functions[3 * i]), functions[3 * i + 1],
                           functions[3 * i + 2]};
  }
  node.SetOutput(0, dtype, {shape[0], batch, hidden});
  for (const int i : {1, 2}) node.SetOutput(i, dtype, {batch, hidden});
  node.SetScratchBytes(batch * hidden * ((cell + 1) * sizeof(float) + (kernel.quantized ? 1 : 0)));
  return Kernel(kernel);
}

// The function, alpha and beta of each activation of each direction.
absl::StatusOr<Floats> TakeActivations(Expansion& to, const char* defaults, int64_t count) {
  struct Named {
    std::string_view name;
    Activation activation;
    int parameters;
  };
  constexpr Named kKnown[] = {{"sigmoid", {Function::kSigmoid}, 0},
                              {"tanh", {Function::kTanh}, 0},
                              {"relu", {Function::kClip, 0, kInfinity}, 0},
                              {"leakyrelu", {Function::kLeakyRelu, 0.01f}, 1},
                              {"elu", {Function::kElu, 1, 1}, 1},
                              {"hardsigmoid", {Function::kHardSigmoid, 0.2f, 0.5f}, 2}};
  const std::vector<std::string> names = absl::StrSplit(to.TakeText("activations", defaults), ',');
  if (std::ssize(names) < count) return Invalid("it needs ", count, " activations");
  const Floats given[] = {to.at().Take("activation_alpha", Floats()),
                          to.at().Take("activation_beta", Floats())};
  size_t used[] = {0, 0};
  Floats functions;
  for (const std::string& name : names) {
    const auto* found = std::ranges::find(kKnown, absl::AsciiStrToLower(name), &Named::name);
    if (found == std::end(kKnown))
      return Unsupported("the activation '", name, "' is not supported");
    float triple[] = {static_cast<float>(found->activation.function), found->activation.alpha,
                      found->activation.beta};
    for (int i = 0; i < found->parameters; ++i) {
      if (used[i] < given[i].size()) triple[1 + i] = given[i][used[i]++];
    }
    functions.insert(functions.end(), triple, triple + 3);
  }
  return functions;
}

// DynamicQuantizeLSTM has its weights transposed, and then these further inputs.
enum CodeInput : uint8_t { kInputScale = 8, kInputZero, kRecurrenceScale, kRecurrenceZero };

ValueId InputProduct(Expansion& to, ValueId x, int64_t direction) {
  const auto part = [&](size_t input) { return to.Pick(to[input], 0, direction); };
  if (!to.has(kInputScale)) return to.Op("MatMul", {x, to.Transpose(part(1), {1, 0})});
  const ValueId codes = to.Op("DynamicQuantizeLinear", {x});
  const ValueId scale = to.AddOutput();
  const ValueId zero = to.AddOutput();
  return AddIntegerMatMul(to, {codes, zero}, {part(1), part(kInputZero)},
                          to.Times(scale, part(kInputScale)));
}

// As [hidden, gates * hidden].
ValueId RecurrenceWeights(Expansion& to, int64_t direction) {
  const auto part = [&](size_t input) { return to.Pick(to[input], 0, direction); };
  if (!to.has(kInputScale)) return to.Transpose(part(2), {1, 0});
  return to.Op("DequantizeLinear", {part(2), part(kRecurrenceScale), part(kRecurrenceZero)});
}

absl::Status ExpandRecurrence(Expansion& to, Cell cell) {
  const int64_t hidden = to.TakeInt("hidden_size", 0);
  if (hidden < 1 || hidden > INT32_MAX) return Invalid("it needs a positive 'hidden_size'");
  const std::string direction = to.TakeText("direction", "forward");
  if (direction != "forward" && direction != "reverse" && direction != "bidirectional") {
    return Invalid("'", direction, "' is not a known direction");
  }
  if (to.has(kInputScale) &&
      !(to.has(kInputZero) && to.has(kRecurrenceScale) && to.has(kRecurrenceZero))) {
    return Invalid("a scale or a zero point is missing");
  }
  const int64_t directions = direction == "bidirectional" ? 2 : 1;
  const bool batch_first = to.TakeInt("layout", 0) != 0;
  to.TakeInt("output_sequence", 0);
  const int64_t each = std::max(cell - 1, 1);
  const char* defaults = cell == kRnn   ? "Tanh,Tanh"
                         : cell == kGru ? "Sigmoid,Tanh,Sigmoid,Tanh"
                                        : "Sigmoid,Tanh,Tanh,Sigmoid,Tanh,Tanh";
  ALIQUOT_ASSIGN_OR_RETURN(const Floats functions,
                           TakeActivations(to, defaults, each * directions));
  const Attributes rest = to.TakeAll();

  const ValueId x = batch_first ? to.Transpose(to[0], {1, 0, 2}) : to[0];
  const int64_t width = cell * hidden;
  const int64_t fused = cell == kGru ? 2 * hidden : width;
  const int64_t state_axis = batch_first ? 1 : 0;
  ValueId results[3][2];
  for (int64_t d = 0; d < directions; ++d) {
    const auto part = [&](size_t input, int64_t axis) {
      return to.has(input) ? to.Pick(to[input], axis, d) : kNoValue;
    };
    ValueId gates = InputProduct(to, x, d);
    ValueId extra = part(7, 0);
    if (const ValueId bias = part(3, 0); bias != kNoValue) {
      ValueId second = to.Slice(bias, 0, width, width + fused);
      if (cell == kGru) {
        second = to.Op("Pad", {second, to.List({0, hidden})});
        extra = to.Slice(bias, 0, width + fused);
      }
      gates = to.Plus(gates, to.Plus(to.Slice(bias, 0, 0, width), second));
    }
    const ValueId r = RecurrenceWeights(to, d);
    const ValueId first =
        ToPanels(to, cell == kGru ? to.Slice(r, 1, 0, fused) : r, hidden, fused, false);
    const ValueId second =
        cell == kGru ? ToPanels(to, to.Slice(r, 1, fused), hidden, hidden, false) : kNoValue;
    const ValueId y = to.Op(
        "_Recur", {gates, first, second, extra, to[4], part(5, state_axis), part(6, state_axis)});
    Attributes& attributes = to.last().attributes = rest;
    attributes.Set("gates", int64_t{cell});
    attributes.Set("quantized", int64_t{to.has(kInputScale)});
    attributes.Set("reverse", int64_t{d == 1 || direction == "reverse"});
    attributes.Set("functions", Floats(functions.begin() + 3 * each * d,
                                       functions.begin() + 3 * each * (d + 1)));
    const ValueId h = to.AddOutput();
    const ValueId c = to.AddOutput();
    results[0][d] =
        batch_first ? to.Unsqueeze(to.Transpose(y, {1, 0, 2}), {2}) : to.Unsqueeze(y, {1});
    results[1][d] = to.Unsqueeze(h, {state_axis});
    results[2][d] = to.Unsqueeze(c, {state_axis});
  }
  for (int i = 0; i < (cell == kLstm ? 3 : 2); ++i) {
    const int64_t axis = state_axis + (i == 0 ? 1 : 0);
    to.Yield(i, directions == 1 ? results[i][0] : to.Join({results[i][0], results[i][1]}, axis));
  }
  return absl::OkStatus();
}

absl::Status ExpandLstm(Expansion& to) { return ExpandRecurrence(to, kLstm); }

constexpr LoweringRule kRecurrentRules[] = {
    {"GRU", {3, 6}, [](Expansion& to) { return ExpandRecurrence(to, kGru); }},
    {"LSTM", {3, 8}, ExpandLstm},
    {"RNN", {3, 6}, [](Expansion& to) { return ExpandRecurrence(to, kRnn); }},
    {"com.microsoft.DynamicQuantizeLSTM", {3, 12}, ExpandLstm},
};

}  // namespace

void RegisterRecurrence() {
  RegisterLowerings(kRecurrentRules);
  RegisterOp({.name = "_Recur",
              .inputs = {2, 7},
              .outputs = {3},
              .attributes = {{"gates", 0},
                             {"reverse", 0},
                             {"input_forget", 0},
                             {"linear_before_reset", 0},
                             {"quantized", 0},
                             {"clip", kInfinity},
                             {"functions", Floats()}},
              .prepare = PrepareRecur});
}

}  // namespace aliquot::ops
