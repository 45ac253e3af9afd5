// Each band is worked out backwards, from its share of the chain's outputs to the rows that every
// earlier image must give. The bands in the middle of an image come out alike, and share one body.
#include "ops/passes/cut/bands.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "ops/passes/cut/pieces.h"
#include "ops/passes/cut/rules.h"
#include "ops/prepare/support.h"
#include "runtime/compile/phases.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::ops::cut {
namespace {

constexpr int kRowAxis = BandContext::kRowAxis;

class BandLoop {
 public:
  BandLoop(const Graph& graph, const internal::GraphIndex& index, const Banding& banding)
      : graph_(graph), keeps_(banding.keeps), bounds_(banding.bounds) {
    const auto is_inside = [&](int node) { return std::ranges::count(banding.nodes, node) > 0; };
    for (const int at : banding.nodes) {
      const Node& node = graph.nodes[at];
      Link& link = links_.emplace_back(Link{*BandRuleFor(graph, node)});
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const ValueId value = node.inputs[i];
        const bool whole = link.rule.uses[i] == BandContext::Use::kWhole;
        link.inputs.push_back(whole ? -1 : ImageOf(value));
        if (whole && value != kNoValue && !graph.values[value].constant &&
            std::ranges::count(whole_inputs_, value) == 0) {
          whole_inputs_.push_back(value);
        }
      }
      const ValueId value = node.outputs[0];
      Image& image = images_[link.output = ImageOf(value)];
      image.is_input = false;
      image.is_output = index.is_output(value) || index.is_awaited(value) ||
                        !std::ranges::all_of(index.readers(value), is_inside);
    }
    SetSteps(banding.share);
  }

  absl::StatusOr<std::optional<Node>> Make(const internal::Context& context) const {
    // A node may take an image whole, as one that broadcasts a single row does, but not one of
    // these.
    if (std::ranges::any_of(images_, [&](const Image& image) {
          return !image.is_input && std::ranges::count(whole_inputs_, image.value) > 0;
        })) {
      return std::nullopt;
    }
    std::vector<PieceRun> runs;
    Ints last_form;
    int64_t first = 0;
    // Images that run ahead of the outputs begin in bands that give no output yet.
    while (keeps_ && !IsIdle(BandAt(first - 1))) --first;
    for (int64_t index = first; index < bands_; ++index) {
      const Band band = BandAt(index);
      Ints form = FormOf(band), starts = StartsOf(band);
      if (form == last_form && Extend(runs.back(), starts)) continue;
      if (runs.size() == kMaxBandForms) return std::nullopt;
      Graph body = Body(band);
      ALIQUOT_RETURN_IF_ERROR(internal::Settle(body, context));
      const Ints steps(starts.size());
      runs.push_back({std::make_shared<const Graph>(std::move(body)), 1, std::move(starts), steps});
      last_form = std::move(form);
    }
    std::vector<LoopPort> inputs, outputs;
    for (const Image& image : images_) {
      if (image.is_input) inputs.push_back({image.value, kRowAxis});
      if (image.is_output) outputs.push_back({image.value, kRowAxis});
    }
    for (const ValueId value : whole_inputs_) inputs.push_back({value, kWhole});
    const Node& head = links_.front().rule.node;
    const Node& tail = links_.back().rule.node;
    return MakeLoop(
        graph_, inputs, outputs, runs, tail.name + "#bands",
        Text("'", head.name, "' (", head.op, ") to '", tail.name, "' (", tail.op, "): ",
             links_.size(), " nodes in ", bands_, " bands of ", images_[links_.back().output].step,
             " rows of ", *graph_.values[tail.outputs[0]].type, ", as a loop that ",
             keeps_ ? "keeps the overlap" : "computes the overlap again", "; ", bounds_));
  }

 private:
  // A value that the chain reads or makes by rows.
  struct Image {
    ValueId value;
    int64_t rows;
    int64_t step = 0;  // The rows by which it advances from band to band.
    bool is_input = true;
    bool is_output = false;
  };
  struct Link {
    BandContext rule;
    std::vector<int> inputs;  // Indices of images; -1 for an input that is taken whole.
    int output = -1;
  };
  // Of an image in one band. The rows that are made now, and those that are kept for the next band,
  // are each the end of the window, which has all that the band's nodes read.
  struct ImageRows {
    RowRange made, window, kept;
  };
  using Band = std::vector<ImageRows>;

