// NonMaxSuppression.
#include <algorithm>
#include <cmath>

#include "ops/prepare/support.h"

namespace aliquot::ops {
namespace {

// The area that two boxes share, over the area that they cover.
float Overlap(const float* a, const float* b, bool centred) {
  float shared = 1;
  float areas[] = {1, 1};
  for (const int axis : {0, 1}) {
    const auto sides = [&](const float* box) -> std::pair<float, float> {
      if (centred) return {box[axis] - box[axis + 2] / 2, box[axis] + box[axis + 2] / 2};
      return std::minmax(box[axis], box[axis + 2]);
    };
    const auto [a_low, a_high] = sides(a);
    const auto [b_low, b_high] = sides(b);
    shared *= std::max(std::min(a_high, b_high) - std::max(a_low, b_low), 0.0f);
    areas[0] *= a_high - a_low;
    areas[1] *= b_high - b_low;
  }
  return shared > 0 ? shared / (areas[0] + areas[1] - shared) : 0;
}

absl::StatusOr<Kernel> PrepareSuppression(PrepareContext& node) {
  if (node.input(0).dtype != DType::kFloat32) return UnsupportedType(node.input(0).dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32, 1, 2));
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kFloat32, 3));
  const Shape& shape = node.input(1).shape;
  if (shape.rank() != 3 || node.input(0).shape != Shape{shape[0], shape[2], 4}) {
    return Invalid("the boxes ", node.input(0).shape, " do not fit the scores ", shape);
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Ints limit, RequireInts(node, 2));
  const int64_t classes = shape[1];
  const int64_t count = shape[2];
  const int64_t most = limit.empty() ? 0 : std::clamp<int64_t>(limit[0], 0, count);
  node.SetBoundedOutput(0, DType::kInt64, {shape[0] * classes * most, 3});
  node.SetScratchBytes(count * sizeof(int64_t));
  const bool centred = node.attribute<int64_t>("center_point_box") != 0;
  return Kernel([=, lists = shape[0] * classes](KernelContext& context) -> absl::Status {
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.AllocateOutput(0));
    const std::span<const float> iou = context.input(3).values<float>();
    const std::span<const float> least = context.input(4).values<float>();
    auto* const order = reinterpret_cast<int64_t*>(context.scratch().data());
    int64_t* y = output->data<int64_t>();
    for (int64_t list = 0; list < lists; ++list) {
      const float* boxes = context.input(0).data<float>() + list / classes * count * 4;
      const float* scores = context.input(1).data<float>() + list * count;
      int64_t* end = order;
      for (int64_t i = 0; i < count; ++i) {
        if (least.empty() ? !std::isnan(scores[i]) : scores[i] > least[0]) *end++ = i;
      }
      std::sort(order, end, [&](int64_t a, int64_t b) {
        return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
      });
      int64_t* kept = order;  // Those that are chosen move to the front.
      for (const int64_t* next = order; next != end && kept - order < most; ++next) {
        const auto covers = [&](int64_t chosen) {
          return Overlap(boxes + 4 * chosen, boxes + 4 * *next, centred) >
                 (iou.empty() ? 0 : iou[0]);
        };
        if (std::any_of(order, kept, covers)) continue;
        *kept++ = *next;
        for (const int64_t entry : {list / classes, list % classes, *next}) *y++ = entry;
      }
    }
    return context.ShrinkOutput(0, {(y - output->data<int64_t>()) / 3, 3});
  });
}

}  // namespace

void RegisterSuppression() {
  RegisterOp({.name = "NonMaxSuppression",
              .inputs = {2, 5},
              .attributes = {{"center_point_box", 0}},
              .prepare = PrepareSuppression});
}

}  // namespace aliquot::ops
