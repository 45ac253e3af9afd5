#include "runtime/compile/phases.h"

#include <algorithm>
#include <tuple>

#include <absl/hash/hash.h>

#include "allocator/system/fork_safe_mutex.h"
#include "runtime/compile/infer.h"
#include "runtime/compile/journal.h"
#include "runtime/graph/normalize.h"
#include "runtime/graph/prepare.h"

namespace aliquot {
namespace internal {
namespace {

struct PassRegistry {
  ForkSafeMutex mutex;
  std::vector<RegisteredPass> passes ALIQUOT_GUARDED_BY(mutex);  // In the order in which they run.
};

PassRegistry& ThePassRegistry() {
  static auto* const registry = new PassRegistry;
  return *registry;
}

// Hashes all that a pass may change, to tell whether it did. Of a weight it takes the address.
struct Outline {
  template <typename State>
  static State Add(State state, const Tensor& tensor) {
    if (!tensor) return state;
    const size_t bytes = tensor.bytes() <= kMaxBytesFoldedForPlan ? tensor.bytes() : 0;
    return State::combine(std::move(state), tensor.raw(), absl::MakeConstSpan(tensor.shape()),
                          std::string_view(reinterpret_cast<const char*>(tensor.raw()), bytes));
  }
  template <typename State>
  static State Add(State state, const Shapes& shapes) {
    for (const Shape& shape : shapes) {
      state = State::combine(std::move(state), absl::MakeConstSpan(shape));
    }
    return state;
  }
  template <typename State, typename T>
  static State Add(State state, const T& value) {
    return State::combine(std::move(state), value);
  }

  template <typename State>
  static State Add(State state, const Node& node) {
    state = State::combine(std::move(state), node.op, node.inputs, node.outputs, node.after,
                           node.layout, node.bodies);
    for (const auto& [name, value] : node.attributes) {
      state = State::combine(std::move(state), name, value.index());
      std::visit([&](const auto& held) { state = Add(std::move(state), held); }, value);
    }
    return state;
  }

  template <typename State>
  friend State AbslHashValue(State state, const Outline& outline) {
    if (outline.node != nullptr) return Add(std::move(state), *outline.node);
    const Graph& graph = *outline.graph;
    for (const Node& node : graph.nodes) state = Add(std::move(state), node);
    for (const Value& value : graph.values) {
      state = Add(State::combine(std::move(state), value.type.has_value()), value.constant);
    }
    for (const GraphInput& input : graph.inputs) state = Add(std::move(state), input.value);
    return Add(std::move(state), graph.outputs);
  }

  // One of the two.
  const Graph* graph = nullptr;
  const Node* node = nullptr;
};

}  // namespace

size_t HashOfNode(const Node& node) { return absl::HashOf(Outline{.node = &node}); }

bool AddPass(RegisteredPass pass) {
  PassRegistry& registry = ThePassRegistry();
  const Lock lock(registry.mutex);
  if (std::ranges::count(registry.passes, pass.name, &RegisteredPass::name) > 0) return false;
  const auto key = [](const RegisteredPass& each) {
    return std::tie(each.phase, each.order, each.name);
  };
  const auto at = std::ranges::lower_bound(registry.passes, key(pass), {}, key);
  registry.passes.insert(at, std::move(pass));
  return true;
}

std::vector<RegisteredPass> AllPasses() {
  PassRegistry& registry = ThePassRegistry();
  const Lock lock(registry.mutex);
  return registry.passes;
}

std::string NamesOfLoadPasses() {
  std::string names;
  for (const RegisteredPass& pass : AllPasses()) {
    if (pass.phase <= Phase::kSimplify) names += pass.name + "\n";
  }
  return names;
}

absl::Status Settle(Graph& graph, const Context& context, Journal* journal) {
  ALIQUOT_RETURN_IF_ERROR(context.CheckStop());
  ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
  AddDefaultAttributes(graph);
  ALIQUOT_RETURN_IF_ERROR(CheckNodes(graph));
  ALIQUOT_RETURN_IF_ERROR(InferAndFold(graph, context, journal));
  return SortAndPrune(graph);
}

absl::Status RunPhase(Phase phase, Graph& graph, const Context& context, Journal* journal) {
  // Until it is lowered, a graph may hold ops that have no kernel.
  const bool lowering = phase == Phase::kLower;
  size_t outline = lowering ? 0 : absl::HashOf(Outline{&graph});
  for (const RegisteredPass& pass : AllPasses()) {
    if (pass.phase != phase) continue;
    if (context.only_passes != nullptr && !context.only_passes->contains(pass.name)) continue;
    if (lowering) {
      ALIQUOT_RETURN_IF_ERROR(SortAndPrune(graph));
      AddDefaultAttributes(graph);
    }
    PassInput input(graph, context, journal);
    ALIQUOT_RETURN_IF_ERROR(Catching([&] { return pass.run(input); }));
    if (lowering || absl::HashOf(Outline{&graph}) == outline) continue;
    if (journal != nullptr && input.has_read_all()) journal->pins_all = true;
    ALIQUOT_RETURN_IF_ERROR(Settle(graph, context, journal));
    outline = absl::HashOf(Outline{&graph});
  }
  return lowering ? Settle(graph, context) : absl::OkStatus();
}

}  // namespace internal

bool RegisterPass(Pass pass) {
  return pass.run && internal::AddPass({std::move(pass.name), pass.phase, pass.order,
                                        [run = std::move(pass.run)](internal::PassInput& input) {
                                          return run(input.graph(), *input.context().options);
                                        }});
}

}  // namespace aliquot