  int ImageOf(ValueId value) {
    const auto found = std::ranges::find(images_, value, &Image::value);
    if (found != images_.end()) return static_cast<int>(found - images_.begin());
    images_.push_back({value, graph_.values[value].type->shape[kRowAxis]});
    return static_cast<int>(images_.size()) - 1;
  }

  RowRange Clip(RowRange rows, int image) const {
    const auto clip = [&](int64_t row) { return std::clamp<int64_t>(row, 0, images_[image].rows); };
    return {clip(rows.begin), clip(rows.end)};
  }

  // Calls `visit(input, image)` for each input that the link takes by rows.
  template <typename Visit>
  static void ForEachImage(const Link& link, Visit visit) {
    for (size_t i = 0; i < link.inputs.size(); ++i) {
      if (link.inputs[i] >= 0) visit(i, link.inputs[i]);
    }
  }

  // Bands repeat only if the steps are in the exact ratios of the strides, which the heights of the
  // images give only roughly.
  void SetSteps(double share) {
    std::vector<double> rates(images_.size());
    for (int seed = static_cast<int>(images_.size()) - 1; seed >= 0; --seed) {
      if (rates[seed] > 0) continue;
      rates[seed] = static_cast<double>(images_[seed].rows);
      for (bool spreads = true; std::exchange(spreads, false);) {
        for (const Link& link : links_) {
          ForEachImage(link, [&](size_t input, int image) {
            if ((rates[image] > 0) == (rates[link.output] > 0)) return;
            const bool same = link.rule.uses[input] == BandContext::Use::kSameRows;
            const double ratio = same ? 1
                                      : static_cast<double>(link.rule.stride) /
                                            static_cast<double>(link.rule.factor);
            rates[image] > 0 ? rates[link.output] = rates[image] / ratio
                             : rates[image] = rates[link.output] * ratio;
            spreads = true;
          });
        }
      }
    }
    const double coarsest = std::ranges::min(rates);
    double step = std::max(std::round(share * coarsest), 1.0);
    for (const Link& link : links_) {
      const int64_t ratio = std::llround(rates[link.output] / coarsest);
      const int64_t unit = link.rule.grain / std::gcd(ratio, link.rule.grain);
      step = static_cast<double>(CeilTo(static_cast<int64_t>(step), unit));
    }
    for (size_t i = 0; i < images_.size(); ++i) {
      Image& image = images_[i];
      image.step = std::llround(step * rates[i] / coarsest);
      if (image.is_output) bands_ = std::max(bands_, CeilDiv(image.rows, image.step));
    }
  }

  // How far each image must have come once a band is done. Before the first, that may be negative.
  Ints EndsAfter(int64_t band) const {
    Ints ends(images_.size(), std::numeric_limits<int32_t>::min());
    for (auto link = links_.rbegin(); link != links_.rend(); ++link) {
      const Image& made = images_[link->output];
      int64_t& end = ends[link->output];
      if (made.is_output) end = std::max(end, (band + 1) * made.step);
      end = std::min(link->rule.InWholeGrains({0, end}).end, made.rows);
      ForEachImage(*link, [&](size_t input, int image) {
        ends[image] = std::max(ends[image], link->rule.Needs(input, {end - 1, end}).end);
      });
    }
    return ends;
  }

  // The rows of each image that are made by the end of a band, and are still to be read.
  std::vector<RowRange> KeptAfter(int64_t band) const {
    const Ints ends = EndsAfter(band);
    std::vector<RowRange> kept(images_.size());
    for (int image = 0; image < std::ssize(images_); ++image)
      kept[image] = Clip({ends[image], ends[image]}, image);
    for (const Link& link : links_) {
      const int64_t next = kept[link.output].end;
      if (next == images_[link.output].rows) continue;
      ForEachImage(link, [&](size_t input, int image) {
        kept[image].begin = std::min(kept[image].begin,
                                     Clip(link.rule.Needs(input, {next, next + 1}), image).begin);
      });
    }
    return kept;
  }

