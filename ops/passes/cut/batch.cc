#include "ops/passes/cut/batch.h"

#include <algorithm>

#include "ops/passes/cut/pieces.h"
#include "ops/prepare/support.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::ops::cut {
namespace {

using internal::GraphIndex;

// The nodes of the cut by loop. A node can join the loop of an input only if it takes that input
// piece by piece; any other way from a loop's node to another leads to a later loop.
std::vector<std::vector<int>> Stages(const Graph& graph, const GraphIndex& index, const Cut& cut) {
  std::vector<std::vector<int>> stages;
  std::vector<size_t> stage_of(graph.nodes.size());
  for (int at = 0; at < std::ssize(graph.nodes); ++at) {
    const Node& node = graph.nodes[at];
    const auto rule = cut.nodes.find(at);
    const auto follow = [&](ValueId value, bool by_pieces) {
      const int producer = index.producer(value);
      if (producer < 0) return;
      stage_of[at] = std::max(
          stage_of[at], stage_of[producer] + (cut.nodes.contains(producer) && !by_pieces ? 1 : 0));
    };
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      follow(node.inputs[i], rule != cut.nodes.end() && rule->second.input_axes[i] != kWhole);
    }
    for (const ValueId value : node.after) follow(value, false);
    if (rule == cut.nodes.end()) continue;
    stages.resize(std::max(stages.size(), stage_of[at] + 1));
    stages[stage_of[at]].push_back(at);
  }
  return stages;
}

class SampleLoop {
 public:
  SampleLoop(const Graph& graph, const GraphIndex& index, const Cut& cut,
             const std::vector<int>& nodes)
      : graph_(graph), cut_(cut), nodes_(nodes) {
    const auto is_inside = [&](int node) { return std::ranges::binary_search(nodes, node); };
    for (const int at : nodes) {
      const Node& node = graph.nodes[at];
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const LoopPort port{node.inputs[i], cut.nodes.at(at).input_axes[i]};
        if (port.value == kNoValue || is_inside(index.producer(port.value)) ||
            (port.axis == kWhole && graph.values[port.value].constant)) {
          continue;
        }
        if (port_of_.try_emplace({port.value, port.axis}, inputs_.size()).second)
          inputs_.push_back(port);
      }
      for (const ValueId value : node.outputs) {
        if (value == kNoValue) continue;
        if (index.is_output(value) || index.is_awaited(value) ||
            !std::ranges::all_of(index.readers(value), is_inside)) {
          outputs_.push_back({value, 0});
        }
      }
    }
  }

  absl::StatusOr<Node> Make(absl::FunctionRef<absl::Status(Graph&)> finish) const {
    const int64_t size = CeilDiv(cut_.units, cut_.pieces);
    std::vector<PieceRun> runs;
    int64_t done = 0;
    for (const int64_t samples : {size, cut_.units % size}) {
      if (samples == 0) continue;
      Graph body = Body(samples);
      ALIQUOT_RETURN_IF_ERROR(finish(body));
      PieceRun& run = runs.emplace_back(
          PieceRun{std::make_shared<const Graph>(std::move(body)), (cut_.units - done) / samples});
      for (const auto* ports : {&inputs_, &outputs_}) {
        for (const LoopPort& port : *ports) {
          run.starts.push_back(Share(port, done));
          run.steps.push_back(Share(port, samples));
        }
      }
      done += run.count * samples;
    }
    const Node& first = graph_.nodes[nodes_.front()];
    const Node& last = graph_.nodes[nodes_.back()];
    return MakeLoop(
        graph_, inputs_, outputs_, runs, last.name + "#samples",
        Text("'", first.name, "' (", first.op, ") to '", last.name, "' (", last.op,
             "): ", nodes_.size(), " nodes in ", CeilDiv(cut_.units, size),
             " pieces along axis 0 of ", *graph_.values[first.outputs[0]].type, ", as a loop"));
  }

 private:
  int64_t Share(LoopPort port, int64_t samples) const {
    return port.axis == kWhole
               ? 0
               : graph_.values[port.value].type->shape[port.axis] / cut_.units * samples;
  }

  Graph Body(int64_t samples) const {
    BodyBuilder builder(graph_);
    Graph& body = builder.body();
    for (const LoopPort& port : inputs_) {
      builder.AddInput(port.value, port.axis == kWhole ? *graph_.values[port.value].type
                                                       : builder.PieceType(port.value, port.axis,
                                                                           Share(port, samples)));
    }
    std::map<ValueId, ValueId> inner;
    const auto map = [&](ValueId value) {
      const auto [entry, is_new] = inner.try_emplace(value, kNoValue);
      if (is_new && value != kNoValue) entry->second = builder.AddValue(value);
      return entry->second;
    };
    for (const int at : nodes_) {
      Node node = graph_.nodes[at];
      const Rule& rule = cut_.nodes.at(at);
      if (rule.reshapes) {
        ReshapeTo(
            body, node,
            builder.PieceType(node.outputs[0], 0, Share({node.outputs[0], 0}, samples)).shape);
      }
      for (size_t i = 0; i < (rule.reshapes ? 1 : node.inputs.size()); ++i) {
        const auto port = port_of_.find({node.inputs[i], rule.input_axes[i]});
        node.inputs[i] =
            port != port_of_.end() ? body.inputs[port->second].value : map(node.inputs[i]);
      }
      std::ranges::transform(node.outputs, node.outputs.begin(), map);
      body.nodes.push_back(std::move(node));
    }
    for (const LoopPort& port : outputs_) body.outputs.push_back(map(port.value));
    return std::move(body);
  }

  const Graph& graph_;
  const Cut& cut_;
  const std::vector<int>& nodes_;
  std::vector<LoopPort> inputs_, outputs_;
  std::map<std::pair<ValueId, int>, size_t> port_of_;
};

}  // namespace

absl::StatusOr<Graph> LoopOverSamples(const Graph& graph, const Cut& cut,
                                      absl::FunctionRef<absl::Status(Graph&)> finish) {
  const GraphIndex index(graph);
  Graph looped = graph;
  for (const std::vector<int>& nodes : Stages(graph, index, cut)) {
    if (nodes.size() < 2) continue;
    for (const int node : nodes) looped.nodes[node].outputs.clear();
    ALIQUOT_ASSIGN_OR_RETURN(looped.nodes[nodes.back()],
                             SampleLoop(graph, index, cut, nodes).Make(finish));
  }
  return looped;
}

}  // namespace aliquot::ops::cut
