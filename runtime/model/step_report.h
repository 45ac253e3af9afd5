// The figures of a step by name, for the interfaces that have no StepStats.
#pragma once

#include <array>
#include <variant>

#include "aliquot/runtime/model.h"

namespace aliquot::internal {

struct StepFigure {
  const char* name;  // A literal, as in `aliquot run --json`.
  std::variant<size_t, int64_t, double> value;
};

inline auto FiguresOf(const StepStats& stats) {
  const auto figures = std::to_array<StepFigure>({
      {"arena_bytes", stats.arena_bytes},
      {"unplanned_bytes", stats.unplanned_bytes},
      {"live_bytes", stats.live_bytes},
      {"copied_bytes", stats.copied_bytes},
      {"output_copied_bytes", stats.output_copied_bytes},
      {"forwarded", stats.forwarded},
      {"collectives", stats.collectives},
      {"weight_bytes", stats.weight_bytes},
      {"mapped_bytes", stats.mapped_bytes},
      {"narrowed_bytes", stats.narrowed_bytes},
      {"state_bytes", stats.state_bytes},
      {"cache_bytes", stats.cache_bytes},
      {"resident_bytes", stats.resident_bytes},
      {"plan_ms", stats.plan_ms},
  });
  static_assert(sizeof(StepStats) == std::tuple_size_v<decltype(figures)> * sizeof(int64_t),
                "List each figure of StepStats here, and in the StepStats of _model.py.");
  return figures;
}

}  // namespace aliquot::internal
