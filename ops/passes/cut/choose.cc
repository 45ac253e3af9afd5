// Chooses cuts: first the batch, and then, round by round, whatever holds the peak. A round is kept
// only if the peak falls.
#include <algorithm>
#include <numeric>

#include "aliquot/runtime/pass.h"
#include "ops/passes/cut/apply.h"
#include "ops/support/support.h"
#include "runtime/compile/compile.h"
#include "runtime/compile/phases.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::ops::cut {
namespace {

using internal::GraphIndex;
using internal::MemoryProfile;

// How much time a cut may cost.
struct Terms {
  int64_t least_piece_bytes;    // For each thread, so that a piece outweighs its overhead.
  int64_t least_weighted_rows;  // See Rule.
  bool may_accumulate;
  double least_gain;  // Of a round, as a share of the peak.
};
constexpr Terms kNextToNothing = {128 << 10, 128, false, 0.05};
constexpr Terms kAnyCost = {256, 32, true, 0.005};

// These keep the time spent here in proportion to the graph.
constexpr int64_t kMaxBatchNodes = 20'000;
constexpr int64_t kMaxNodesTimesRounds = 200'000;
constexpr int kMaxRounds = 32;
constexpr int64_t kMaxPieces = 16;  // Of one cut at the peak.

int64_t BytesOf(const Graph& graph, ValueId value) {
  if (value == kNoValue || !graph.values[value].type) return 0;
  return static_cast<int64_t>(graph.values[value].type->bytes());
}

// Whether a Concat, Split or Slice copies because of the batch.
bool CopiesForBatch(const Graph& graph, const Node& node) {
  const Views views = FindOp(node.op)->views;
  if (views != Views::kJoins && views != Views::kSlices) return false;
  const ValueId part = views == Views::kJoins ? node.inputs[0] : node.outputs[0];
  const ValueId whole = views == Views::kJoins ? node.outputs[0] : node.inputs[0];
  return graph.values[part].type->shape[1] != graph.values[whole].type->shape[1];
}

class Chooser {
 public:
  Chooser(Graph& graph, const ModelOptions& options) : graph_(graph), options_(options) {}

  absl::Status Run() {
    const auto can_be_cut = [&](const Node& node) { return RuleFor(graph_, node).has_value(); };
    if (std::ranges::none_of(graph_.nodes, can_be_cut)) return absl::OkStatus();
    stops_when_it_fits_ = options_.memory_limit && options_.prefer == Prefer::kSpeed;
    ALIQUOT_ASSIGN_OR_RETURN(profile_, Profile(graph_));
    if (options_.prefer == Prefer::kMemory) return CutOn(kAnyCost);
    if (!stops_when_it_fits_) return CutOn(kNextToNothing);
    Graph uncut = graph_;
    MemoryProfile uncut_profile = profile_;
    ALIQUOT_RETURN_IF_ERROR(CutOn(kNextToNothing));
    const bool has_cheap_cuts = profile_.peak_bytes != uncut_profile.peak_bytes || batch_is_cut_;
    ALIQUOT_RETURN_IF_ERROR(CutOn(kAnyCost));
    if (IsDone() || !has_cheap_cuts) return absl::OkStatus();
    // Coarse cuts can stand in the way of fine ones. Without them this goes the way of
    // Prefer::kMemory, so it meets every limit that that does.
    graph_ = std::move(uncut);
    profile_ = std::move(uncut_profile);
    batch_is_cut_ = false;
    return CutOn(kAnyCost);
  }

 private:
  absl::StatusOr<MemoryProfile> Profile(const Graph& graph) const {
    return internal::ProfileMemory(graph, options_.threads, /*plan=*/stops_when_it_fits_);
  }

  bool IsDone() const {
    return stops_when_it_fits_ && std::cmp_less_equal(profile_.arena_bytes, *options_.memory_limit);
  }