  Band BandAt(int64_t index) const {
    Band band(images_.size());
    const auto widen = [](RowRange& rows, RowRange more) {
      if (more.size() > 0)
        rows = rows.size() == 0
                   ? more
                   : RowRange{std::min(rows.begin, more.begin), std::max(rows.end, more.end)};
    };
    std::vector<RowRange> before, after;
    if (keeps_) {
      before = KeptAfter(index - 1);
      after = KeptAfter(index);
    }
    for (auto link = links_.rbegin(); link != links_.rend(); ++link) {
      const int output = link->output;
      const Image& image = images_[output];
      ImageRows& rows = band[output];
      if (keeps_) {
        rows = {{before[output].end, after[output].end},
                {before[output].begin, after[output].end},
                after[output]};
      } else {
        if (image.is_output)
          widen(rows.window, Clip({index * image.step, (index + 1) * image.step}, output));
        if (rows.window.size() > 0)
          rows.window = Clip(link->rule.InWholeGrains(rows.window), output);
        rows.made = rows.window;
      }
      if (rows.made.size() == 0) continue;
      ForEachImage(*link, [&](size_t input, int read) {
        widen(band[read].window, Clip(link->rule.Needs(input, rows.made), read));
      });
    }
    return band;
  }

  bool IsIdle(const Band& band) const {
    return std::ranges::all_of(links_,
                               [&](const Link& link) { return band[link.output].made.end == 0; });
  }

  // Equal for bands that can run the same body.
  Ints FormOf(const Band& band) const {
    Ints form;
    for (const auto& [made, window, kept] : band)
      form.insert(form.end(), {made.size(), window.size(), kept.size()});
    for (const Link& link : links_) {
      const RowRange made = band[link.output].made;
      if (made.size() == 0) continue;
      form.push_back(made.begin - link.rule.InWholeGrains(made).begin);
      ForEachImage(link, [&](size_t input, int image) {
        const RowRange needs = link.rule.Needs(input, made), given = Clip(needs, image);
        const int64_t origin = band[image].window.begin;
        form.insert(
            form.end(),
            {needs.begin - origin, needs.end - origin, given.begin - origin, given.end - origin,
             link.rule.makes_more ? made.begin - given.begin * link.rule.factor : 0});
      });
    }
    return form;
  }

  Ints StartsOf(const Band& band) const {
    Ints starts, of_outputs;
    for (size_t i = 0; i < images_.size(); ++i) {
      if (images_[i].is_input) starts.push_back(band[i].window.begin);
      if (images_[i].is_output) of_outputs.push_back(band[i].made.begin);
    }
    starts.resize(starts.size() + whole_inputs_.size());
    starts.insert(starts.end(), of_outputs.begin(), of_outputs.end());
    return starts;
  }

  // Adds a band to a run, if it starts where the run's next would.
  static bool Extend(PieceRun& run, const Ints& starts) {
    for (size_t port = 0; port < starts.size(); ++port) {
      if (run.count == 1) run.steps[port] = starts[port] - run.starts[port];
      if (starts[port] != run.starts[port] + run.count * run.steps[port]) return false;
    }
    ++run.count;
    return true;
  }

