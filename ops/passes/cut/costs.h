// What the choice of cuts goes by. The times are rough, and only their ratios matter.
#pragma once

#include <optional>

#include "ops/prepare/bands.h"

namespace aliquot::ops::cut {

inline constexpr double kMultipliesPerCycle = 24;
inline constexpr double kBytesPerCycle = 8;
inline constexpr double kCyclesPerNode = 8000;  // To start one, for each thread.

inline constexpr int64_t kMaxPieces = 16;  // Of one cut at the peak.

// 0 for a value that is left out, or has no type.
inline int64_t BytesOf(const Graph& graph, ValueId value) {
  if (value == kNoValue || !graph.values[value].type) return 0;
  return static_cast<int64_t>(graph.values[value].type->bytes());
}

// `rule` is the node's, if it has one.
inline double CyclesOf(const Graph& graph, const Node& node,
                       const std::optional<BandContext>& rule) {
  double bytes = 0;
  for (const ValueId value : node.outputs) bytes += 2 * static_cast<double>(BytesOf(graph, value));
  if (!rule || !rule->multiplies) return bytes / kBytesPerCycle;
  const TensorType& image = *graph.values[rule->factor > 1 ? node.inputs[0] : node.outputs[0]].type;
  const int64_t channels =
      rule->has_channels_last
          ? image.shape.back()
          : image.shape[1] * (image.layout == Layout::kBlocked ? image.shape.back() : 1);
  const int64_t pixels = image.shape.elements() / channels;
  const auto weights = static_cast<double>(graph.values[node.inputs[1]].type->shape.elements());
  return bytes / kBytesPerCycle + static_cast<double>(pixels) * weights / kMultipliesPerCycle;
}

}  // namespace aliquot::ops::cut
