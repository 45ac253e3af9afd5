// A graph compiled for one set of input shapes: its nodes in order, and where each tensor lives.
// All of it is advice to the executor, whose reference counts have the last word.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "aliquot/runtime/kernel.h"
#include "aliquot/scoped/scoped_allocator.h"

namespace aliquot::internal {

// Bytes that are placed as one: a lone tensor, or all that views, joins and forwards tie together.
struct Region {
  Place place = Place::kHeap;
  size_t bytes = 0;
  int64_t arena_offset = 0;  // If in the arena, where its tensors take room only while live.
  int output = -1;           // If it is an output's storage.
  // If it holds more than one range. Its fields are the tensors that are allocated in it.
  std::optional<ScopeLayout> scope;
  int64_t scope_id = -1;
};

// Where some bytes are meant to lie. Without a region they come from the heap.
struct Home {
  int region = -1;
  int64_t offset = 0;
  bool allocated = false;  // There, and not reached by a view, a join or a forward.
  int64_t field_id = -1;   // If they are allocated as a field of the region's scope.
};

// A value as a node or the caller reads it.
struct Operand {
  ValueId value = kNoValue;
  int slot = -1;                     // Among the step's tensors, unless it is constant.
  const Tensor* constant = nullptr;  // The null tensor, for an input that is left out.
  bool last_use = false;
  // No plan depends on when its bytes are free, so a deferred node may share them.
  bool outside_plan = false;
  // For a part of a join, or a graph output: why it is copied, and for a part, where to.
  Reason copied = Reason::kNone;
  Home copy_home;
};

struct Refusal {
  int input;
  Reason reason;
};

// An output of a node.
struct Result {
  ValueId value = kNoValue;  // Absent if the node leaves it out.
  int slot = -1;
  std::optional<TensorType> type;  // Absent if it is never made, or the node is deferred.
  bool bounded = false;
  bool is_graph_output = false;
  int reads = 0;  // By nodes and the caller, as the graph has them. No decision changes it.
  Home home;

  Tensor constant;
  int view_of = -1;  // An input.
  size_t view_offset = 0;
  Reason copied = Reason::kNone;  // Why a view or a whole join is a copy instead.
  int forward_from = -1;          // An input.
  std::vector<Refusal> refusals;  // Every declared input; that one with kNone.
};

struct Program;

struct Instruction {
  const Node* node = nullptr;
  const OpDef* op = nullptr;
  bool deferred = false;  // Prepared in each step, with all of its tensors on the heap.
  Kernel kernel;          // Null if the runtime makes every output.
  std::vector<Operand> inputs;
  std::vector<Result> outputs;
  std::optional<std::vector<size_t>> join_offsets;
  size_t scratch_bytes = 0;
  Home scratch_home;
  std::vector<std::shared_ptr<const Program>> bodies;  // Those that it runs in its scratch.
};

// Immutable, and shared by concurrent steps. It points into itself, so it does not move.
struct Program {
  Graph graph;
  const Graph* source = nullptr;  // Before the passes that need shapes, if it is a model's plan.
  std::vector<Instruction> instructions;
  std::vector<Region> regions;
  std::vector<int> input_slots;  // One for each of the graph's inputs; -1 if nothing reads it.
  std::vector<Operand> outputs;
  int slot_count = 0;
  size_t arena_bytes = 0;
  size_t output_bytes = 0;  // Of those whose types are known.
  size_t plan_bytes = 0;    // That the plan itself keeps, with its bodies.
  bool is_open = false;     // It or a body takes tensors from the heap, as many as running tells.
  // Why shapes are still unknown: small inputs whose contents would tell, and computed values.
  std::vector<size_t> awaited_inputs;
  bool awaits_values = false;
  std::string peak;  // What is live there, if the arena is past the limit that it was for.
};

}  // namespace aliquot::internal
