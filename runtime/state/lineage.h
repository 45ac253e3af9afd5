// How an output of a graph follows from an input that it may be carried to.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "runtime/graph/graph_index.h"
#include "runtime/state/carry.h"

namespace aliquot::internal {

struct Lineage {
  Carry::Kind kind = Carry::kReplaced;
  int input = -1;

  // If it grows: along which axis, and by which nodes, whose other inputs are the new rows.
  int axis = 0;
  std::set<int> joins;
  std::set<int> windows;     // The nodes that drop rows from its front.
  int64_t least_window = 0;  // While it has fewer rows than this, none has been dropped.

  // If it is updated: in which order of its axes, the result in that order, and the node that
  // first reads the input's elements.
  Ints order;
  ValueId updated = kNoValue;
  int first_node = -1;
};

// `graph` must outlive it. Used by one thread.
class LineageTracer {
 public:
  explicit LineageTracer(const Graph& graph) : graph_(graph), index_(graph) {}

  Lineage Trace(ValueId output);
  const GraphIndex& index() const { return index_; }

 private:
  // A box of an input's elements, rearranged, and perhaps with new rows after them.
  struct Share {
    Lineage lineage;
    Ints axes;        // For each of its axes, the input's; -1 for one of size 1 that was added.
    Ints begin, end;  // By the input's axis. The end of a free one is kAnyDim.
    int grown = -1, windowed = -1;  // Axes of the input.
  };

  std::optional<Share> ShareOf(ValueId value, int depth);
  std::optional<Share> ShareAfter(int node, ValueId output, int depth);
  bool Join(int node, Share& share, int depth);
  bool Slice(int node, Share& share) const;
  bool Split(const Node& node, ValueId output, Share& share) const;
  bool Pick(const Node& node, Share& share) const;
  bool Resqueeze(const Node& node, Share& share) const;
  std::optional<Lineage> TraceUpdate(ValueId output) const;

  std::optional<Ints> IntsAt(const Node& node, size_t input, Ints if_absent) const;
  ValueId BeforeIdentities(ValueId value) const;
  const Node* Maker(ValueId value) const;
  int InputAt(ValueId value) const;
  int OnlyReader(ValueId value) const;

  const Graph& graph_;
  const GraphIndex index_;
  std::map<ValueId, std::optional<Share>> shares_;
};

}  // namespace aliquot::internal
