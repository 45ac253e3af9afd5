#include "ops/passes/cut/second_pass.h"

#include <algorithm>
#include <numeric>

#include "ops/passes/cut/apply.h"
#include "ops/passes/cut/bands.h"
#include "ops/passes/cut/costs.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::ops::cut {
namespace {

constexpr int64_t kLeastWidening = 2;    // Of the image, over what it is made from.
constexpr int64_t kLeastNarrowing = 64;  // To its summary.

// The maker of the image that this node sums up, and the node itself, if a second pass would help.
std::optional<Cut> PassFor(const Graph& graph, const internal::GraphIndex& index, int summary,
                           int64_t peak_bytes) {
  const Node& node = graph.nodes[summary];
  if (node.inputs.size() != 1) return std::nullopt;
  const ValueId image = node.inputs[0];
  const int maker = index.producer(image);
  const int64_t bytes = BytesOf(graph, image);
  if (maker < 0 || 4 * bytes < peak_bytes || bytes > peak_bytes ||
      kLeastNarrowing * BytesOf(graph, node.outputs[0]) > bytes || index.is_output(image) ||
      index.is_awaited(image) || index.readers(image).size() < 2 ||
      index.readers(image)[0] != summary || graph.nodes[maker].outputs.size() != 1) {
    return std::nullopt;
  }
  int64_t sources = 0;
  for (const ValueId value : graph.nodes[maker].inputs) {
    if (index.producer(value) >= 0) sources += BytesOf(graph, value);
  }
  std::optional<Rule> making = RuleFor(graph, graph.nodes[maker]), summing = RuleFor(graph, node);
  if (kLeastWidening * sources > bytes || !making || !summing) return std::nullopt;
  const int64_t units = std::gcd(making->units, summing->units);
  if (units < 2) return std::nullopt;
  return Cut{{{maker, *std::move(making)}, {summary, *std::move(summing)}},
             units,
             std::min(units, kMaxPieces)};
}

}  // namespace

std::optional<Graph> AddSecondPasses(const Graph& graph, int64_t peak_bytes, double overhead) {
  const internal::GraphIndex index(graph);
  std::vector<Cut> cuts;
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    if (std::optional<Cut> cut = PassFor(graph, index, node, peak_bytes))
      cuts.push_back(*std::move(cut));
  }
  if (cuts.empty()) return std::nullopt;
  const auto cycles = [&](const Node& node) {
    return CyclesOf(graph, node, BandRuleFor(graph, node));
  };
  double spare = 0;
  for (const Node& node : graph.nodes) spare += overhead * cycles(node);

  Graph twice = graph;
  std::vector<Node> remade;
  for (const Cut& cut : cuts) {
    Node& maker = twice.nodes[cut.nodes.begin()->first];
    spare -= cycles(maker);
    if (spare < 0) return std::nullopt;
    const ValueId image = maker.outputs[0];
    remade.push_back(maker);
    const ValueId first = twice.AddValue(graph.values[image].name + "#summed");
    twice.values[first].type = graph.values[image].type;
    maker.outputs[0] = twice.nodes[cut.nodes.rbegin()->first].inputs[0] = first;
  }
  twice = Apply(twice, cuts);
  for (Node& maker : remade) {
    const auto reads = [&](const Node& node) {
      return std::ranges::count(node.inputs, maker.outputs[0]) > 0;
    };
    const auto reader = std::ranges::find_if(twice.nodes, reads);
    twice.nodes.insert(reader, std::move(maker));
  }
  return twice;
}

}  // namespace aliquot::ops::cut
