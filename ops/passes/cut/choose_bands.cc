// A chain is a stretch of the schedule, so nothing outside it can lie between its nodes. Every
// stretch gets an estimate of its memory and its extra time, at each height of band and with the
// overlap kept or computed again. For a given peak, the cheapest stretches that cover all the nodes
// above it are a shortest path along the schedule; and the lowest peak that can be afforded is
// found by bisection.
#include <algorithm>
#include <cmath>

#include <absl/container/flat_hash_map.h>

#include "ops/passes/cut/bands.h"
#include "ops/passes/cut/costs.h"

namespace aliquot::ops::cut {
namespace {

// Bands of a tiled convolution cost more. They may spend some of what its tiles have saved.
constexpr double kBudgetOfTiled = 3;

constexpr double kMostEdgeBands = kMaxBandForms - 6;
constexpr int kLongestChain = 48;
constexpr int kMostChainEnds = 256;            // Keeps the time spent here in proportion.
constexpr double kLeastPeakShare = 1.0 / 128;  // Nodes with less live than this end no chain.

// There may be a hundred thousand.
struct BandOption {
  int first;  // In the schedule.
  bool keeps;
  double share;
  float bytes;
  float extra_cycles;
};

class BandSearch {
 public:
  BandSearch(const Graph& graph, const internal::MemoryProfile& profile, int threads)
      : graph_(graph),
        profile_(profile),
        threads_(threads),
        count_(static_cast<int>(profile.order.size())),
        born_(graph.values.size(), -1),
        last_read_(graph.values.size(), -1),
        is_output_(graph.values.size()),
        across_(count_ + 1),
        options_(count_ + 1) {
    for (const ValueId value : graph.outputs) is_output_[value] = true;
    for (int time = 0; time < count_; ++time) {
      const Node& node = NodeAt(time);
      rules_.push_back(BandRuleFor(graph, node));
      for (const ValueId value : node.inputs) {
        if (value != kNoValue) last_read_[value] = time;
      }
      for (const ValueId value : node.outputs) {
        if (value != kNoValue) born_[value] = time;
      }
      total_cycles_ +=
          Cycles(time) * (rules_[time] && rules_[time]->grain > 1 ? kBudgetOfTiled : 1);
    }
    for (ValueId value = 0; value < std::ssize(born_); ++value) {
      if (born_[value] < 0 || is_output_[value] || last_read_[value] < 0) continue;
      across_[born_[value] + 1] += Bytes(value);
      across_[last_read_[value] + 1] -= Bytes(value);
    }
    for (int time = 1; time <= count_; ++time) across_[time] += across_[time - 1];
    // Views are counted above as if they were copies.
    for (int time = 0; time < count_; ++time) across_[time] = std::min(across_[time], Live(time));
  }

  std::vector<Banding> Run(double overhead) {
    const auto peak = static_cast<double>(profile_.peak_bytes);
    for (const int end : ChainEnds()) {
      const int64_t rows = rules_[end - 1]->output()[BandContext::kRowAxis];
      for (int64_t band = 1; 2 * band <= rows; band = (7 * band + 4) / 5) {
        const double share = static_cast<double>(band) / static_cast<double>(rows);
        for (const bool keeps : {false, true})
          AddOptions(end, share, keeps, overhead * total_cycles_);
      }
    }
    std::vector<Banding> best;
    for (double low = 0, high = peak; high - low > high / 128 && high > 1;) {
      const double middle = (low + high) / 2;
      std::optional<std::vector<Banding>> found = Cover(middle, overhead * total_cycles_);
      (found ? high : low) = middle;
      if (found) best = *std::move(found);
    }
    return best;
  }

 private:
  const Node& NodeAt(int time) const { return graph_.nodes[profile_.order[time]]; }
  double Live(int time) const { return static_cast<double>(profile_.live_bytes[time]); }
  double Bytes(ValueId value) const { return static_cast<double>(BytesOf(graph_, value)); }
  double RowsOf(ValueId value) const {
    return static_cast<double>(graph_.values[value].type->shape[BandContext::kRowAxis]);
  }

