// Ops that move the channels of blocked images, which have the shape [N, C/b, H, W, b].
#include <algorithm>
#include <map>

#include "kernels/simd.h"
#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/strided.h"
#include "ops/prepare/support.h"

namespace aliquot::ops {
namespace {

absl::Status CheckBlocked(const TensorType& x) {
  if (x.dtype == DType::kFloat32 && x.shape.rank() == 5 && x.shape[4] == BlockSize()) {
    return absl::OkStatus();
  }
  return Invalid("the input is ", x, ", which is no blocked image");
}

// Between [N, C, H, W] and its blocked form, whose padding is zeros.
Kernel Reblock(const Shape& plain, bool to_blocked) {
  const int64_t block = BlockSize();
  const int64_t channels = plain[1];
  const int64_t blocks = CeilDiv(channels, block);
  const int64_t pixels = plain.elements(2, 4);
  return [=, planes = plain[0] * blocks](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
    const float* x = context.input(0).data<float>();
    float* y = output->data<float>();
    ParallelFor(planes, pixels * block, [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        const int64_t first = plane % blocks * block;
        const int64_t lanes = std::min(block, channels - first);
        const int64_t plain_at = (plane / blocks * channels + first) * pixels;
        const int64_t blocked_at = plane * pixels * block;
        if (to_blocked) {
          if (lanes < block) std::fill_n(y + blocked_at, pixels * block, 0.0f);
          simd::Transpose(x + plain_at, pixels, y + blocked_at, block, lanes, pixels);
        } else {
          simd::Transpose(x + blocked_at, block, y + plain_at, pixels, pixels, lanes);
        }
      }
    });
    return absl::OkStatus();
  };
}

absl::StatusOr<Kernel> PrepareToBlocked(PrepareContext& node) {
  const auto& [dtype, x, layout] = node.input(0);
  const int64_t channels = node.attribute<int64_t>("channels");
  if (dtype != DType::kFloat32 || x.rank() != 4 || x[1] != channels) {
    return Invalid("the input is ", node.input(0), ", but the weights are for float32 images of ",
                   channels, " channels");
  }
  node.SetOutput(0, dtype, {x[0], CeilDiv(channels, BlockSize()), x[2], x[3], BlockSize()});
  return Reblock(x, /*to_blocked=*/true);
}

absl::StatusOr<Kernel> PrepareFromBlocked(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckBlocked(node.input(0)));
  const Shape& x = node.input(0).shape;
  const Shape plain = {x[0], node.attribute<int64_t>("channels"), x[2], x[3]};
  if (CeilDiv(plain[1], x[4]) != x[1]) return Invalid(x, " has no ", plain[1], " channels");
  node.SetOutput(0, DType::kFloat32, plain);
  return Reblock(plain, /*to_blocked=*/false);
}

// Output channel i is channel `channels[i]` of input `sources[i]`: any Concat, Split and shuffle
// that does not keep to whole blocks, in one pass.
absl::StatusOr<Kernel> PrepareGatherChannels(PrepareContext& node) {
  const Ints& sources = node.attribute<Ints>("sources");
  const Ints& channels = node.attribute<Ints>("channels");
  ALIQUOT_RETURN_IF_ERROR(CheckBlocked(node.input(0)));
  Shape shape = node.input(0).shape;
  const int64_t block = shape[4];
  for (int i = 0; i < node.num_inputs(); ++i) {
    ALIQUOT_RETURN_IF_ERROR(CheckBlocked(node.input(i)));
    shape[1] = node.input(i).shape[1];
    if (node.input(i).shape != shape) return Invalid("the inputs differ in size");
  }
  shape[1] = CeilDiv(std::ssize(channels), block);
  // For each block of the output: the lanes that it takes from each input and block.
  using Lanes = std::array<int32_t, simd::kMaxLanes>;
  std::vector<std::map<std::pair<int, int64_t>, Lanes>> routes(shape[1]);
  for (int64_t i = 0; i < std::ssize(channels); ++i) {
    if (sources.size() != channels.size() || sources[i] < 0 || sources[i] >= node.num_inputs() ||
        channels[i] < 0 ||
        channels[i] >= node.input(static_cast<int>(sources[i])).shape[1] * block) {
      return Invalid("the source of channel ", i, " is out of range");
    }
    const auto [route, is_new] = routes[i / block].try_emplace({sources[i], channels[i] / block});
    if (is_new) route->second.fill(-1);
    route->second[i % block] = static_cast<int32_t>(channels[i] % block);
  }
  node.SetOutput(0, DType::kFloat32, shape);
  const int64_t pixels = shape.elements(2, 4);
  const size_t moved = shape[0] * channels.size() * pixels * sizeof(float);
  return [=, routes = std::move(routes)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
    ParallelFor(shape[0] * shape[1], pixels * block, [&](int64_t begin, int64_t end) {
      for (int64_t plane = begin; plane < end; ++plane) {
        absl::InlinedVector<simd::LaneSource, simd::kMaxLanes> from;
        for (const auto& [source, lanes] : routes[plane % shape[1]]) {
          const Tensor& x = context.input(source.first);
          const int64_t at = plane / shape[1] * x.shape()[1] + source.second;
          from.push_back({x.data<float>() + at * pixels * block, lanes.data()});
        }
        simd::GatherLanes(from, static_cast<int>(block),
                          output->data<float>() + plane * pixels * block, pixels);
      }
    });
    context.RecordCopy(moved, Reason::kSplitsBlock);
    return absl::OkStatus();
  };
}

