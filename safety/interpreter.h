// Runs a graph node by node, with no plan and no sharing.
#pragma once

#include <span>
#include <vector>

#include "aliquot/allocator/status.h"
#include "runtime/compile/phases.h"
#include "runtime/execute/draws.h"

namespace aliquot::internal {

// It passes this op's input on unreduced, so that no other rank waits for it.
inline constexpr std::string_view kCollectiveOp = "CollectiveReduce";

// Used by one thread.
class Interpreter {
 public:
  // `feeds` has a tensor for each input that is read. The graph need not be sorted or typed. Its
  // bodies go through `passes` alone when they run. Fails if it is malformed or has an op with no
  // kernel.
  static absl::StatusOr<Interpreter> Start(Graph graph, PassNames passes,
                                           std::span<const Tensor* const> feeds,
                                           const Context& context);

  bool done() const { return next_ == graph_.nodes.size(); }

  // Runs the next node. Its inputs and outputs are held at least until the next call.
  absl::StatusOr<const Node*> RunNode();

  const Graph& graph() const { return graph_; }
  // Null unless it is held. It may be replaced by another of the same type.
  Tensor& tensor(ValueId value) { return graph_.values[value].constant; }

 private:
  Interpreter(Graph graph, PassNames passes, Context context);

  void Define(ValueId value, Tensor tensor, Layout layout);
  void Retire(const Node& node);

  Graph graph_;
  PassNames passes_;
  Context context_;
  std::unique_ptr<Draws> draws_ = std::make_unique<Draws>(0);  // The same in each run.
  std::vector<int> pending_reads_;
  size_t next_ = 0;
};

}  // namespace aliquot::internal