  Graph Body(const Band& band) const {
    BodyBuilder builder(graph_);
    Graph& body = builder.body();
    const auto type_of = [&](int image, int64_t rows) {
      return builder.PieceType(images_[image].value, kRowAxis, rows);
    };
    const auto add = [&](int image, const char* op, std::vector<ValueId> inputs,
                         Attributes attributes = {}) {
      const Value& outer = graph_.values[images_[image].value];
      const ValueId value = body.AddNode(op, std::move(inputs), std::move(attributes),
                                         Text(outer.name, "#", body.nodes.size()));
      body.nodes.back().layout = outer.type->layout;
      return value;
    };
    // `rows` of a tensor whose first row is `origin`.
    const auto slice = [&](int image, ValueId value, int64_t origin, RowRange rows) {
      if (rows.size() == 0) return builder.AddEmpty(type_of(image, 0));
      const auto list = [&](int64_t item) { return body.AddConstant(IntsTensor({item})); };
      return add(image, "Slice",
                 {value, list(rows.begin - origin), list(rows.end - origin), list(kRowAxis)});
    };

    std::vector<ValueId> windows(images_.size()), made(images_.size()), kept;
    for (int image = 0; image < std::ssize(images_); ++image) {
      if (images_[image].is_input)
        windows[image] =
            builder.AddInput(images_[image].value, type_of(image, band[image].window.size()));
    }
    std::map<ValueId, ValueId> wholes = {{kNoValue, kNoValue}};
    for (const ValueId value : whole_inputs_)
      wholes[value] = builder.AddInput(value, *graph_.values[value].type);

    for (const Link& link : links_) {
      const int output = link.output;
      const ImageRows& rows = band[output];
      if (rows.made.size() == 0) {
        made[output] = builder.AddEmpty(type_of(output, 0));
      } else {
        Node node = link.rule.node;
        for (size_t i = 0; i < node.inputs.size(); ++i) {
          const int image = link.inputs[i];
          if (image < 0 && !wholes.contains(node.inputs[i]))
            wholes[node.inputs[i]] = builder.AddValue(node.inputs[i]);
          node.inputs[i] = image < 0 ? wholes[node.inputs[i]]
                                     : slice(image, windows[image], band[image].window.begin,
                                             Clip(link.rule.Needs(i, rows.made), image));
        }
        node.outputs = {made[output] = builder.AddValue(node.outputs[0])};
        const RowRange needs = link.rule.Needs(0, rows.made);
        const RowRange given = link.inputs[0] < 0 ? needs : Clip(needs, link.inputs[0]);
        if (link.rule.fit) link.rule.fit(body, node, needs, given);
        body.nodes.push_back(std::move(node));
        if (link.rule.makes_more)
          made[output] = slice(output, made[output], given.begin * link.rule.factor, rows.made);
      }
      windows[output] = made[output];
      if (!keeps_) continue;
      const int64_t earlier = rows.window.size() - rows.made.size();
      const ValueId from_before = builder.AddInput(images_[output].value, type_of(output, earlier));
      if (earlier > 0) {
        windows[output] = rows.made.size() == 0 ? from_before
                                                : add(output, "Concat", {from_before, made[output]},
                                                      {{"axis", kRowAxis}});
      }
      kept.push_back(slice(output, windows[output], rows.window.begin, rows.kept));
    }
    for (size_t image = 0; image < images_.size(); ++image) {
      if (images_[image].is_output) body.outputs.push_back(made[image]);
    }
    body.outputs.insert(body.outputs.end(), kept.begin(), kept.end());
    return std::move(body);
  }

  const Graph& graph_;
  const bool keeps_;
  const std::string bounds_;
  std::vector<Image> images_;
  std::vector<Link> links_;
  std::vector<ValueId> whole_inputs_;  // Other than constants.
  int64_t bands_ = 0;
};

}  // namespace

std::optional<BandContext> BandRuleFor(const Graph& graph, const Node& node) {
  const OpDef& op = *FindOp(node.op);
  if (op.has_side_effects || op.is_random || node.outputs.size() != 1 || node.inputs.empty() ||
      !HasSizes(graph, node))
    return std::nullopt;
  BandContext at{graph, node, std::vector(node.inputs.size(), BandContext::Use::kWhole)};
  if (at.output().rank() <= kRowAxis || at.output()[kRowAxis] < 2) return std::nullopt;
  if (op.coefficient_wise ? !BandCoefficientWise(at) : op.band == nullptr || !op.band(at))
    return std::nullopt;
  return at;
}

absl::StatusOr<std::optional<Graph>> LoopOverBands(const Graph& graph,
                                                   const std::vector<Banding>& bandings,
                                                   const internal::Context& context) {
  const internal::GraphIndex index(graph);
  Graph looped = graph;
  for (const Banding& banding : bandings) {
    ALIQUOT_ASSIGN_OR_RETURN(std::optional<Node> loop,
                             BandLoop(graph, index, banding).Make(context));
    if (!loop) return std::nullopt;
    for (const int node : banding.nodes) looped.nodes[node].outputs.clear();
    looped.nodes[banding.nodes.back()] = *std::move(loop);
  }
  return looped;
}

}  // namespace aliquot::ops::cut