// Spreads each run of h × w blocks of channels over h × w pixels.
absl::StatusOr<Kernel> PreparePixelShuffle(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckBlocked(node.input(0)));
  const Shape& x = node.input(0).shape;
  const Ints& factors = node.attribute<Ints>("factors");
  if (factors.size() != 2 || factors[0] < 1 || factors[1] < 1 || x[1] % factors[0] != 0 ||
      x[1] / factors[0] % factors[1] != 0) {
    return Invalid("the factors do not divide the channels of ", x);
  }
  const int64_t blocks = x[1] / factors[0] / factors[1];
  const Strides from = DenseStrides({x[0] * blocks, factors[0], factors[1], x[2], x[3], x[4]});
  const StridedCopy copy(DType::kFloat32, {x[0] * blocks, x[2], factors[0], x[3], factors[1], x[4]},
                         {from[0], from[3], from[1], from[4], from[2], from[5]});
  node.SetOutput(0, DType::kFloat32, {x[0], blocks, x[2] * factors[0], x[3] * factors[1], x[4]});
  return [copy](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * y, context.AllocateOutput(0));
    copy(context.input(0).raw(), y->raw());
    return absl::OkStatus();
  };
}

// Zeroes the lanes that hold no channel. The second input has the channels of each block.
absl::StatusOr<Kernel> PrepareClearPadding(PrepareContext& node) {
  ALIQUOT_RETURN_IF_ERROR(CheckBlocked(node.input(0)));
  const Shape& x = node.input(0).shape;
  ALIQUOT_ASSIGN_OR_RETURN(Ints lanes, RequireInts(node, 1));
  const auto fits = [&](int64_t count) { return count >= 0 && count <= x[4]; };
  if (std::ssize(lanes) != x[1] || !std::ranges::all_of(lanes, fits)) {
    return Invalid("the channels do not fit the blocks of ", x);
  }
  node.SetOutput(0, DType::kFloat32, x);
  return [x, lanes = std::move(lanes)](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    const float* source = context.input(0).data<float>();
    float* y = output->data<float>();
    if (y != source) std::copy_n(source, output->elements(), y);
    const int64_t block = x[4], plane_size = x.elements(2, 5);
    for (int64_t plane = 0; plane < x[0] * x[1]; ++plane, y += plane_size) {
      for (int64_t lane = lanes[plane % x[1]]; lane < block; ++lane) {
        for (int64_t at = lane; at < plane_size; at += block) y[at] = 0;
      }
    }
    return absl::OkStatus();
  };
}

}  // namespace

void RegisterBlockedOps() {
  RegisterOp({.name = "_ToBlocked",
              .attributes = {{"channels", 0}},
              .prepare = PrepareToBlocked,
              .cut = CutBySamples,
              .band = BandOfFirstInput});
  RegisterOp({.name = "_FromBlocked",
              .attributes = {{"channels", 0}},
              .prepare = PrepareFromBlocked,
              .cut = CutBySamples,
              .band = BandOfFirstInput});
  RegisterOp({.name = "_GatherChannels",
              .inputs = {1, kUnbounded},
              .attributes = {{"sources", Ints()}, {"channels", Ints()}},
              .prepare = PrepareGatherChannels,
              .cut = [](CutContext& at) { return at.axis == 0 && CutAllInputs(at); },
              .band = BandOfAllInputs});
  RegisterOp(
      {.name = "_ClearPadding",
       .inputs = {2},
       .forwards = {{0, 0}},
       .prepare = PrepareClearPadding,
       .cut = [](CutContext& at) { return CutByPlanes(at) && (at.axis == 0 || at.CutInput(1, 0)); },
       .band = BandOfFirstInput});
  RegisterOp({.name = "_PixelShuffle",
              .attributes = {{"factors", Ints()}},
              .prepare = PreparePixelShuffle,
              .cut = CutByPlanes,
              .band = BandUpsampled});
}

}  // namespace aliquot::ops