  // Such a node runs before a chain that it lies in, and its output is kept meanwhile.
  bool WidensWeights(int time) const {
    const auto is_given = [&](ValueId id) { return id == kNoValue || graph_.values[id].constant; };
    const Node& node = NodeAt(time);
    return !node.after.empty() && node.outputs.size() == 1 &&
           std::ranges::all_of(node.inputs, is_given) &&
           std::ranges::all_of(node.after, [&](ValueId id) { return born_[id] < 0; }) &&
           !FindOp(node.op)->has_side_effects;
  }

  std::string WhyNotInChain(int time) const {
    if (time < 0 || time >= count_) return "no node runs";
    return Text("'", NodeAt(time).name, "' (", NodeAt(time).op, ") ",
                rules_[time] || WidensWeights(time) ? "would not save enough for its time"
                                                    : "needs whole tensors");
  }

  double Cycles(int time) const { return CyclesOf(graph_, NodeAt(time), rules_[time]); }

  // The times before which a chain may end: those that follow the most live bytes.
  std::vector<int> ChainEnds() const {
    std::vector<std::pair<double, int>> ranked;
    for (int end = 2; end <= count_; ++end) {
      if (!rules_[end - 1] || !(rules_[end - 2] || WidensWeights(end - 2)) ||
          std::max(Live(end - 1), Live(end - 2)) <
              kLeastPeakShare * static_cast<double>(profile_.peak_bytes)) {
        continue;
      }
      double most = 0;
      for (int time = std::max(0, end - kLongestChain / 4); time < end; ++time)
        most = std::max(most, Live(time));
      ranked.emplace_back(-most, end);
    }
    std::ranges::sort(ranked);
    ranked.resize(std::min<size_t>(ranked.size(), kMostChainEnds));
    std::vector<int> ends;
    ends.reserve(ranked.size());
    for (const auto& [most, end] : ranked) ends.push_back(end);
    return ends;
  }

  // The chains that end before `end`, each one node longer than the last.
  void AddOptions(int end, double share, bool keeps, double most_cycles) {
    // The rows that a band in the middle needs of an image, before and after its own share.
    struct Halo {
      double before = 0, after = 0;
    };
    absl::flat_hash_map<ValueId, Halo> halos;  // Of the images that are read and not yet made.
    const auto with_halo = [&](ValueId value, double halo) {
      return Bytes(value) * std::min(1.0, share + halo / RowsOf(value));
    };
    const auto window = [&](ValueId value, Halo halo) {
      return with_halo(value, halo.before + halo.after);
    };
    double windows = 0, working_peak = 0, fixed = 0, extra = 0, unbanded_peak = 0;
    for (int time = end - 1, links = 0; time >= 0 && links < kLongestChain; --time) {
      unbanded_peak = std::max(unbanded_peak, Live(time));
      if (WidensWeights(time)) {
        fixed += Bytes(NodeAt(time).outputs[0]);
        continue;
      }
      if (!rules_[time]) return;
      ++links;
      const BandContext& rule = *rules_[time];
      const ValueId output = rule.node.outputs[0];
      const auto grain = static_cast<double>(rule.grain);
      if (share * RowsOf(output) < 0.75 * grain) return;
      Halo halo;
      if (const auto read = halos.find(output); read != halos.end()) {
        halo = read->second;
        windows -= window(output, halo);
        halos.erase(read);
      }
      if (grain > 1) {
        const auto shift = static_cast<double>(rule.grain_shift);
        halo.after = std::ceil((halo.after + shift) / grain) * grain - shift;
        if (!keeps) halo.before = std::ceil((halo.before - shift) / grain) * grain + shift;
      }
      const double own = window(output, halo);
      const double made = keeps ? share * Bytes(output) : own;
      if (is_output_[output] || last_read_[output] >= end) {
        fixed += made + (is_output_[output] ? 0 : Bytes(output));
        extra += 2 * Bytes(output) / kBytesPerCycle;
      }
      if (keeps && own > made) {
        fixed += own - made;
        extra += ((2 * own - made) / kBytesPerCycle + kCyclesPerNode) / share;
        working_peak = std::max(working_peak, windows + own + made);
      }
      extra +=
          (made / share / Bytes(output) - 1) * Cycles(time) + kCyclesPerNode * threads_ / share;
      // With too few rows for each thread to have its own, images pass from cache to cache.
      if (threads_ > 1 && share * RowsOf(output) < 0.75 * grain * threads_)
        extra += 2 * Bytes(output) / kBytesPerCycle;
      if (rule.multiplies) extra += grain * Bytes(rule.node.inputs[1]) / kBytesPerCycle / share;

      if (keeps) halo.before = -halo.after;  // Only the new rows are computed.
      for (size_t i = 0; i < rule.uses.size(); ++i) {
        if (rule.uses[i] == BandContext::Use::kWhole) continue;
        const ValueId input = rule.node.inputs[i];
        Halo needs = halo;
        if (rule.uses[i] == BandContext::Use::kWindow) {
          const auto stride = static_cast<double>(rule.stride),
                     factor = static_cast<double>(rule.factor);
          needs = {(halo.before * stride + static_cast<double>(rule.before)) / factor,
                   ((halo.after - 1) * stride + static_cast<double>(rule.after) + 1) / factor};
        }
        const auto [entry, is_new] = halos.try_emplace(input, needs);
        if (!is_new) windows -= window(input, entry->second);
        entry->second = {std::max(entry->second.before, needs.before),
                         std::max(entry->second.after, needs.after)};
        windows += window(input, entry->second);
        const double reach = std::abs(needs.before) + std::abs(needs.after);
        if (1 / share > kMostEdgeBands && reach > kMostEdgeBands * share * RowsOf(input)) return;
      }
      working_peak = std::max(working_peak, windows + made);
      if (extra > most_cycles) return;
      // What is left in `halos` comes from outside, and is copied for each band.
      const double bytes = across_[time] + fixed + working_peak + windows;
      if (links > 1 && bytes < unbanded_peak) {
        options_[end].push_back({time, keeps, share, static_cast<float>(bytes),
                                 static_cast<float>(extra + windows / share / kBytesPerCycle)});
      }
    }
  }

