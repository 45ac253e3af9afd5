// What inference did to a graph for one set of shapes, so that it can be done again for another.
#pragma once

#include <deque>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

struct Journal {
  // A node that gave values their types or their contents, as it was then. Passes may have removed
  // it since. The values keep their ids, so the entries can run in order on the final graph's.
  struct Entry {
    Node node;
    bool folded = false;
  };

  // While it lives, the calling thread's Settle keeps `journal` for `graph`, also where a pass
  // calls it. `journal` may be null.
  class Scope {
   public:
    Scope(const Graph& graph, Journal* journal);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    friend struct Journal;

    const Graph& graph_;
    Journal* const journal_;
    const Scope* const outer_;
  };
  static Journal* Of(const Graph& graph);  // Null if none is kept.

  void Record(const Graph& graph, const Node& node, bool folded);
  // Call these on a pruned graph, before and after it is folded.
  void BeforeFolding(const Graph& graph);
  void AfterFolding(const Graph& graph);

  std::deque<Entry> entries;
  absl::flat_hash_map<ValueId, Tensor> constants;  // That the entries read.
  // Constants that have fewer readers after some pass than before it. The pass may have built their
  // contents into the graph, so the graph is good only while they stay the same.
  std::vector<ValueId> absorbed;

 private:
  std::vector<int> reads_;  // Of each constant, by the last settled graph.
};

// Whether the node's types tell all that this input means, as they do for a Reshape's target.
bool OnlyShapesOutput(const Graph& graph, const Node& node, size_t input);

}  // namespace aliquot::internal
