#include "ops/passes/cut/apply.h"

#include <tuple>

#include "ops/elementwise/activation.h"
#include "ops/prepare/support.h"

namespace aliquot::ops::cut {
namespace {

using Pieces = std::vector<ValueId>;

class Cutter {
 public:
  explicit Cutter(const Graph& source)
      : source_(source), graph_{source.values, {}, source.inputs, source.outputs} {}

  Graph Run(std::span<const Cut> cuts) && {
    std::vector<const Cut*> cut_of(source_.nodes.size());
    for (const Cut& cut : cuts) {
      for (const auto& [index, rule] : cut.nodes) cut_of[index] = &cut;
    }
    for (int index = 0; index < std::ssize(cut_of); ++index) {
      cut_ = cut_of[index];
      if (cut_ == nullptr) {
        graph_.nodes.push_back(source_.nodes[index]);
      } else if (cut_->nodes.rbegin()->first == index) {
        AddCut();
      }
    }
    return std::move(graph_);
  }

 private:
  const TensorType& TypeOf(ValueId value) const { return *source_.values[value].type; }

  // The size of a piece along an axis of this size.
  int64_t Share(int64_t size, int64_t piece) const {
    const auto start = [&](int64_t of) { return cut_->units * of / cut_->pieces; };
    return size / cut_->units * (start(piece + 1) - start(piece));
  }

  ValueId AddPiece(ValueId whole, int64_t piece) {
    return graph_.AddValue(Text(source_.values[whole].name, "#", piece + 1, "/", cut_->pieces));
  }

  // One Split makes all the pieces of a value from outside, so that each can die, or be
  // overwritten, on its own. Cuts of the same weights share it.
  const Pieces& PiecesOf(ValueId value, int axis) {
    if (const auto made = made_.find(value); made != made_.end()) return made->second;
    const Cut* owner = source_.values[value].constant ? nullptr : cut_;
    Pieces& pieces = splits_[{owner, value, axis, cut_->units, cut_->pieces}];
    if (!pieces.empty()) return pieces;
    Ints sizes;
    for (int64_t piece = 0; piece < cut_->pieces; ++piece) {
      sizes.push_back(Share(TypeOf(value).shape[axis], piece));
      pieces.push_back(AddPiece(value, piece));
    }
    graph_.nodes.push_back({.op = "Split",
                            .inputs = {value, graph_.AddConstant(IntsTensor(sizes))},
                            .outputs = pieces,
                            .attributes = {{"axis", axis}},
                            .name = source_.values[value].name + "#split",
                            .layout = TypeOf(value).layout});
    return pieces;
  }

  // The first piece has the bias and any residual, and the last has the activation.
  void Accumulate(Node& node, int64_t piece) {
    const ValueId whole = node.outputs[0];
    if (piece > 0) node.inputs = {node.inputs[0], node.inputs[1], kNoValue, partial_sums_[whole]};
    if (piece + 1 == cut_->pieces) return;
    SetFusedActivation(node, {});
    node.outputs[0] = partial_sums_[whole] = AddPiece(whole, piece);
  }

  void AddPieceOfNode(Node node, const Rule& rule, int64_t piece) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (rule.input_axes[i] != kWhole)
        node.inputs[i] = PiecesOf(node.inputs[i], rule.input_axes[i])[piece];
    }
    node.name += Text("#", piece + 1, "/", cut_->pieces);
    if (rule.reshapes) {
      Shape shape = TypeOf(node.outputs[0]).shape;
      shape[LeadingAxis(shape)] = Share(shape[LeadingAxis(shape)], piece);
      ReshapeTo(graph_, node, shape);
    }
    if (rule.accumulates) {
      Accumulate(node, piece);
    } else {
      for (ValueId& output : node.outputs) {
        if (output != kNoValue) output = made_[output].emplace_back(AddPiece(output, piece));
      }
    }
    graph_.nodes.push_back(std::move(node));
  }

  std::string Describe() const {
    const Node& first = source_.nodes[cut_->nodes.begin()->first];
    const Node& last = source_.nodes[cut_->nodes.rbegin()->first];
    const TensorType& type = TypeOf(first.outputs[0]);
    return Text("'", first.name, "' (", first.op, ") to '", last.name, "' (", last.op,
                "): ", cut_->nodes.size(), " nodes in ", cut_->pieces, " pieces along axis ",
                LeadingAxis(type.shape), " of ", type);
  }

  void AddCut() {
    made_.clear();
    for (int64_t piece = 0; piece < cut_->pieces; ++piece) {
      for (const auto& [index, rule] : cut_->nodes)
        AddPieceOfNode(source_.nodes[index], rule, piece);
    }
    graph_.nodes.back().attributes.Set(kDescription, Describe());
    // Those that nothing outside reads are pruned.
    for (const auto& [whole, pieces] : made_) {
      graph_.nodes.push_back({.op = "Concat",
                              .inputs = pieces,
                              .outputs = {whole},
                              .attributes = {{"axis", LeadingAxis(TypeOf(whole).shape)}},
                              .name = source_.values[whole].name + "#join",
                              .layout = TypeOf(whole).layout});
    }
  }

  const Graph& source_;
  Graph graph_;
  const Cut* cut_ = nullptr;
  std::map<ValueId, Pieces> made_;  // By the cut in hand.
  std::map<ValueId, ValueId> partial_sums_;
  std::map<std::tuple<const Cut*, ValueId, int, int64_t, int64_t>, Pieces> splits_;
};

}  // namespace

void ReshapeTo(Graph& graph, Node& node, const Shape& shape) {
  node.op = "Reshape";
  node.inputs = {node.inputs[0], graph.AddConstant(IntsTensor({shape.begin(), shape.end()}))};
  node.attributes = {};
}

Graph Apply(const Graph& graph, std::span<const Cut> cuts) { return Cutter(graph).Run(cuts); }

}  // namespace aliquot::ops::cut
