#include "runtime/compile/compile.h"

#include <algorithm>

#include "aliquot/allocator/plan/planner.h"
#include "runtime/compile/instruction.h"
#include "runtime/compile/schedule.h"
#include "runtime/compile/sharing.h"

namespace aliquot::internal {
namespace {

absl::StatusOr<std::vector<Instruction>> MakeInstructions(const Graph& graph,
                                                          const Context& context) {
  std::vector<Instruction> instructions;
  instructions.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    ALIQUOT_ASSIGN_OR_RETURN(PreparedNode prepared, PreparedNode::Make(graph, node, context));
    for (const Result& result :
         instructions.emplace_back(MakeInstruction(graph, node, std::move(prepared))).outputs) {
      if (result.value == kNoValue) continue;
      const Value& value = graph.values[result.value];
      if (value.type && value.type != result.type) {
        return AtNode(absl::InternalError(Text("a pass changed the type of '", value.name, "'")),
                      node);
      }
    }
  }
  return instructions;
}

std::vector<Operand> MakeOutputs(const Graph& graph) {
  std::vector<Operand> outputs;
  for (const ValueId value : graph.outputs) {
    const Tensor& constant = graph.values[value].constant;
    outputs.push_back({.value = value, .constant = constant ? &constant : nullptr});
  }
  return outputs;
}

std::vector<Instruction*> InOrder(std::vector<Instruction>& instructions,
                                  const std::vector<int>& order) {
  std::vector<Instruction*> ordered;
  ordered.reserve(order.size());
  for (const int index : order) ordered.push_back(&instructions[index]);
  return ordered;
}

int64_t Peak(const std::vector<int64_t>& live_bytes) {
  return live_bytes.empty() ? 0 : std::ranges::max(live_bytes);
}

// The order does not depend on the sharing switches, so that runs with and without can be compared.
MemoryProfile BestOrder(const Graph& graph, std::vector<Instruction>& instructions) {
  std::vector<Operand> outputs = MakeOutputs(graph);
  std::optional<MemoryProfile> best;
  for (std::vector<int>& order : CandidateOrders(graph)) {
    Sharing sharing = DecideSharing(graph, InOrder(instructions, order), outputs, true, true);
    const int64_t peak = Peak(sharing.live_bytes);
    if (!best || peak < best->peak_bytes) {
      best = MemoryProfile{std::move(order), std::move(sharing.live_bytes), peak};
    }
  }
  return *std::move(best);
}

struct ArenaPlan {
  absl::flat_hash_map<const CellGroup*, int64_t> offsets;
  int64_t bytes = 0;
};

// A tensor that grows step by step is then placed again only each time that it gains a quarter.
int64_t WithSpareRoom(int64_t bytes) { return bytes + bytes / 4; }

absl::StatusOr<ArenaPlan> PlanGroups(const Sharing& sharing, size_t free_bytes = 0,
                                     bool spare_room = false) {
  std::vector<PlanBuffer> buffers;
  std::vector<std::pair<const CellGroup*, size_t>> first_buffers;
  for (const CellGroup& group : sharing.cells.groups()) {
    if (group.cells.empty() || sharing.output_of.contains(&group)) continue;
    const int64_t id = group.cells.size() > 1 ? std::ssize(first_buffers) : -1;
    first_buffers.emplace_back(&group, buffers.size());
    for (const Cell* cell : group.cells) {
      const int64_t offset = cell->begin() - group.begin;
      buffers.push_back(
          {.lower = cell->born,
           .upper = cell->dies + 1,
           .size = spare_room && id < 0 ? WithSpareRoom(cell->bytes()) : cell->bytes(),
           .alignment = offset == 0 ? static_cast<int64_t>(kAlignment) : 1,
           .group = id,
           .group_offset = offset});
    }
  }
  // The first plan is most often within a quarter of the peak. A capacity that is nearer to it
  // might not be met, and would only keep the planner from its best.
  PlanOptions options{.work_budget = kQuickPlanBudget};
  const int64_t peak = Peak(sharing.live_bytes);
  // Where shapes change, the search may take about as long as one pass over the arena.
  if (free_bytes > 0) options.work_budget = std::min(options.work_budget, peak / 8);
  if (free_bytes > 0 &&
      std::cmp_less_equal(WithSpareRoom(spare_room ? WithSpareRoom(peak) : peak), free_bytes)) {
    options.capacity = static_cast<int64_t>(free_bytes);
  }
  ALIQUOT_ASSIGN_OR_RETURN(const Plan plan, PlanArena(buffers, options));
  ArenaPlan arena{.bytes = plan.height};
  for (const auto& [group, first] : first_buffers) {
    arena.offsets[group] = plan.offsets[first] - buffers[first].group_offset;
  }
  return arena;
}

// Makes a region of each group, and points every home at its own.
void MakeRegions(const Sharing& sharing, const ArenaPlan& arena, Program& program) {
  absl::flat_hash_map<const CellGroup*, int> region_of;
  absl::flat_hash_map<const Cell*, int64_t> field_of;
  int64_t next_id = 0;
  for (const CellGroup& group : sharing.cells.groups()) {
    if (group.cells.empty()) continue;
    region_of[&group] = static_cast<int>(program.regions.size());
    Region& region = program.regions.emplace_back();
    region.bytes = group.end - group.begin;
    if (const auto output = sharing.output_of.find(&group); output != sharing.output_of.end()) {
      region.place = Place::kOutput;
      region.output = output->second;
    } else if (const auto offset = arena.offsets.find(&group); offset != arena.offsets.end()) {
      region.place = Place::kArena;
      region.arena_offset = offset->second;
    }
    if (group.cells.size() == 1) continue;
    region.scope_id = next_id++;
    const DType dtype = group.cells[0]->dtype;
    std::vector<ScopeLayout::Field> fields;
    for (const Cell* cell : group.cells) {
      if (!cell->allocated) continue;
      field_of[cell] = next_id++;
      fields.push_back({.shape = {cell->bytes() / static_cast<int64_t>(SizeOf(dtype))},
                        .offset = static_cast<size_t>(cell->begin() - group.begin),
                        .bytes = static_cast<size_t>(cell->bytes())});
    }
    region.scope = ScopeLayout({}, dtype, std::move(fields), region.bytes);
  }
  for (const auto& [home, cell, allocates] : sharing.placements) {
    *home = {.region = region_of[cell->group],
             .offset = cell->begin() - cell->group->begin,
             .allocated = allocates};
    if (allocates && field_of.contains(cell)) home->field_id = field_of[cell];
  }
}

// A slot is used again once its tensor is dead, so that a step's table stays small.
void AssignSlots(Program& program) {
  const Graph& graph = program.graph;
  std::vector<int> readers(graph.values.size());
  std::vector<bool> is_output(graph.values.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId value : node.inputs) {
      if (value != kNoValue) ++readers[value];
    }
  }
  for (const ValueId value : graph.outputs) {
    ++readers[value];
    is_output[value] = true;
  }

