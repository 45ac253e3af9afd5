#include <map>

#include "aliquot/runtime/kernel.h"
#include "allocator/system/fork_safe_mutex.h"

namespace aliquot {
namespace {

struct Registry {
  internal::ForkSafeMutex mutex;
  std::map<std::string, OpDef, std::less<>> ops ALIQUOT_GUARDED_BY(mutex);
};

// Never destroyed, so that a model may outlive main.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

}  // namespace

bool RegisterOp(OpDef op) {
  if (!op.prepare) return false;
  Registry& registry = TheRegistry();
  const internal::Lock lock(registry.mutex);
  const auto [entry, is_new] = registry.ops.try_emplace(op.name);
  if (is_new) entry->second = std::move(op);
  return is_new;
}

const OpDef* FindOp(std::string_view name) {
  Registry& registry = TheRegistry();
  const internal::Lock lock(registry.mutex);
  const auto found = registry.ops.find(name);
  return found != registry.ops.end() ? &found->second : nullptr;
}

std::vector<const OpDef*> RegisteredOps() {
  Registry& registry = TheRegistry();
  const internal::Lock lock(registry.mutex);
  std::vector<const OpDef*> ops;
  ops.reserve(registry.ops.size());
  for (const auto& [name, op] : registry.ops) ops.push_back(&op);
  return ops;
}

}  // namespace aliquot
