// Conv and ConvTranspose on plain tensors, and _Conv, which packing.cc makes of most of them.
#include "aliquot/runtime/model.h"
#include "ops/elementwise/activation.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/epilogue.h"
#include "ops/prepare/support.h"
#include "runtime/graph/prepare.h"

namespace aliquot::ops {
namespace {

absl::Status Misfit(const PrepareContext& node) {
  return Invalid("the input ", node.input(0).shape, " does not fit the weights ",
                 node.input(1).shape, " in ", node.attribute<int64_t>("group"), " groups");
}

using Convolver = void(const Convolution&, const ConvolutionOperands&);

absl::StatusOr<Kernel> PrepareConvolution(PrepareContext& node, Convolution problem,
                                          const Shape& output, Convolver* convolve,
                                          size_t (*scratch)(const Convolution&)) {
  ALIQUOT_RETURN_IF_ERROR(SetOutputWithEpilogue(node, output, problem.outputs));
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32));
  if (output.elements() == 0) return Kernel();
  problem.accumulates = node.has_input(kResidualInput);
  problem.activation = FusedActivation(node);
  problem.threads = node.threads();
  problem.saves_scratch =
      internal::PreparedNode::ContextOf(node).options->prefer == Prefer::kMemory;
  if (scratch != nullptr) node.SetScratchBytes(scratch(problem));
  return [problem = std::move(problem), convolve](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(float* const y, OutputWithResidual(context));
    convolve(problem, {context.input(0).data<float>(), context.input(1).data<float>(),
                       context.input(kBiasInput).data<float>(), y,
                       reinterpret_cast<float*>(context.scratch().data())});
    return absl::OkStatus();
  };
}

template <Convolution::Form kForm>
absl::StatusOr<Kernel> PreparePlain(PrepareContext& node) {
  const Shape& x = node.input(0).shape;
  const Shape& w = node.input(1).shape;
  int64_t groups = node.attribute<int64_t>("group");
  // TensorFlow has as many groups as the filter's depth goes into the input's.
  if (node.attributes().Find("_implied_groups") != nullptr && x.rank() > 1 && w.rank() > 1) {
    groups = std::max<int64_t>(x[1] / std::max<int64_t>(w[1], 1), 1);
  }
  constexpr bool kTransposed = kForm == Convolution::kTransposed;
  if (x.rank() < 3 || w.rank() != x.rank() || w.elements() == 0 || groups < 1 ||
      w[0] % groups != 0 || x[1] != (kTransposed ? w[0] : w[1] * groups)) {
    return Misfit(node);
  }
  Convolution problem{
      kForm, x[0], x[1], kTransposed ? w[1] * groups : w[0], {x.begin() + 2, x.end()}, groups};
  ALIQUOT_ASSIGN_OR_RETURN(problem.window,
                           (kTransposed ? TransposedWindow : SlidingWindow)(
                               node.attributes(), problem.size, {w.begin() + 2, w.end()}));
  Shape output = {x[0], problem.outputs};
  output.insert(output.end(), problem.window.output.begin(), problem.window.output.end());
  return PrepareConvolution(node, std::move(problem), output, ConvolveByUnfolding, ScratchToUnfold);
}

// The attribute is the fewest pixels from which Winograd's method pays; 0 if it never does.
constexpr const char* kTiledFrom = "tiled_from";
constexpr int64_t kAlwaysTiled = -1;

bool IsTiled(const Attributes& attributes, const Shape& output) {
  const int64_t least = attributes.Get<int64_t>(kTiledFrom);
  const int64_t pixels = output[2] * output[3];
  const bool fills_tiles =
      CeilTo(output[2], kWinogradTile) * CeilTo(output[3], kWinogradTile) <= 3 * pixels / 2;
  return least == kAlwaysTiled || (least > 0 && pixels >= least && fills_tiles);
}

// Each tiled convolution begins its tiles a row higher than the one before it. A band of them then
// needs just the rows that a band of those has made, and not most of the next as well. That takes a
// row of tiles more, which only a tall image can spare.
constexpr const char* kTileShift = "tile_shift";
constexpr int64_t kLeastRowsToShift = 32 * kWinogradTile;

