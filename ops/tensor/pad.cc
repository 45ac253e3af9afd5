// Pad.
#include <algorithm>
#include <cstring>

#include "ops/prepare/bands.h"
#include "ops/prepare/cuts.h"
#include "ops/prepare/move.h"
#include "ops/prepare/support.h"
#include "ops/rewrite/rewriter.h"
#include "ops/tensor/arguments.h"
#include "ops/tensor/chunks.h"
#include "ops/tensor/remap.h"

namespace aliquot::ops {
namespace {

enum class Mode : uint8_t {
  kConstant,
  kEdge,
  kReflect,
  kWrap,
  kSymmetric
};  // The last is TensorFlow's.

// The element that stands at `index` when `size` elements are continued in both directions.
int64_t Continue(Mode mode, int64_t index, int64_t size) {
  if (index >= 0 && index < size) return index;
  if (mode == Mode::kConstant) return kOutside;
  if (mode == Mode::kEdge || size == 1) return std::clamp<int64_t>(index, 0, size - 1);
  const int64_t period = mode == Mode::kWrap      ? size
                         : mode == Mode::kReflect ? 2 * (size - 1)
                                                  : 2 * size;
  const int64_t phase = (index % period + period) % period;
  return phase < size ? phase : period - phase - (mode == Mode::kSymmetric ? 1 : 0);
}

// A negative amount crops the axis, before the other end is padded.
absl::StatusOr<AxisMap> MapAxis(Mode mode, int axis, int64_t size, int64_t before, int64_t after) {
  if (std::max(before, after) > kMaxTensorBytes) {
    return Invalid("padding by ", std::max(before, after), " overflows the size of a tensor");
  }
  if (std::min(before, after) < -kMaxTensorBytes || size + before + after < 0) {
    return Invalid("the pads ", before, " and ", after, " remove more than the ", size,
                   " elements of axis ", axis);
  }
  const int64_t padded = size + before + after;
  const int64_t cropped = std::max<int64_t>(-before, 0);
  const int64_t kept = std::max<int64_t>(size - cropped + std::min<int64_t>(after, 0), 0);
  if (kept == 0 && padded > 0 && mode != Mode::kConstant) {
    return Invalid("axis ", axis, " has no element to repeat");
  }
  const int64_t start = std::clamp<int64_t>(before, 0, padded);
  const auto source = [=](int64_t index) {
    const int64_t found = Continue(mode, index - start, kept);
    return found == kOutside ? kOutside : cropped + found;
  };
  return AxisMap{axis, padded, source, start, start + kept};
}

absl::StatusOr<Kernel> PreparePad(PrepareContext& node) {
  const TensorType& x = node.input(0);
  ALIQUOT_ASSIGN_OR_RETURN(
      const Mode mode,
      Choice<Mode>(node, "mode", {"constant", "edge", "reflect", "wrap", "symmetric"}));
  if (node.has_input(2) &&
      (node.input(2).dtype != x.dtype || node.input(2).shape.elements() != 1)) {
    return Invalid("the constant must be one ", x.dtype, ", not ", node.input(2));
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Ints pads, RequireInts(node, 1));
  Ints axes = AllAxes(x.shape.rank());
  if (node.has_input(3)) {
    ALIQUOT_ASSIGN_OR_RETURN(axes, RequireInts(node, 3));
    ALIQUOT_ASSIGN_OR_RETURN(axes, NormalizeAxes(axes, x.shape.rank()));
  }
  if (pads.size() != 2 * axes.size()) {
    return Invalid("it has ", pads.size(), " pads for ", axes.size(), " axes");
  }

  std::vector<AxisMap> maps;
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t after = pads[axes.size() + i];
    if (pads[i] == 0 && after == 0) continue;
    ALIQUOT_ASSIGN_OR_RETURN(maps.emplace_back(),
                             MapAxis(mode, axes[i], x.shape[axes[i]], pads[i], after));
  }
  std::ranges::sort(maps, {}, &AxisMap::axis);
  const auto appends = [&](const AxisMap& map) {
    return map.run_begin == 0 && map.run_end == x.shape[map.axis];
  };
  if (IsSpent(node) && mode == Mode::kConstant && !node.has_input(2) && !maps.empty() &&
      std::ranges::all_of(maps, appends)) {
    Shape padded = x.shape;
    for (const AxisMap& map : maps) padded[map.axis] = map.size;
    node.SetOutput(0, x.dtype, padded);
    return MoveSpentInput(x.shape, DenseStrides(x.shape), DenseStrides(padded));
  }
  ALIQUOT_ASSIGN_OR_RETURN(Tensor zero, Tensor::Allocate(x.dtype, {}));
  std::memset(zero.raw(), 0, zero.bytes());
  return PrepareRemap(node, std::move(maps), std::move(zero), 2);
}

bool CutPad(CutContext& at) {
  const Ints pads = InputInts(at, 1);
  return !at.has_input(3) && pads[at.axis] == 0 && pads[at.axis + at.output().rank()] == 0 &&
         at.CutInput(0, at.axis);
}

// A band is padded at both ends, and has so many more rows that only a true edge's padding is used.
bool BandPad(BandContext& at) {
  if (at.has_input(3) || at.node.attributes.Get<std::string>("mode") == "wrap") return false;
  const Ints pads = *ConstantInts(at.graph, at.node.inputs[1]);
  const int64_t top = pads[BandContext::kRowAxis],
                bottom = pads[BandContext::kRowAxis + at.output().rank()];
  at.uses[0] = BandContext::Use::kWindow;
  at.makes_more = true;
  at.before = top + 2 * bottom;
  at.after = top;
  return std::min(top, bottom) >= 0 && std::max(top, bottom) < at.input(0)[BandContext::kRowAxis];
}

}  // namespace

void RegisterPad() {
  RegisterOp({.name = "Pad",
              .inputs = {2, 4},
              .attributes = {{"mode", "constant"}},
              .views = Views::kRelabels,
              .prepare = PreparePad,
              .cut = CutPad,
              .band = BandPad});
}

}  // namespace aliquot::ops