  // Absent if the peak cannot be had for so few cycles.
  std::optional<std::vector<Banding>> Cover(double peak, double most_cycles) const {
    std::vector<double> cycles(count_ + 1, HUGE_VAL);
    std::vector<const BandOption*> taken(count_ + 1);
    cycles[0] = 0;
    for (int end = 1; end <= count_; ++end) {
      if (Live(end - 1) <= peak) cycles[end] = cycles[end - 1];
      for (const BandOption& option : options_[end]) {
        if (option.bytes > peak || cycles[option.first] + option.extra_cycles >= cycles[end])
          continue;
        cycles[end] = cycles[option.first] + option.extra_cycles;
        taken[end] = &option;
      }
    }
    if (cycles[count_] > most_cycles) return std::nullopt;
    std::vector<Banding> bandings;
    for (int end = count_; end > 0; end = taken[end] != nullptr ? taken[end]->first : end - 1) {
      const BandOption* option = taken[end];
      if (option == nullptr) continue;
      Banding& banding = bandings.emplace_back(Banding{{}, option->share, option->keeps});
      banding.bounds =
          Text("before it, ", WhyNotInChain(option->first - 1), "; after it, ", WhyNotInChain(end));
      for (int time = option->first; time < end; ++time) {
        if (rules_[time]) banding.nodes.push_back(profile_.order[time]);
      }
    }
    return bandings;
  }

  const Graph& graph_;
  const internal::MemoryProfile& profile_;
  const int threads_;
  const int count_;
  std::vector<std::optional<BandContext>> rules_;  // By time, as are `across_` and `options_`.
  std::vector<int> born_, last_read_;
  std::vector<bool> is_output_;
  std::vector<double> across_;                    // The bytes that are live just before a node.
  std::vector<std::vector<BandOption>> options_;  // For the chains that end just before it.
  double total_cycles_ = 0;
};

}  // namespace

std::vector<Banding> ChooseBands(const Graph& graph, const internal::MemoryProfile& profile,
                                 double overhead, int threads) {
  return BandSearch(graph, profile, threads).Run(overhead);
}

}  // namespace aliquot::ops::cut
