// Chooses cuts: first the batch, then bands of rows, and then, round by round, whatever holds the
// peak. Each is only a proposal from sizes: it is applied to a copy of the graph, and kept if a dry
// run of that shows a lower peak. That is dearer than a formula, but it sees what a formula would
// miss, such as a join that a cut no longer leaves free.
#include <algorithm>
#include <numeric>

#include "ops/passes/cut/apply.h"
#include "ops/passes/cut/bands.h"
#include "ops/passes/cut/batch.h"
#include "ops/passes/cut/costs.h"
#include "ops/passes/cut/second_pass.h"
#include "ops/prepare/support.h"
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
  // Bands copy their rows, so they are for large peaks only, and may add this share to the time.
  int64_t least_banded_peak;
  double band_overhead;
  int64_t most_pieces;  // Of one cut at the peak. A convolution is slower for few channels.
  bool tries_fewer_pieces;
};
constexpr Terms kNextToNothing = {128 << 10, 128, false, 0.05, 16 << 20, 0.05, 8, true};
constexpr Terms kAnyCost = {256, 32, true, 0.005, 1 << 20, 0.10, 16, false};

constexpr double kLeastGainOfBands = 0.1;

// These keep the time spent here in proportion to the graph.
constexpr int64_t kMaxUnrolledNodes = 256;  // A batch that would take more is a loop.
constexpr int64_t kMaxNodesTimesRounds = 200'000;
constexpr int kMaxRounds = 32;
constexpr int kMaxTurns = 3;

// Whether a Concat, Split or Slice copies because of the batch.
bool CopiesForBatch(const Graph& graph, const Node& node) {
  const Views views = FindOp(node.op)->views;
  if (views != Views::kJoins && views != Views::kSlices) return false;
  const ValueId part = views == Views::kJoins ? node.inputs[0] : node.outputs[0];
  const ValueId whole = views == Views::kJoins ? node.outputs[0] : node.inputs[0];
  const Shape& shape = graph.values[part].type->shape;
  return shape.rank() > 1 && shape[1] != graph.values[whole].type->shape[1];
}

// A graph, and what it needs.
struct Choice {
  Graph graph;
  MemoryProfile profile;
};

class Chooser {
 public:
  // With a limit, it stops as soon as the arena is within that.
  Chooser(const Terms& terms, const internal::Context& context, std::optional<size_t> limit)
      : terms_(terms), context_(&context), limit_(limit) {
    terms_.least_piece_bytes *= context.options->threads;
  }

  absl::StatusOr<Choice> Run(Graph graph, bool cuts_batch) && {
    graph_ = std::move(graph);
    ALIQUOT_ASSIGN_OR_RETURN(profile_, Profile(graph_));
    if (cuts_batch && !IsDone()) ALIQUOT_RETURN_IF_ERROR(CutBatch());
    std::optional<Graph> twice;
    if (profile_.peak_bytes >= terms_.least_banded_peak)
      twice = AddSecondPasses(graph_, profile_.peak_bytes, terms_.band_overhead);
    ALIQUOT_RETURN_IF_ERROR(CutPeaksAndBands());
    if (twice && !IsDone()) {
      ALIQUOT_RETURN_IF_ERROR(internal::Settle(*twice, *context_));
      Chooser other = *this;
      other.graph_ = *std::move(twice);
      other.terms_.may_accumulate = true;  // Or else the image's reader would want it whole.
      ALIQUOT_ASSIGN_OR_RETURN(other.profile_, Profile(other.graph_));
      ALIQUOT_RETURN_IF_ERROR(other.CutPeaksAndBands());
      if (other.IsDone() || IsLower(other.profile_, kLeastGainOfBands)) *this = std::move(other);
    }
    return Choice{std::move(graph_), std::move(profile_)};
  }

 private:
  // Pieces by channels cannot be banded afterwards, nor bands cut, so both ways are tried.
  absl::Status CutPeaksAndBands() {
    Chooser banded = *this;
    const int64_t uncut_peak = profile_.peak_bytes;
    ALIQUOT_RETURN_IF_ERROR(CutPeaks());
    if (IsDone()) return absl::OkStatus();
    ALIQUOT_ASSIGN_OR_RETURN(const bool has_bands, banded.TakeTurns(profile_.peak_bytes));
    if (has_bands && (banded.IsDone() || IsLower(banded.profile_, kLeastGainOfBands))) {
      *this = std::move(banded);
      return absl::OkStatus();
    }
    return profile_.peak_bytes < uncut_peak ? TakeTurns(profile_.peak_bytes).status()
                                            : absl::OkStatus();
  }

