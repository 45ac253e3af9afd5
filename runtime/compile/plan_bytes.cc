#include "runtime/compile/plan_bytes.h"

#include "scoped/storage.h"

namespace aliquot::internal {
namespace {

constexpr size_t kMallocOverhead = 16;
constexpr size_t kTypicalKernelBytes = 256;  // What its closure holds cannot be seen.

}  // namespace

PlanBytes::PlanBytes(const Graph& source) {
  for (const Value& value : source.values) Add(value.constant);
  for (const Node& node : source.nodes) {
    for (const auto& body : node.bodies) seen_.merge(PlanBytes(*body).seen_);
  }
  total_ = 0;
}

void PlanBytes::AddBlockOf(size_t bytes) { total_ += bytes > 0 ? bytes + kMallocOverhead : 0; }

void PlanBytes::Add(const std::string& text) {
  if (text.capacity() > std::string().capacity()) AddBlock(text);
}

void PlanBytes::Add(const Tensor& constant) {
  if (!constant || !seen_.insert(&Storage::Of(constant)).second) return;
  AddBlockOf(sizeof(Storage));
  AddBlockOf(RoundUp(Storage::Of(constant).bytes(), kAlignment));
}

void PlanBytes::Add(const Node& node) {
  Add(node.op);
  Add(node.name);
  AddBlock(node.inputs);
  AddBlock(node.outputs);
  AddBlock(node.after);
  AddBlockOf((node.attributes.end() - node.attributes.begin()) * sizeof(Attributes::Entry));
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* list = std::get_if<Ints>(&attribute)) AddBlock(*list);
  }
}

void PlanBytes::Add(const Program& program) {
  AddBlockOf(sizeof(Program));
  AddBlock(program.graph.values);
  for (const Value& value : program.graph.values) {
    Add(value.name);
    Add(value.constant);
  }
  AddBlock(program.graph.nodes);
  for (const Node& node : program.graph.nodes) Add(node);
  AddBlock(program.instructions);
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kernel) AddBlockOf(kTypicalKernelBytes);
    AddBlock(instruction.inputs);
    AddBlock(instruction.outputs);
    for (const Result& result : instruction.outputs) AddBlock(result.refusals);
  }
  AddBlock(program.regions);
  for (const Region& region : program.regions) {
    if (region.scope) AddBlockOf(region.scope->fields().size() * sizeof(ScopeLayout::Field));
  }
}

}  // namespace aliquot::internal
