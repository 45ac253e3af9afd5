// Runs chains of local ops by bands of rows, so that the images between them never exist whole.
#pragma once

#include <optional>
#include <vector>

#include "ops/prepare/bands.h"
#include "runtime/compile/compile.h"

namespace aliquot::ops::cut {

// What the node's op declares, if it can run by bands. It refers to `graph`.
std::optional<BandContext> BandRuleFor(const Graph& graph, const Node& node);

// Bands at the edges of an image differ, and each form is planned on its own.
inline constexpr size_t kMaxBandForms = 24;

struct Banding {
  std::vector<int> nodes;  // In an order in which they run with no other node between them.
  double share = 1;        // Of each image's rows, in one band.
  // Each band keeps the rows that the next needs too. Otherwise they are computed again.
  bool keeps = false;
  std::string bounds;  // Why the chain is no longer, for people.
};

// The bandings that lower the peak the most, for at most `overhead` times the graph's time. Both
// are estimates.
std::vector<Banding> ChooseBands(const Graph& graph, const internal::MemoryProfile& profile,
                                 double overhead, int threads);

// The bandings share no node. The result is yet to be settled. Absent if the bands of one take
// too many different forms.
absl::StatusOr<std::optional<Graph>> LoopOverBands(const Graph& graph,
                                                   const std::vector<Banding>& bandings,
                                                   const internal::Context& context);

}  // namespace aliquot::ops::cut