  // Bands and then cuts, for as long as the cuts leave a peak that only bands can lower. `peak` is
  // what cuts alone reach. Says whether it took any bands.
  absl::StatusOr<bool> TakeTurns(int64_t peak) {
    for (int turn = 0; turn < kMaxTurns; ++turn, peak = profile_.peak_bytes) {
      ALIQUOT_ASSIGN_OR_RETURN(const bool is_lower, CutBands(peak));
      if (!is_lower) return turn > 0;
      const int64_t banded_peak = profile_.peak_bytes;
      ALIQUOT_RETURN_IF_ERROR(CutPeaks());
      if (IsDone() || profile_.peak_bytes == banded_peak) break;
    }
    return true;
  }

  absl::StatusOr<MemoryProfile> Profile(const Graph& graph) const {
    return internal::ProfileMemory(graph, *context_, /*plan=*/limit_.has_value());
  }

  bool IsDone() const { return limit_ && std::cmp_less_equal(profile_.arena_bytes, *limit_); }

  bool IsLower(const MemoryProfile& profile, double least_gain) const {
    return static_cast<double>(profile.peak_bytes) <=
           static_cast<double>(profile_.peak_bytes) * (1 - least_gain);
  }

  absl::StatusOr<bool> Try(Graph graph, double least_gain) {
    ALIQUOT_RETURN_IF_ERROR(internal::Settle(graph, *context_));
    ALIQUOT_ASSIGN_OR_RETURN(MemoryProfile profile, Profile(graph));
    if (!IsLower(profile, least_gain)) return false;
    graph_ = std::move(graph);
    profile_ = std::move(profile);
    return true;
  }

  absl::Status CutBatch() {
    const Cut cut = BatchCut();
    if (cut.nodes.size() < 2) return absl::OkStatus();
    const bool saves_copies =
        cut.pieces == cut.units && std::ranges::any_of(cut.nodes, [&](const auto& entry) {
          return CopiesForBatch(graph_, graph_.nodes[entry.first]);
        });
    const auto cut_further = [&](Graph& body) -> absl::Status {
      ALIQUOT_RETURN_IF_ERROR(internal::Settle(body, *context_));
      Chooser inner = *this;
      inner.limit_.reset();
      ALIQUOT_ASSIGN_OR_RETURN(Choice choice,
                               std::move(inner).Run(std::move(body), /*cuts_batch=*/false));
      body = std::move(choice.graph);
      return absl::OkStatus();
    };
    const bool unrolls = cut.pieces * std::ssize(cut.nodes) <= kMaxUnrolledNodes;
    ALIQUOT_ASSIGN_OR_RETURN(Graph graph, unrolls ? Apply(graph_, {&cut, 1})
                                                  : LoopOverSamples(graph_, cut, cut_further));
    return Try(std::move(graph), saves_copies ? 0 : terms_.least_gain).status();
  }

  absl::StatusOr<bool> CutBands(int64_t peak) {
    if (peak < terms_.least_banded_peak) return false;
    const std::vector<Banding> bandings =
        ChooseBands(graph_, profile_, terms_.band_overhead, context_->options->threads);
    if (bandings.empty()) return false;
    ALIQUOT_ASSIGN_OR_RETURN(std::optional<Graph> graph,
                             LoopOverBands(graph_, bandings, *context_));
    return graph ? Try(*std::move(graph), terms_.least_gain) : false;
  }

  // Once the peak has moved elsewhere, finer pieces only cost time. Where it ends up is known only
  // after the last round, so the rounds are then tried again with half as many pieces.
  absl::Status CutPeaks() {
    Chooser coarse = *this;
    ALIQUOT_ASSIGN_OR_RETURN(const int rounds, CutInRounds(kMaxRounds, /*halves=*/false));
    if (rounds == 0 || !terms_.tries_fewer_pieces) return absl::OkStatus();
    ALIQUOT_RETURN_IF_ERROR(coarse.CutInRounds(rounds, /*halves=*/true).status());
    if (IsLower(coarse.profile_, 0) && coarse.profile_.arena_bytes <= profile_.arena_bytes) {
      *this = std::move(coarse);
    }
    return absl::OkStatus();
  }

