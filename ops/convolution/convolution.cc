// Conv and ConvTranspose on plain tensors, and _Conv, which packing.cc makes of most of them.
#include "ops/convolution/onednn.h"
#include "ops/convolution/signal_convolution.h"
#include "ops/elementwise/activation.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"

namespace aliquot::ops::dnn {
namespace {

absl::Status Misfit(const PrepareContext& node) {
  return Invalid("the input ", node.input(0).shape, " does not fit the weights ",
                 node.input(1).shape, " in ", node.attribute<int64_t>("group"), " groups");
}

// Gives the problem, and the shape of its output.
absl::StatusOr<std::pair<Problem, Shape>> PlainProblem(const PrepareContext& node, Form form) {
  const Shape& x = node.input(0).shape;
  const Shape& w = node.input(1).shape;
  int64_t groups = node.attribute<int64_t>("group");
  // TensorFlow has as many groups as the filter's depth goes into the input's.
  if (node.attributes().Find("_implied_groups") != nullptr && x.rank() > 1 && w.rank() > 1) {
    groups = std::max<int64_t>(x[1] / std::max<int64_t>(w[1], 1), 1);
  }
  if (x.rank() < 3 || w.rank() != x.rank() || w.elements() == 0 || groups < 1 ||
      w[0] % groups != 0) {
    return Misfit(node);
  }
  if (x.rank() > 5) return Unsupported("more than three spatial axes are not supported");
  const bool transposed = form == Form::kTransposedConv;
  if (x[1] != (transposed ? w[0] : w[1] * groups)) return Misfit(node);
  Problem problem{form,  x[0], x[1], transposed ? w[1] * groups : w[0], {x.begin() + 2, x.end()},
                  groups};
  ALIQUOT_ASSIGN_OR_RETURN(problem.window,
                           (transposed ? TransposedWindow : SlidingWindow)(
                               node.attributes(), problem.size, {w.begin() + 2, w.end()}));
  Shape output = {x[0], problem.outputs};
  output.insert(output.end(), problem.window.output.begin(), problem.window.output.end());
  return std::pair(std::move(problem), std::move(output));
}

absl::StatusOr<Kernel> PrepareConv(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(const auto made, PlainProblem(node, Form::kPlainConv));
  if (made.first.size.size() == 1) return PrepareSignalConvolution(node, made.first, made.second);
  return PreparePrimitive(node, made.first, made.second);
}

// oneDNN refuses an output that goes on for a stride or more past the last window, as
// `output_padding` and `output_shape` may ask. So the input is lengthened with zeros, in scratch.
absl::StatusOr<Kernel> PrepareConvTranspose(PrepareContext& node) {
  ALIQUOT_ASSIGN_OR_RETURN(auto made, PlainProblem(node, Form::kTransposedConv));
  auto& [problem, output] = made;
  const Shape& x = node.input(0).shape;
  Shape longer = x;
  for (size_t axis = 0; axis < problem.size.size(); ++axis) {
    const int64_t stride = problem.window.strides[axis];
    const int64_t more = std::max<int64_t>(-problem.window.pads_after[axis] / stride, 0);
    problem.window.pads_after[axis] += more * stride;
    longer[axis + 2] = problem.size[axis] += more;
  }
  ALIQUOT_ASSIGN_OR_RETURN(const size_t bytes, ByteSize(DType::kFloat32, longer));
  ALIQUOT_ASSIGN_OR_RETURN(Kernel kernel, PreparePrimitive(node, problem, output));
  if (longer == x || !kernel) return kernel;
  problem.has_bias = node.has_input(2);
  std::shared_ptr<const Primitive> primitive = Primitive::For(problem);
  const size_t start = RoundUp(primitive->scratch_bytes(), kAlignment);
  node.SetScratchBytes(start + bytes);
  const StridedCopy copy(DType::kFloat32, x, DenseStrides(x), DenseStrides(longer));
  return [=, primitive = std::move(primitive)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    const std::span<std::byte> source = context.scratch().subspan(start, bytes);
    std::ranges::fill(source, std::byte{0});
    copy(context.input(0).raw(), source.data());
    primitive->Run(reinterpret_cast<const float*>(source.data()), context.input(1).data<float>(),
                   context.input(2).data<float>(), y->data<float>(), context.scratch().data());
    return absl::OkStatus();
  };
}

// The rank of the packed weights tells their form.
absl::StatusOr<Kernel> PrepareBlocked(PrepareContext& node) {
  const Shape& x = node.input(0).shape;
  const Shape& w = node.input(1).shape;
  const int64_t block = BlockSize();
  const int64_t groups = node.attribute<int64_t>("group");
  if (w.rank() < 4 || w.rank() > 6 || w.back() != block || w.elements() == 0 ||
      (w.rank() == 6 ? w[4] != block || groups < 1 || w[0] % groups != 0 : groups != 1)) {
    return Misfit(node);
  }
  Problem problem{.outputs = w[0] * block, .groups = groups};
  int64_t channel_dim = 0;
  int kernel_axis = 1;
  if (w.rank() == 6) {
    problem.form = Form::kBlockedConv;
    channel_dim = w[1] * problem.groups;
    kernel_axis = 2;
  } else if (w.rank() == 5) {
    problem.form = Form::kFirstConv;
    channel_dim = w[3];
  } else {
    problem.form = Form::kDepthwiseConv;
    problem.groups = problem.outputs;
    channel_dim = w[0];
  }
  const bool plain_source = problem.form == Form::kFirstConv;
  if (x.rank() != (plain_source ? 4 : 5) || x[1] != channel_dim ||
      (!plain_source && x[4] != block)) {
    return Invalid("the input has the shape ", x, ", but the weights are for images of ",
                   channel_dim * (plain_source ? 1 : block), " channels");
  }
  problem.batch = x[0];
  problem.inputs = channel_dim * (plain_source ? 1 : block);
  problem.size = {x[2], x[3]};
  ALIQUOT_ASSIGN_OR_RETURN(problem.window, SlidingWindow(node.attributes(), problem.size,
                                                         {w[kernel_axis], w[kernel_axis + 1]}));
  const Shape output = {x[0], w[0], problem.window.output[0], problem.window.output[1], block};
  return PreparePrimitive(node, std::move(problem), output);
}

// By samples, or else by blocks of output channels.
bool CutBlocked(CutContext& at) {
  if (at.axis == 0) return at.CutInput(0, 0) && at.CutInput(3, 0);
  const bool depthwise = at.input(1).rank() == 4;
  return at.axis == 1 && at.node.attributes.Get<int64_t>("group") == 1 &&
         at.CutInput(0, depthwise ? 1 : kWhole) && at.CutInput(1, 0) && at.CutInput(2, 0) &&
         at.CutInput(3, 1);
}

Ints KernelOf(BandContext& at) {
  at.multiplies = true;
  const Shape& w = at.input(1);
  if (at.node.op != "_Conv") return {w.begin() + 2, w.end()};
  const int axis = w.rank() == 6 ? 2 : 1;
  return {w[axis], w[axis + 1]};
}

bool BandConvolution(BandContext& at) {
  if (at.has_input(3)) at.uses[3] = BandContext::Use::kSameRows;
  return BandSlidingWindow(at, KernelOf(at));
}

}  // namespace

void RegisterConvolutions() {
  RegisterOp({.name = "Conv",
              .inputs = {2, 3},
              .attributes = WithWindowAttributes({{"group", 1}}),
              .prepare = PrepareConv,
              .cut = CutBySamples,
              .band = BandConvolution});
  RegisterOp({.name = "ConvTranspose",
              .inputs = {2, 3},
              .attributes = WithWindowAttributes(
                  {{"group", 1}, {"output_padding", Ints()}, {"output_shape", Ints()}}),
              .prepare = PrepareConvTranspose,
              .cut = CutBySamples,
              .band = [](BandContext& at) { return BandTransposedWindow(at, KernelOf(at)); }});
  RegisterOp({.name = "_Conv",
              .inputs = {2, 4},
              .attributes = WithActivationAttributes(WithWindowAttributes({{"group", 1}})),
              .forwards = {{3, 0}},
              .prepare = PrepareBlocked,
              .cut = CutBlocked,
              .band = BandConvolution});
}

}  // namespace aliquot::ops::dnn