  absl::Status CutOn(const Terms& terms) {
    terms_ = terms;
    terms_.least_piece_bytes *= options_.threads;
    if (!IsDone() && !batch_is_cut_) {
      const std::vector<Cut> batch = BatchCut();
      const bool saves_copies = !batch.empty() && batch[0].pieces == batch[0].units &&
                                std::ranges::any_of(batch[0].nodes, [&](const auto& entry) {
                                  return CopiesForBatch(graph_, graph_.nodes[entry.first]);
                                });
      ALIQUOT_ASSIGN_OR_RETURN(batch_is_cut_, Try(batch, saves_copies ? 0 : terms.least_gain));
    }
    int64_t work = 0;
    for (int round = 0; round < kMaxRounds && work < kMaxNodesTimesRounds && !IsDone(); ++round) {
      work += std::ssize(graph_.nodes);
      ALIQUOT_ASSIGN_OR_RETURN(const bool kept, Try(PeakCuts(), terms.least_gain));
      if (!kept) break;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Try(const std::vector<Cut>& cuts, double least_gain) {
    if (cuts.empty()) return false;
    Graph graph = Apply(graph_, cuts);
    ALIQUOT_RETURN_IF_ERROR(internal::Settle(graph, options_.threads));
    ALIQUOT_ASSIGN_OR_RETURN(MemoryProfile profile, Profile(graph));
    const auto peak = static_cast<double>(profile_.peak_bytes);
    if (static_cast<double>(profile.peak_bytes) > peak * (1 - least_gain)) return false;
    graph_ = std::move(graph);
    profile_ = std::move(profile);
    return true;
  }

  int64_t MostPieces(const Rule& rule) const {
    return rule.weighted_rows == 0 ? rule.units : rule.weighted_rows / terms_.least_weighted_rows;
  }

  // Every node that can run by groups of the first input's samples.
  std::vector<Cut> BatchCut() const {
    Cut cut;
    for (const GraphInput& input : graph_.inputs) {
      const std::optional<TensorType>& type = graph_.values[input.value].type;
      if (cut.units <= 1 && type && type->shape.rank() > 1) cut.units = type->shape[0];
    }
    cut.pieces = std::min({cut.units, profile_.peak_bytes / terms_.least_piece_bytes,
                           kMaxBatchNodes / std::ssize(graph_.nodes)});
    if (cut.pieces < 2) return {};
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
      const Node& node = graph_.nodes[index];
      std::optional<Rule> rule = RuleFor(graph_, node);
      if (rule && graph_.values[node.outputs[0]].type->shape[0] > 1 &&
          rule->units % cut.units == 0 && MostPieces(*rule) >= cut.pieces) {
        cut.nodes.emplace(index, *std::move(rule));
      }
    }
    if (cut.nodes.size() < 2) return {};
    return {std::move(cut)};
  }

  // The node that makes a large value and all that read it, if each can do so by pieces.
  std::map<int, Rule> AroundValue(const GraphIndex& index, ValueId value) const {
    std::map<int, Rule> nodes;
    const std::optional<Rule> maker = RuleFor(graph_, graph_.nodes[index.producer(value)]);
    if (!maker || index.is_output(value) || index.readers(value).empty()) return {};
    nodes.emplace(index.producer(value), *maker);
    for (const int reader : index.readers(value)) {
      const Node& node = graph_.nodes[reader];
      const auto reads_pieces = [&](const std::optional<Rule>& rule) {
        for (size_t i = 0; rule && i < node.inputs.size(); ++i) {
          if (node.inputs[i] == value && rule->input_axes[i] == kWhole) return false;
        }
        return rule.has_value();
      };
      if (nodes.contains(reader)) continue;
      std::optional<Rule> rule = RuleFor(graph_, node);
      if (!reads_pieces(rule) && terms_.may_accumulate) rule = AccumulatingRuleFor(graph_, node);
      if (!reads_pieces(rule)) return {};
      nodes.emplace(reader, *std::move(rule));
    }
    return nodes;
  }

  // Chains of nodes that large values link, largest first, and that run at the peak.
  std::vector<Cut> PeakCuts() const {
    const GraphIndex index(graph_);
    std::vector<ValueId> large;
    for (const Node& node : graph_.nodes) {
      std::ranges::copy_if(node.outputs, std::back_inserter(large), [&](ValueId value) {
        return 4 * BytesOf(graph_, value) >= profile_.peak_bytes &&
               BytesOf(graph_, value) >= 2 * terms_.least_piece_bytes;
      });
    }
    std::ranges::stable_sort(large, std::greater<>(),
                             [&](ValueId id) { return BytesOf(graph_, id); });

    std::vector<Cut> chains;
    std::vector<int> chain_of(graph_.nodes.size(), -1);
    for (const ValueId value : large) {
      Link(AroundValue(index, value), BytesOf(graph_, value), chains, chain_of);
    }
    std::vector<Cut> cuts;
    for (size_t time = 0; time < profile_.order.size(); ++time) {
      const int chain = chain_of[profile_.order[time]];
      const auto live = static_cast<double>(profile_.live_bytes[time]);
      if (chain >= 0 && !chains[chain].nodes.empty() &&
          live > static_cast<double>(profile_.peak_bytes) * (1 - terms_.least_gain)) {
        cuts.push_back(std::exchange(chains[chain], {}));
      }
    }
    return cuts;
  }

  // Puts the nodes, and the chains that they are in, into one chain, if that leaves two pieces.
  void Link(std::map<int, Rule> nodes, int64_t bytes, std::vector<Cut>& chains,
            std::vector<int>& chain_of) const {
    const int64_t piece_bytes =
        std::max(terms_.least_piece_bytes, profile_.peak_bytes / kMaxPieces);
    int64_t units = 0;
    int64_t pieces = bytes / piece_bytes;
    int into = -1;
    for (const auto& [node, rule] : nodes) {
      if (chain_of[node] < 0) continue;
      const Cut& chain = chains[chain_of[node]];
      if (chain.nodes.at(node).accumulates != rule.accumulates) return;
      if (into < 0 || chain.nodes.size() > chains[into].nodes.size()) into = chain_of[node];
    }
    // A chain's pieces were chosen for a larger value than this.
    if (into >= 0) pieces = chains[into].pieces;
    for (const auto& [node, rule] : nodes) {
      units = std::gcd(units, chain_of[node] < 0 ? rule.units : chains[chain_of[node]].units);
      pieces = std::min(
          {pieces, MostPieces(rule), chain_of[node] < 0 ? pieces : chains[chain_of[node]].pieces});
    }
    if (std::min(pieces, units) < 2) return;
    if (into < 0) {
      into = static_cast<int>(chains.size());
      chains.emplace_back();
    }
    for (auto& [node, rule] : nodes) {
      if (chain_of[node] == into) continue;
      std::map<int, Rule> joining = {{node, std::move(rule)}};
      if (chain_of[node] >= 0) joining = std::exchange(chains[chain_of[node]].nodes, {});
      for (const auto& entry : joining) chain_of[entry.first] = into;
      chains[into].nodes.merge(joining);
    }
    chains[into].units = units;
    chains[into].pieces = std::min(pieces, units);
  }

  Graph& graph_;
  const ModelOptions& options_;
  Terms terms_ = kNextToNothing;
  MemoryProfile profile_;
  bool stops_when_it_fits_ = false;
  bool batch_is_cut_ = false;
};

}  // namespace

absl::Status ChooseCuts(Graph& graph, const ModelOptions& options) {
  return Chooser(graph, options).Run();
}

}  // namespace aliquot::ops::cut