  // Gives the number of rounds that it kept.
  absl::StatusOr<int> CutInRounds(int most_rounds, bool halves) {
    int round = 0;
    for (int64_t work = 0; round < most_rounds && work < kMaxNodesTimesRounds && !IsDone();
         ++round) {
      work += std::ssize(graph_.nodes);
      std::vector<Cut> cuts = PeakCuts();
      if (cuts.empty()) break;
      for (Cut& cut : cuts) {
        if (halves && cut.pieces > 2) cut.pieces = CeilDiv(cut.pieces, 2);
      }
      ALIQUOT_ASSIGN_OR_RETURN(const bool kept, Try(Apply(graph_, cuts), terms_.least_gain));
      if (!kept) break;
    }
    return round;
  }

  int64_t MostPieces(const Rule& rule) const {
    return rule.weighted_rows == 0 ? rule.units : rule.weighted_rows / terms_.least_weighted_rows;
  }

  // Every node that can run by groups of the first input's samples.
  Cut BatchCut() const {
    Cut cut;
    for (const GraphInput& input : graph_.inputs) {
      const std::optional<TensorType>& type = graph_.values[input.value].type;
      if (cut.units <= 1 && type && type->shape.rank() > 1) cut.units = type->shape[0];
    }
    cut.pieces = std::min(cut.units, profile_.peak_bytes / terms_.least_piece_bytes);
    if (cut.pieces < 2) return {};
    int64_t most_with_weights = 0;
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
      const Node& node = graph_.nodes[index];
      std::optional<Rule> rule = RuleFor(graph_, node);
      if (!rule || graph_.values[node.outputs[0]].type->shape[0] < 2 ||
          rule->units % cut.units != 0)
        continue;
      if (rule->weighted_rows > 0 &&
          kMaxPieces * BytesOf(graph_, node.outputs[0]) >= profile_.peak_bytes) {
        most_with_weights = std::max(most_with_weights, MostPieces(*rule));
      }
      cut.nodes.emplace(index, *std::move(rule));
    }
    // Fewer pieces are better than leaving out the products that make the large tensors.
    if (most_with_weights >= 2) cut.pieces = std::min(cut.pieces, most_with_weights);
    std::erase_if(cut.nodes,
                  [&](const auto& entry) { return MostPieces(entry.second) < cut.pieces; });
    return cut;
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

  // Chains of nodes that large values link, largest first, and that run at the peak. A value stops
  // existing whole only if its maker and all its readers are in one cut, so those are joined. The
  // peak falls only if it falls wherever it is nearly reached, so all such chains go in one round.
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
        Cut& cut = cuts.emplace_back(std::exchange(chains[chain], {}));
        if (cut.pieces <= terms_.most_pieces) continue;
        cut.pieces = CeilDiv(cut.units, CeilDiv(cut.units, terms_.most_pieces));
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

  Terms terms_;
  const internal::Context* context_;
  std::optional<size_t> limit_;
  Graph graph_;
  MemoryProfile profile_;
};

}  // namespace

absl::Status ChooseCuts(internal::PassInput& input) {
  Graph& graph = input.graph();
  const ModelOptions& options = *input.context().options;
  const auto can_be_cut = [&](const Node& node) {
    return RuleFor(graph, node) || BandRuleFor(graph, node);
  };
  if (std::ranges::none_of(graph.nodes, can_be_cut)) return absl::OkStatus();
  // Each piece would bring the weights through the window again.
  if (input.context().window != nullptr && options.prefer == Prefer::kSpeed &&
      !options.memory_limit) {
    return absl::OkStatus();
  }
  // Cuts may round differently, so the sharing switches must not bear on them.
  ModelOptions sharing = options;
  sharing.alias = sharing.forward = sharing.plan = true;
  internal::Context context = input.context();
  context.options = &sharing;
  const std::optional<size_t> limit =
      options.prefer == Prefer::kSpeed ? options.memory_limit : std::nullopt;
  const auto choose = [&](const Terms& terms) {
    return Chooser(terms, context, limit).Run(graph, /*cuts_batch=*/true);
  };
  ALIQUOT_ASSIGN_OR_RETURN(Choice choice,
                           choose(options.prefer == Prefer::kSpeed ? kNextToNothing : kAnyCost));
  // From the start, since coarse cuts can stand in the way of fine ones. So this meets every limit
  // that Prefer::kMemory does.
  if (limit && std::cmp_greater(choice.profile.arena_bytes, *limit)) {
    ALIQUOT_ASSIGN_OR_RETURN(Choice finer, choose(kAnyCost));
    if (finer.profile.arena_bytes < choice.profile.arena_bytes) choice = std::move(finer);
  }
  graph = std::move(choice.graph);
  return absl::OkStatus();
}

}  // namespace aliquot::ops::cut
