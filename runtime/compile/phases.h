// Runs the registered passes.
#pragma once

#include "aliquot/runtime/pass.h"
#include "runtime/graph/context.h"

namespace aliquot::ops {
class Rewriter;
}

namespace aliquot::internal {

struct Journal;

// All that a pass is given. It sees sizes and constants only through a Rewriter, which records each
// that is read, or through graph(), which counts as reading them all. Valid during the call only.
class PassInput {
 public:
  PassInput(Graph& graph, const Context& context, Journal* journal = nullptr)
      : graph_(graph), context_(context), journal_(journal) {}

  const Context& context() const { return context_; }
  const std::vector<Node>& nodes() const { return graph_.nodes; }
  size_t value_count() const { return graph_.values.size(); }
  Graph& graph() {
    has_read_all_ = true;
    return graph_;
  }
  bool has_read_all() const { return has_read_all_; }

 private:
  friend class ops::Rewriter;

  Graph& graph_;
  const Context& context_;
  Journal* const journal_;
  bool has_read_all_ = false;
};

// As Pass, which becomes one of these.
struct RegisteredPass {
  std::string name;
  Phase phase = Phase::kLower;
  int order = 0;
  std::function<absl::Status(PassInput&)> run;
};
bool AddPass(RegisteredPass pass);

// Of all that a pass may change in it.
size_t HashOfNode(const Node& node);

// Sorts, prunes, checks, infers types and folds constants: what happens between two passes.
absl::Status Settle(Graph& graph, const Context& context, Journal* journal = nullptr);

// Runs the phase's passes, and leaves the graph settled. It must be so before, but for kLower.
absl::Status RunPhase(Phase phase, Graph& graph, const Context& context,
                      Journal* journal = nullptr);

// In the order in which they run.
std::vector<RegisteredPass> AllPasses();

// Those of kLower and kSimplify, in order.
std::string NamesOfLoadPasses();

}  // namespace aliquot::internal