  std::vector<int> slot_of(graph.values.size(), -1);
  for (const GraphInput& input : graph.inputs) {
    if (readers[input.value] > 0) slot_of[input.value] = program.slot_count++;
    program.input_slots.push_back(slot_of[input.value]);
  }
  const int feed_slots = program.slot_count;
  std::vector<int> free_slots, dead_slots;
  for (Instruction& instruction : program.instructions) {
    for (Result& result : instruction.outputs) {
      if (free_slots.empty()) free_slots.push_back(program.slot_count++);
      result.slot = free_slots.back();
      free_slots.pop_back();
      if (result.value != kNoValue && readers[result.value] > 0) {
        slot_of[result.value] = result.slot;
        result.reads = readers[result.value];
        result.is_graph_output = is_output[result.value];
      } else {
        dead_slots.push_back(result.slot);
      }
    }
    for (Operand& input : instruction.inputs) {
      if (input.constant != nullptr) continue;
      input.slot = slot_of[input.value];
      // A feed keeps its slot, since the caller holds it anyway.
      if (--readers[input.value] == 0 && input.slot >= feed_slots) dead_slots.push_back(input.slot);
    }
    free_slots.insert(free_slots.end(), dead_slots.begin(), dead_slots.end());
    dead_slots.clear();
  }
  for (Operand& output : program.outputs) output.slot = slot_of[output.value];
}