int64_t TileShift(const Attributes& attributes, const Shape& output) {
  const bool is_band = attributes.Get<int64_t>(kTiledFrom) == kAlwaysTiled;
  return is_band || output[2] >= kLeastRowsToShift
             ? attributes.Get<int64_t>(kTileShift) & (kWinogradTile - 1)
             : 0;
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
  Convolution problem{.outputs = w[0] * block, .groups = groups};
  int64_t channel_dim = 0;
  int kernel_axis = 1;
  if (w.rank() == 6) {
    problem.form = Convolution::kBlocked;
    channel_dim = w[1] * problem.groups;
    kernel_axis = 2;
  } else if (w.rank() == 5) {
    problem.form = Convolution::kFirst;
    channel_dim = w[3];
  } else {
    problem.form = Convolution::kDepthwise;
    problem.groups = problem.outputs;
    channel_dim = w[0];
  }
  const bool plain_source = problem.form == Convolution::kFirst;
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
  ALIQUOT_RETURN_IF_ERROR(ByteSize(DType::kFloat32, output).status());
  if (!IsTiled(node.attributes(), output)) {
    return PrepareConvolution(node, std::move(problem), output, ConvolveDirectly, nullptr);
  }
  const Window& window = problem.window;
  if (problem.form != Convolution::kBlocked || groups != 1 || window.kernel != Ints{3, 3} ||
      window.strides != Ints{1, 1} || window.dilations != Ints{1, 1}) {
    return Invalid("it cannot be tiled");
  }
  problem.tile_shift = TileShift(node.attributes(), output);
  return PrepareConvolution(node, std::move(problem), output, ConvolveByWinograd,
                            ScratchForWinograd);
}

// By samples, or else by blocks of output channels.
bool CutBlocked(CutContext& at) {
  if (at.axis == 0) return at.CutInput(0, 0) && at.CutInput(3, 0);
  const bool depthwise = at.input(1).rank() == 4;
  return at.axis == 1 && at.node.attributes.Get<int64_t>("group") == 1 &&
         at.CutInput(0, depthwise ? 1 : kWhole) && at.CutInput(1, 0) && at.CutInput(2, 0) &&
         at.CutInput(3, 1);
}

// By blocks of input channels.
bool CutBlockedByInputs(CutContext& at) {
  return at.node.attributes.Get<int64_t>("group") == 1 && at.input(1).rank() == 6 &&
         at.CutInput(0, 1) && at.CutInput(1, 1);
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

// A band is made in the same way as the whole, and of whole tiles.
bool BandBlocked(BandContext& at) {
  if (!BandConvolution(at)) return false;
  const bool is_tiled = IsTiled(at.node.attributes, at.output());
  if (is_tiled) {
    at.grain = kWinogradTile;
    at.grain_shift = TileShift(at.node.attributes, at.output());
  }
  at.fit = [is_tiled, shift = at.before + at.grain_shift, fit = std::move(at.fit)](
               Graph& graph, Node& node, RowRange needs, RowRange given) {
    fit(graph, node, needs, given);
    node.attributes.Set(kTiledFrom, is_tiled ? kAlwaysTiled : 0);
    node.attributes.Set(kTileShift, (needs.begin + shift) % kWinogradTile);
  };
  return true;
}

}  // namespace

absl::Status StaggerTiles(Graph& graph, const ModelOptions& /*options*/) {
  int64_t count = 0;
  for (Node& node : graph.nodes) {
    if (node.op == "_Conv" && node.attributes.Get<int64_t>(kTiledFrom) > 0)
      node.attributes.Set(kTileShift, count++ % kWinogradTile);
  }
  return absl::OkStatus();
}

void RegisterConvolutions() {
  RegisterOp({.name = "Conv",
              .inputs = {2, 3},
              .attributes = WithWindowAttributes({{"group", 1}}),
              .prepare = PreparePlain<Convolution::kPlain>,
              .cut = CutBySamples,
              .band = BandConvolution});
  RegisterOp({.name = "ConvTranspose",
              .inputs = {2, 3},
              .attributes = WithWindowAttributes(
                  {{"group", 1}, {"output_padding", Ints()}, {"output_shape", Ints()}}),
              .prepare = PreparePlain<Convolution::kTransposed>,
              .cut = CutBySamples,
              .band = [](BandContext& at) { return BandTransposedWindow(at, KernelOf(at)); }});
  RegisterOp({.name = "_Conv",
              .inputs = {2, 4},
              .attributes = WithActivationAttributes(
                  WithWindowAttributes({{"group", 1}, {kTiledFrom, 0}, {kTileShift, 0}})),
              .forwards = {{3, 0}},
              .prepare = PrepareBlocked,
              .cut = CutBlocked,
              .band = BandBlocked,
              .accumulating_cut = CutBlockedByInputs});
}

}  // namespace aliquot::ops
