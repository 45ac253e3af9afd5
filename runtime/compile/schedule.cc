#include "runtime/compile/schedule.h"

#include <algorithm>
#include <numeric>
#include <queue>
#include <tuple>

#include "aliquot/runtime/kernel.h"
#include "runtime/graph/depth_first.h"
#include "runtime/graph/graph_index.h"

namespace aliquot::internal {
namespace {

using Order = std::vector<int>;

// For each node, those that must run before it.
std::vector<Order> Needs(const Graph& graph, const GraphIndex& index) {
  std::vector<Order> needs(graph.nodes.size());
  int last_side_effect = -1;
  for (int at = 0; at < std::ssize(graph.nodes); ++at) {
    const Node& node = graph.nodes[at];
    if (FindOp(node.op)->has_side_effects) needs[at].push_back(std::exchange(last_side_effect, at));
    for (const ValueId value : node.after) needs[at].push_back(index.producer(value));
    for (const ValueId value : node.inputs) needs[at].push_back(index.producer(value));
    std::erase(needs[at], -1);
  }
  return needs;
}

Order OutputByOutput(const Graph& graph, const GraphIndex& index, const std::vector<Order>& needs) {
  Order roots;
  for (const ValueId output : graph.outputs) roots.push_back(index.producer(output));
  return *DepthFirst(
      needs.size(), roots, [&](int node) { return needs[node].size(); },
      [&](int node, size_t i) -> absl::StatusOr<int> { return needs[node][i]; },
      [](int, size_t) { return absl::InternalError("a sorted graph has no cycle"); });
}

Order MostFreedFirst(const Graph& graph, const GraphIndex& index, const std::vector<Order>& needs) {
  const int count = static_cast<int>(needs.size());
  const auto bytes_of = [&](ValueId value) -> int64_t {
    const bool is_activation = index.producer(value) >= 0 && !index.is_output(value);
    return is_activation && graph.values[value].type ? graph.values[value].type->bytes() : 0;
  };
  // A value is freed by the one reader that it has left.
  std::vector<Order> readers(graph.values.size());
  std::vector<int> readers_left(graph.values.size());
  std::vector<int64_t> gain(count);
  for (ValueId value = 0; value < std::ssize(readers); ++value) {
    if (index.producer(value) < 0) continue;
    std::ranges::unique_copy(index.readers(value), std::back_inserter(readers[value]));
    readers_left[value] = static_cast<int>(readers[value].size());
    gain[index.producer(value)] -= bytes_of(value);
    if (readers_left[value] == 1) gain[readers[value][0]] += bytes_of(value);
  }

  std::vector<Order> successors(count);
  std::vector<size_t> waiting(count);
  std::vector<bool> done(count);
  std::priority_queue<std::pair<int64_t, int>> ready;  // Gains only rise, so stale entries lose.
  for (int node = 0; node < count; ++node) {
    for (const int need : needs[node]) successors[need].push_back(node);
    waiting[node] = needs[node].size();
    if (waiting[node] == 0) ready.emplace(gain[node], -node);
  }
  Order order;
  std::vector<int> last_counted(graph.values.size(), -1);
  while (!ready.empty()) {
    const int node = -ready.top().second;
    ready.pop();
    if (done[node]) continue;
    done[node] = true;
    order.push_back(node);
    for (const ValueId value : graph.nodes[node].inputs) {
      if (index.producer(value) < 0 || std::exchange(last_counted[value], node) == node) continue;
      if (--readers_left[value] != 1) continue;
      const int last = *std::ranges::find_if(readers[value], [&](int each) { return !done[each]; });
      gain[last] += bytes_of(value);
      if (waiting[last] == 0) ready.emplace(gain[last], -last);
    }
    for (const int successor : successors[node]) {
      if (--waiting[successor] == 0) ready.emplace(gain[successor], -successor);
    }
  }
  return order;
}

// A node that needs no other frees nothing, so it should run only when another needs it.
Order WithSourcesLate(const Order& order, const std::vector<Order>& needs) {
  std::vector<bool> is_awaited(needs.size());
  for (const Order& each : needs) {
    for (const int need : each) is_awaited[need] = needs[need].empty();
  }
  std::vector<bool> is_put_off = is_awaited;
  Order late;
  late.reserve(order.size());
  for (const int node : order) {
    for (const int need : needs[node]) {
      if (is_awaited[need]) late.push_back(need);
      is_awaited[need] = false;
    }
    if (!is_put_off[node]) late.push_back(node);
  }
  return late;
}

}  // namespace

std::vector<Order> CandidateOrders(const Graph& graph) {
  const GraphIndex index(graph);
  const std::vector<Order> needs = Needs(graph, index);
  Order own(graph.nodes.size());
  std::iota(own.begin(), own.end(), 0);
  std::vector<Order> orders;
  for (Order order : {WithSourcesLate(own, needs), OutputByOutput(graph, index, needs),
                      WithSourcesLate(MostFreedFirst(graph, index, needs), needs)}) {
    if (std::ranges::count(orders, order) == 0) orders.push_back(std::move(order));
  }
  return orders;
}

}  // namespace aliquot::internal
