// RotaryEmbedding, which turns pairs of each head's elements by the angles of its position.
#include <algorithm>

#include "ops/attention/attention.h"
#include "ops/prepare/support.h"

namespace aliquot::ops::attention {
namespace {

// Beyond ONNX's forms it takes two of ONNX Runtime's: one position, at which every sequence starts,
// and no `num_heads`, for heads that are as wide as the angles say.
absl::StatusOr<Kernel> PrepareRotary(PrepareContext& node) {
  const auto& [dtype, shape, layout] = node.input(0);
  if (dtype != DType::kFloat32) return UnsupportedType(dtype);
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, dtype, 1, 3));
  ALIQUOT_RETURN_IF_ERROR(CheckInputTypes(node, DType::kInt64, 3));
  const Shape& table = node.input(1).shape;
  const bool indexed = node.has_input(3);
  if (shape.rank() < 3 || shape.rank() > 4 || table != node.input(2).shape ||
      table.rank() != (indexed ? 2 : 3) || table.back() == 0) {
    return Invalid("the input ", shape, " does not fit the angles ", table);
  }
  const bool heads_first = shape.rank() == 4;
  const int64_t batch = shape[0];
  const int64_t length = shape[heads_first ? 2 : 1];
  const int64_t stated = node.attribute<int64_t>("num_heads");
  const int64_t width = heads_first ? shape[3] : stated > 0 ? shape[2] / stated : 2 * table.back();
  const int64_t asked = node.attribute<int64_t>(kAsFarAsAngles) != 0
                            ? 2 * table.back()
                            : node.attribute<int64_t>("rotary_embedding_dim");
  const int64_t pairs = (asked > 0 ? asked : width) / 2;
  if (width == 0 || shape.back() % width != 0 || 2 * pairs > width || pairs > table.back()) {
    return Invalid("heads of ", width, " elements do not fit the angles ", table);
  }
  const Shape places = indexed ? node.input(3).shape : Shape{table[0], table[1]};
  const bool counts_on = places.rank() < 2 && places.elements() == 1;
  if (length > 0 && !counts_on && places != Shape{batch, length} && places != Shape{1, length}) {
    return Invalid("the positions ", places, " do not fit the input ", shape);
  }
  node.SetOutput(0, dtype, shape);
  const int64_t heads = heads_first ? shape[1] : shape[2] / width;
  const bool interleaved = node.attribute<int64_t>("interleaved") != 0;
  const int64_t count = places.elements();
  return Kernel([=](KernelContext& context) -> absl::Status {
    const std::span<const int64_t> positions = context.input(3).values<int64_t>();
    for (const int64_t position : positions) {
      if (position < 0 || position > table[0] - (counts_on ? length : 1)) {
        return Invalid("the position ", position, " is out of range for the angles ", table);
      }
    }
    ALIQUOT_ASSIGN_OR_RETURN(Tensor * output, context.ForwardInputOrAllocateOutput(0));
    const int64_t step = interleaved ? 2 : 1;
    const int64_t apart = interleaved ? 1 : pairs;
    ParallelFor(batch * heads * length, width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t token =
            heads_first ? row / (heads * length) * length + row % length : row / heads;
        const int64_t place = counts_on ? positions[0] + token % length
                              : indexed ? positions[token % count]
                                        : token % count;
        const float* cosines = context.input(1).data<float>() + place * table.back();
        const float* sines = context.input(2).data<float>() + place * table.back();
        const float* x = context.input(0).data<float>() + row * width;
        float* y = output->data<float>() + row * width;
        for (int64_t i = 0; i < pairs; ++i) {
          const float a = x[i * step];
          const float b = x[i * step + apart];
          y[i * step] = a * cosines[i] - b * sines[i];
          y[i * step + apart] = a * sines[i] + b * cosines[i];
        }
        if (x != y) std::copy(x + 2 * pairs, x + width, y + 2 * pairs);
      }
    });
    return absl::OkStatus();
  });
}

}  // namespace

void RegisterRotaryEmbedding() {
  RegisterOp({.name = "RotaryEmbedding",
              .inputs = {3, 4},
              .attributes = {{"interleaved", 0}, {"num_heads", 0}, {"rotary_embedding_dim", 0}},
              .forwards = {{0, 0}},
              .prepare = PrepareRotary});
}

}  // namespace aliquot::ops::attention
