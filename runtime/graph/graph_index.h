// Who writes and who reads each value: what passes match patterns with.
#pragma once

#include <string_view>
#include <vector>

#include "aliquot/runtime/graph.h"

namespace aliquot::internal {

// A snapshot. It knows nothing of nodes and values added later, but stays usable beside them.
class GraphIndex {
 public:
  explicit GraphIndex(const Graph& graph);

  // An index into Graph::nodes, or -1.
  int producer(ValueId value) const { return Knows(value) ? producers_[value] : -1; }
  // One entry for each input that reads the value, in the order of the nodes.
  const std::vector<int>& readers(ValueId value) const { return readers_[value]; }
  bool is_output(ValueId value) const { return is_output_[value]; }
  bool is_awaited(ValueId value) const { return is_awaited_[value]; }  // By a control edge.

  // The one node that reads the value, once, if it is no output and no control edge names it: a
  // value that a fusion may do away with. Otherwise -1.
  int sole_reader(ValueId value) const;

 private:
  bool Knows(ValueId value) const { return value >= 0 && value < std::ssize(producers_); }

  std::vector<int> producers_;
  std::vector<std::vector<int>> readers_;
  std::vector<bool> is_output_;
  std::vector<bool> is_awaited_;
};

}  // namespace aliquot::internal