std::string DescribePlannedPeak(const Program& program, const Sharing& sharing) {
  const auto peak = std::ranges::max_element(sharing.live_bytes) - sharing.live_bytes.begin();
  // Of the values that share a cell in turn, the last that is made by then.
  absl::flat_hash_map<const Cell*, std::string> names;
  for (const Instruction& instruction : std::span(program.instructions).first(peak + 1)) {
    for (const Result& result : instruction.outputs) {
      if (result.value == kNoValue) continue;
      names[sharing.cell_of[result.value]] = program.graph.values[result.value].name;
    }
  }
  std::vector<std::pair<size_t, std::string>> holders;
  for (const Cell& cell : sharing.cells.cells()) {
    if (cell.born > peak || cell.dies < peak || sharing.output_of.contains(cell.group)) continue;
    holders.emplace_back(cell.bytes(), names.contains(&cell) ? names[&cell] : "");
  }
  return DescribePeak(*program.instructions[peak].node, std::move(holders));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Program>> Compile(Graph source, const Context& context,
                                                 size_t free_bytes) {
  const ModelOptions& options = *context.options;
  auto program = std::make_unique<Program>();
  const Graph& graph = program->graph = std::move(source);
  ALIQUOT_ASSIGN_OR_RETURN(std::vector<Instruction> instructions, MakeInstructions(graph, context));
  std::vector<Instruction*> ordered = InOrder(instructions, BestOrder(graph, instructions).order);
  program->instructions.reserve(ordered.size());
  for (Instruction*& instruction : ordered) {
    instruction = &program->instructions.emplace_back(std::move(*instruction));
  }
  program->outputs = MakeOutputs(graph);

  const Sharing sharing =
      DecideSharing(graph, ordered, program->outputs, options.alias, options.forward);
  ArenaPlan arena;
  if (options.plan) {
    ALIQUOT_ASSIGN_OR_RETURN(arena, PlanGroups(sharing, free_bytes));
  }
  program->arena_bytes = arena.bytes;
  if (options.memory_limit && program->arena_bytes > *options.memory_limit) {
    program->peak = DescribePlannedPeak(*program, sharing);
  }
  MakeRegions(sharing, arena, *program);
  AssignSlots(*program);
  return program;
}

absl::StatusOr<std::vector<size_t>> PlaceAgain(Program& program, const ModelOptions& options,
                                               const Allowance& allowance) {
  std::vector<Instruction*> ordered;
  ordered.reserve(program.instructions.size());
  for (Instruction& instruction : program.instructions) {
    ordered.push_back(&instruction);
    instruction.scratch_home = {};
    for (Result& result : instruction.outputs) result.home = {};
    for (Operand& input : instruction.inputs) {
      input.copied = Reason::kNone;
      input.copy_home = {};
    }
  }
  const Sharing sharing =
      DecideSharing(program.graph, ordered, program.outputs, options.alias, options.forward);
  const auto too_large = [] { return absl::ResourceExhaustedError("it is too large uncut"); };
  const int64_t peak = Peak(sharing.live_bytes);
  if (std::cmp_greater(peak, allowance.uncut_bytes)) return too_large();
  const bool spare_room =
      std::cmp_less_equal(WithSpareRoom(WithSpareRoom(peak)), allowance.free_bytes);
  ArenaPlan arena;
  if (options.plan) {
    ALIQUOT_ASSIGN_OR_RETURN(arena, PlanGroups(sharing, allowance.free_bytes, spare_room));
  }
  if (options.memory_limit && std::cmp_greater(arena.bytes, *options.memory_limit)) {
    return too_large();
  }
  program.arena_bytes = arena.bytes;
  program.regions.clear();
  MakeRegions(sharing, arena, program);
  std::vector<size_t> rooms;
  rooms.reserve(program.regions.size());
  for (const Region& region : program.regions) {
    const auto bytes = static_cast<int64_t>(region.bytes);
    rooms.push_back(spare_room && !region.scope ? WithSpareRoom(bytes) : bytes);
  }
  return rooms;
}

absl::StatusOr<MemoryProfile> ProfileMemory(const Graph& graph, const Context& context, bool plan) {
  ALIQUOT_RETURN_IF_ERROR(context.CheckStop());
  ALIQUOT_ASSIGN_OR_RETURN(std::vector<Instruction> instructions, MakeInstructions(graph, context));
  MemoryProfile profile = BestOrder(graph, instructions);
  if (!plan) return profile;
  std::vector<Operand> outputs = MakeOutputs(graph);
  ALIQUOT_ASSIGN_OR_RETURN(
      const ArenaPlan arena,
      PlanGroups(DecideSharing(graph, InOrder(instructions, profile.order), outputs, true, true)));
  profile.arena_bytes = arena.bytes;
  return profile;
}

std::string DescribePeak(const Node& node, std::vector<std::pair<size_t, std::string>> holders) {
  constexpr size_t kNamed = 8;
  std::ranges::sort(holders, std::greater<>());
  std::string message = Text("Live at node '", node.name, "' (", node.op, "):");
  for (const auto& [bytes, name] : std::span(holders).first(std::min(kNamed, holders.size()))) {
    message += Text("\n  ", bytes, " bytes  ", name.empty() ? "(scratch)" : name);
  }
  if (holders.size() > kNamed) message += Text("\n  and ", holders.size() - kNamed, " smaller");
  return message;
}

}  // namespace aliquot::internal
